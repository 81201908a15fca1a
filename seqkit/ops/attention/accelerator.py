"""The plain JAX form for accelerators: FlashAttention's two passes, made of XLA's operations.

The forward pass computes each score once, with an online softmax. The backward pass computes the
weights again from each query's largest score and sum of weights. Every matmul takes its operands
in the call's dtype, and sums across blocks are kept in float32 or wider. Blocks are gathered
straight from the batch, so no blocked copy of it is made.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import grid, put, wide
from seqkit.kernels import wrapper
from seqkit.ops.attention.call import Call, between, visible_keys
from seqkit.ops.attention.schedule import BAND, Side, gather, over_pairs
from seqkit.ops.attention.tiling import Tiling, maskable, tile
from seqkit.ragged import Ragged, assemble
from seqkit.ragged.blocks import block_size

_BLOCK = 256
# The scores, queries and keys of one loop iteration. More would save launches, but waste more work
# in the last iteration of each band.
_ELEMENTS = 60 * 2**20


@dataclasses.dataclass(frozen=True)
class _Operands:
    """A call's arrays as tables ``[slots * heads, width]``, and how pairs of blocks index them."""

    tiling: Tiling
    q: Array
    k: Array
    v: Array
    scale: Array
    heads: int
    key_heads: int

    @staticmethod
    def of(call: Call) -> "_Operands":
        """A negative scale gives its sign to the queries, so that the largest score weighs most."""
        q, (k, v) = call.queries.values, maskable(call)
        tables = _table(jnp.where(call.scale < 0, -q, q)), _table(k), _table(v)
        heads = q.shape[2], k.shape[2]
        return _Operands(tile(call, _block_size), *tables, jnp.abs(call.scale), *heads)

    @property
    def pairs_per_iteration(self) -> int:
        (query_blocks, queries), (key_blocks, keys) = (b.slots.shape for b in self.tiling[:2])
        elements = self.heads * (queries * keys + (queries + keys) * self.q.shape[1])
        most = min(2 * max(query_blocks, key_blocks), BAND * min(query_blocks, key_blocks))
        return max(min(_ELEMENTS // elements, most), 1)

    def query_rows(self, side: Side, writing: bool = False) -> Array:
        """``[pairs, key_heads, queries]``. The query heads of one key head make a taller block."""
        rows = _rows(self.tiling.queries.size, self.heads, side, writing)
        return rows.reshape(len(rows), self.key_heads, -1)

    def key_rows(self, side: Side, writing: bool = False) -> Array:
        return _rows(self.tiling.keys.size, self.key_heads, side, writing)

    def visible(self, queries: Side, keys: Side) -> Array:
        """bool ``[pairs, 1, queries, keys]``."""
        bounds = (gather(bound, queries.block) for bound in (self.tiling.first, self.tiling.last))
        first, last = (jnp.tile(bound, (1, self.heads // self.key_heads)) for bound in bounds)
        return between(first, last, gather(self.tiling.keys.positions, keys.block))[:, None]

    def exp(self, scores: Array, maximum: Array) -> Array:
        return jnp.exp(jnp.minimum(scores - maximum, 0) * self.scale)


def _block_size(x: Ragged) -> int:
    """For short sequences, twice the usual size. That wastes scores, but gathers fewer blocks."""
    size = block_size(x, _BLOCK)
    return 2 * size if size < min(_BLOCK, x.segment_ids.shape[1]) else size


def _matmul(a: Array, b: Array) -> Array:
    """bfloat16 stays bfloat16, to move fewer bytes. float16 could overflow, so it widens."""
    dtype = a.dtype if a.dtype == jnp.bfloat16 else wide(a.dtype)
    return jnp.matmul(a, b, preferred_element_type=dtype)


def _table(steps: Array) -> Array:
    return steps.reshape(-1, steps.shape[-1])


def _rows(size: int, heads: int, side: Side, writing: bool) -> Array:
    """``[pairs, heads, size]``: where each block's steps lie in a table, or -1."""
    _, head, step = grid(len(side.slot), heads, size)
    slot, steps = (a[:, None, None] for a in (side.slot, side.written if writing else side.steps))
    return jnp.where(step < steps, (slot + step) * heads + head, -1)


def _forward(keep: bool, call: Call) -> tuple[Array, Array]:
    """The result, and each query's largest score and sum of weights, ``[slots * heads, 2]``."""
    x, dtype = _Operands.of(call), call.queries.values.dtype
    lowest = float(jnp.finfo(wide(dtype)).min)

    def visit(queries: Side, keys: Side, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, visible = x.query_rows(queries), x.visible(queries, keys)
        k, v = (gather(a, x.key_rows(keys)) for a in (x.k, x.v))
        scores = jnp.matmul(gather(x.q, rows), k.mT, preferred_element_type=wide(dtype))
        old_maximum, old_total = jnp.split(gather(sums[1], rows), 2, axis=-1)
        maximum = jnp.where(visible, scores, lowest).max(axis=-1, keepdims=True)
        maximum = functools.reduce(jnp.maximum, queries.of_partners(maximum, lowest), old_maximum)
        weights = jnp.where(visible, x.exp(scores, maximum), 0)

        rows, rescale = x.query_rows(queries, writing=True), x.exp(old_maximum, maximum)
        total = rescale * old_total + queries.total(weights.sum(axis=-1, keepdims=True))
        earlier = sums[0].at[rows]
        y = earlier.multiply(rescale, mode="drop", unique_indices=True, wrap_negative_indices=False)
        y = put(y, rows, queries.total(_matmul(weights.astype(dtype), v)), add=True)
        return y, put(sums[1], rows, jnp.concatenate([maximum, total], axis=-1))

    y = jnp.zeros((len(x.q), x.v.shape[1]), wide(dtype))
    statistics = jnp.tile(jnp.array([[lowest, 0]], wide(dtype)), (len(x.q), 1))
    y, statistics = over_pairs(x.tiling, x.pairs_per_iteration, visit, (y, statistics))
    first, last = visible_keys(call)
    shape = call.queries.values.shape[:3]
    totals = jnp.where((first <= last)[..., None], statistics[:, 1].reshape(shape), 1)
    y = y.reshape(*shape, -1) / totals[..., None]
    return y.astype(dtype), statistics


def _backward(wanted: Call, call: Call, y: Array, statistics: Array, d_y: Array) -> Call:
    assert call.keys_values is not None
    x, dtype = _Operands.of(call), y.dtype
    y, d_y = _table(y), _table(d_y)
    # The mean of the weights' gradients, under the weights. FlashAttention calls it delta.
    means = (y.astype(wide(dtype)) * d_y.astype(wide(dtype))).sum(axis=1, keepdims=True)
    statistics = jnp.concatenate([statistics[:, :1], 1 / statistics[:, 1:], means], axis=1)

    def visit(queries: Side, keys: Side, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        q, d, per_query = (gather(a, x.query_rows(queries)) for a in (x.q, d_y, statistics))
        k, v = (gather(a, x.key_rows(keys)) for a in (x.k, x.v))
        maximum, reciprocal, mean = jnp.split(per_query, 3, axis=-1)
        visible = x.visible(queries, keys)
        scores = jnp.matmul(q, k.mT, preferred_element_type=wide(dtype))
        weights = jnp.where(visible, x.exp(scores, maximum) * reciprocal, 0)
        d_scores = jnp.where(visible, weights * (_matmul(d, v.mT).astype(wide(dtype)) - mean), 0)
        weights, d_scores = weights.astype(dtype), d_scores.astype(dtype)

        d_q = queries.total(_matmul(d_scores, k))
        d_k, d_v = keys.total(_matmul(d_scores.mT, q)), keys.total(_matmul(weights.mT, d))
        return (
            put(sums[0], x.query_rows(queries, writing=True), d_q, add=True),
            *put(sums[1:], x.key_rows(keys, writing=True), (d_k, d_v), add=True),
        )

    zeros = tuple(jnp.zeros(a.shape, wide(dtype)) for a in (x.q, x.k, x.v))
    d_q, d_k, d_v = over_pairs(x.tiling, x.pairs_per_iteration, visit, zeros)
    q, (k, v) = call.queries.values, call.keys_values.values
    d_q = d_q.reshape(q.shape)
    d_scale = jnp.where(call.queries.mask[..., None, None], q.astype(d_q.dtype) * d_q, 0).sum()
    d_k_v = (d_k * x.scale).astype(dtype).reshape(k.shape), d_v.astype(dtype).reshape(v.shape)
    queries, keys = call.queries, call.keys_values
    return call._replace(
        queries=assemble(
            (d_q * call.scale).astype(dtype), queries.segment_ids, queries.segment_mask
        ),
        keys_values=assemble(d_k_v, keys.segment_ids, keys.segment_mask),
        scale=d_scale,
    )


PASSES = wrapper.Passes(_forward, _backward, cannot_lower=lambda context: None)
