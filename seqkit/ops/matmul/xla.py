"""The definition of ``matmul``, in plain JAX."""

import jax.numpy as jnp
from jax import Array

from seqkit.ops.matmul.call import Call


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    x, weights, options = call
    multiply = jnp.inner if options.transposed else jnp.matmul
    return multiply(x, weights.astype(x.dtype), preferred_element_type=options.dtype)
