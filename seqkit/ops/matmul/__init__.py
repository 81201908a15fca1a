"""Matrix multiplication by weights: the only code that reads a projection's matrix.

Layers, cells and output heads may look at the ``shape`` and ``dtype`` of such a matrix. To multiply
by it, or to take a part of it, they call a function of this module. How the weights are stored is
therefore known in this folder alone.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import at_most, wide, widen
from seqkit.kernels.choice import Backends
from seqkit.ops.matmul import xla
from seqkit.ops.matmul.call import Call, Options

BACKENDS = Backends("matmul", __name__)


def matmul(
    x: Array,
    weights: Array,
    *,
    transposed: bool = False,
    dtype: DTypeLike | None = None,
    plain: bool = False,
) -> Array:
    """``x @ weights``, multiplied in the dtype of ``x``.

    Args:
        x: ``[..., inputs]``.
        weights: ``[inputs, outputs]``, in any floating-point dtype.
        transposed: The weights are ``[outputs, inputs]``, and the result is ``x @ weights.T``.
        dtype: The dtype of the result. By default, that of ``x``.
        plain: Uses plain JAX without choosing a back end. This is for the body of a loop that
            another operation compiles, such as a cell's step inside ``dynamic_rnn``.
    """
    call = _checked_call(x, weights, transposed, dtype)
    return xla.run(call) if plain else BACKENDS.run("auto", call)


def affine(x: Array, weights: Array, bias: Array | None) -> Array:
    """``x @ weights + bias`` for one step, in the dtype of ``x``. The sum is float32 or wider."""
    y = matmul(x, weights)
    return y if bias is None else (widen(y) + bias.astype(wide(x.dtype))).astype(x.dtype)


def affine_parts(x: Array, weights: Array, bias: Array | None, at: Sequence[int]) -> list[Array]:
    """``jnp.split(affine(x, weights, bias), at)``, for a fused projection of one step.

    Splitting makes a copy, so this splits whichever is smaller: the results of all the slots that
    it is mapped over, or the weights.
    """
    if at_most(_checked_call(x, weights).rows, weights.shape[0]):
        return jnp.split(affine(x, weights, bias), at, axis=-1)
    biases = [None] * (len(at) + 1) if bias is None else jnp.split(bias, at)
    return [affine(x, *part) for part in zip(split_columns(weights, at), biases, strict=True)]


def split_columns(weights: Array, at: Sequence[int]) -> list[Array]:
    """The weights ``[inputs, outputs]`` as narrower ones, with a new one at each column ``at``."""
    return jnp.split(weights, at, axis=1)


def row_blocks(weights: Array, first: int, size: int) -> tuple[Array, Array]:
    """The ``first`` rows of the weights, and the others stacked in blocks ``[blocks, size, ...]``.

    An output head scans over the blocks, so that it never holds the logits of all classes at once.
    """
    return weights[:first], weights[first:].reshape(-1, size, *weights.shape[1:])


def _checked_call(
    x: Array, weights: Array, transposed: bool = False, dtype: DTypeLike | None = None
) -> Call:
    axis, axes = (1, "[outputs, inputs]") if transposed else (0, "[inputs, outputs]")
    if len(weights.shape) == 2 and x.shape[-1:] != (weights.shape[axis],):
        raise ValueError(
            f"x has shape {x.shape} and the weights {weights.shape}, which cannot be multiplied. "
            f"Pass [..., inputs] and {axes}."
        )
    return Call(x, weights, Options(transposed, x.dtype if dtype is None else dtype))
