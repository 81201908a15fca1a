"""The definition of ``matmul``, in plain JAX."""

import jax.numpy as jnp
from jax import Array

from seqkit.ops.matmul import quantized
from seqkit.ops.matmul.call import Call, Options, Stored


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array | tuple[Array, ...]:
    results = tuple(product(call.x, weights, call.options) for weights in call.matrices)
    return results if isinstance(call.weights, tuple) else results[0]


def product(x: Array, weights: Stored, options: Options) -> Array:
    if isinstance(weights, quantized.Quantized):
        return quantized.multiply(x, weights, options.transposed, options.dtype)
    multiply = jnp.inner if options.transposed else jnp.matmul
    return multiply(x, weights.astype(x.dtype), preferred_element_type=options.dtype)
