"""A matrix stored as 8-bit or 4-bit integers, with one scale for each group of 32 weights."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from seqkit._base import compiling

GROUP = 32
# At 4 bits, the levels at which a group's largest weight is tried. Q4_0 always puts it at -8.
_LEVELS = (-8.0, -7.0, -7.25, -7.5, -7.75, -8.25, -8.5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A weight matrix in 8 or 4 bits, as ``sk.quantize`` makes it. Multiply with ``sk.matmul``.

    The matrix is stored with one row for each output, whichever way round its ``shape`` is. Each
    row is padded with zeros to whole groups of 32 weights, and a weight is its integer times the
    scale of its group.

    Attributes:
        values: At 8 bits, int8 ``[outputs, 32 * groups]``. At 4 bits, uint8
            ``[outputs, 16 * groups]``: byte ``i`` of a group holds weight ``i`` in its low half and
            weight ``i + 16`` in its high half, each plus 8.
        scales: bfloat16 ``[outputs, groups]``.
        inputs: The length of a row, without its padding.
        axis: The axis of ``shape`` that the groups lie along: 0 for a projection
            ``[inputs, outputs]``, and 1 for an embedding or a head's matrix ``[classes, width]``.
        original_dtype: The name of the dtype that the matrix had.

    Examples:
        >>> weight = sk.quantize(jnp.ones((64, 3)), bits=4)
        >>> weight, weight.values.nbytes + weight.scales.nbytes
        (Quantized(float32[64, 3], bits=4), 108)
    """

    values: Array
    scales: Array
    inputs: int = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    original_dtype: str = dataclasses.field(metadata={"static": True})

    # NumPy then leaves ``array @ self`` to ``__rmatmul__``.
    __array_ufunc__ = None

    @property
    def bits(self) -> int:
        """8 or 4."""
        return 8 if self.values.dtype == jnp.int8 else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that this stands for."""
        *stacked, outputs, _ = self.values.shape
        return (*stacked, outputs, self.inputs) if self.axis else (*stacked, self.inputs, outputs)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the matrix that this stands for."""
        return jnp.dtype(self.original_dtype)

    def __rmatmul__(self, x: Array) -> Array:
        return multiply(jnp.asarray(x), self, False, x.dtype)

    def __repr__(self) -> str:
        if not hasattr(self.values, "dtype"):  # JAX also builds trees of other things.
            return f"Quantized(values={self.values!r}, scales={self.scales!r})"
        return f"Quantized({self.dtype}{list(self.shape)}, bits={self.bits})"


def stored_rows(weights: Quantized, dtype: DTypeLike) -> Array:
    """Dequantises the rows as they are stored: ``[..., outputs, inputs]``."""
    *leading, groups = weights.scales.shape
    integers = weights.values.reshape(*leading, groups, GROUP * weights.bits // 8)
    if weights.bits == 4:
        # On a GPU, a broadcast takes fewer launches than concatenating the halves.
        shifts = lax.expand_dims(jnp.uint8([[0], [4]]), range(integers.ndim - 1))
        halves = (integers[..., None, :] >> shifts) & np.uint8(15)
        integers = halves.reshape(*leading, groups, GROUP).astype(jnp.int8) - np.int8(8)
    # The product is exact in float32, since each factor has at most 8 significant bits.
    rows = integers.astype(jnp.float32) * weights.scales.astype(jnp.float32)[..., None]
    return rows.reshape(*leading, groups * GROUP)[..., : weights.inputs].astype(dtype)


def multiply(x: Array, weights: Quantized, transposed: bool, dtype: DTypeLike) -> Array:
    """The definition of a product. The backward pass dequantises again, so no copy is kept."""
    product = jnp.inner if weights.axis == transposed else jnp.matmul

    @jax.checkpoint
    def run(x: Array, weights: Quantized) -> Array:
        return product(x, stored_rows(weights, x.dtype), preferred_element_type=dtype)

    return run(x, weights)


@functools.partial(compiling.jit, static_argnames=("bits", "axis"))
def quantize_matrix(matrix: Array, bits: int, axis: int) -> Quantized:
    """Rounds a matrix, in groups along ``axis``. A group that is not finite becomes NaN."""
    rows = (matrix if axis else matrix.T).astype(jnp.float32)
    outputs, inputs = rows.shape
    groups = -(-inputs // GROUP)
    grouped = jnp.pad(rows, [(0, 0), (0, -inputs % GROUP)]).reshape(outputs, groups, GROUP)
    scales = _scales_for_8_bits(grouped) if bits == 8 else _scales_for_4_bits(grouped)
    values = _integers(grouped, scales, bits).astype(jnp.int8)
    if bits == 4:
        low, high = jnp.split((values + np.int8(8)).astype(jnp.uint8), 2, axis=-1)
        values = low | high << np.uint8(4)
    scales = jnp.where(jnp.isfinite(grouped).all(axis=-1), scales, jnp.nan).astype(jnp.bfloat16)
    values = values.reshape(outputs, groups * GROUP * bits // 8)
    return Quantized(values, scales, inputs, axis, matrix.dtype.name)


def _scales_for_8_bits(grouped: Array) -> Array:
    return _as_stored(jnp.abs(grouped).max(axis=-1) / 127)


def _scales_for_4_bits(grouped: Array) -> Array:
    """For each group, the candidate scale that gives the least squared error.

    The integers run from -8 to 7, so the scale's sign puts the largest weight on the longer side.
    """
    low, high = grouped.min(axis=-1), grouped.max(axis=-1)
    largest = jnp.where(-low > high, low, high)

    def better(best: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
        scales = _as_stored(largest / level)
        residual = grouped - _integers(grouped, scales, 4) * scales[..., None]
        error = jnp.square(residual / _nonzero(largest)[..., None]).sum(axis=-1)
        return (jnp.where(error < best[1], scales, best[0]), jnp.minimum(error, best[1])), None

    start = jnp.zeros_like(largest), jnp.full_like(largest, jnp.inf)
    return lax.scan(better, start, jnp.asarray(_LEVELS, jnp.float32))[0][0]


def _as_stored(scales: Array) -> Array:
    """Rounds to bfloat16 before the integers are chosen, so that the rounding adds no error."""
    return lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)


def _integers(grouped: Array, scales: Array, bits: int) -> Array:
    lowest, highest = (-127, 127) if bits == 8 else (-8, 7)
    return jnp.round(grouped / _nonzero(scales)[..., None]).clip(lowest, highest)


def _nonzero(divisor: Array) -> Array:
    return jnp.where(divisor == 0, 1, divisor)
