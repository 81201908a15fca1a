"""Softmax attention over the pairs of blocks that can see each other, and no others."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import compiling, hardware
from seqkit._base.arrays import align, common_dtype, is_symbolic, take, wide
from seqkit.ops.pairs import LEFT, RIGHT, Pairs, PairSum
from seqkit.ragged import Ragged
from seqkit.ragged.blocks import Blocks, block_size

_BLOCK = 128
# How many scores a turn of the loop makes. A CPU needs its cache, and an accelerator few turns.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**18, 2**25
_FAR = 2**30


@functools.partial(compiling.jit, static_argnames=("causal", "window"))
def attention(
    queries: Ragged, keys: Ragged, values: Array, scale: ArrayLike, causal: bool, window: int | None
) -> Array:
    """Steps are ``[heads, width]``, and ``values`` is laid out like ``keys``."""
    dtype = common_dtype(queries.values, keys.values, values)
    left, right = (Blocks.of(x, block_size(x, _BLOCK)) for x in (queries, keys))
    # How far a key may lie behind its query, and ahead of it.
    behind = _FAR if window is None else min(window - 1, _FAR)
    ahead = 0 if causal else behind

    # The query heads that share a key head become one taller block.
    q = left.gather(queries.values.astype(wide(dtype)))
    k, v = right.gather((keys.values.astype(wide(dtype)), values.astype(wide(dtype))))
    count, heads, size, width = q.shape
    shared = heads // k.shape[1]
    scale = jnp.asarray(scale, q.dtype)
    q = jnp.where(scale < 0, -q, q).reshape(count, heads // shared, shared * size, width)
    positions = (
        jnp.tile(left.positions, (1, shared)),
        jnp.where(right.slots < 0, -1, right.positions),
    )

    def scores(q: Array, k: Array, at: Array, key_at: Array) -> tuple[Array, Array]:
        distance = at[:, None, :, None] - key_at[:, None, None]
        visible = (key_at[:, None, None] >= 0) & (distance <= behind) & (distance >= -ahead)
        return product("phqd,phkd->phqk", q, k), visible

    def product(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=q.dtype)

    def largest(*entries: Array) -> list[Array]:
        each, visible = scores(*entries)
        return [jnp.where(visible, each, -jnp.inf).max(axis=-1)]

    def weighted(v: Array, top: Array, scale: Array, *entries: Array) -> list[Array]:
        each, visible = scores(*entries)
        below = jnp.where(visible, each - top[..., None], 0) * align(scale, each)
        weights = jnp.where(visible, jnp.exp(below), 0)
        return [product("phqk,phkd->phqd", weights, v), weights.sum(axis=-1)]

    pairs, sides = _pairs(left, right, behind, ahead), [LEFT, RIGHT, LEFT, RIGHT]
    sizes = count, k.shape[0]
    shape = sizes, _group(sizes, heads * size * right.size)
    fixed = lax.stop_gradient((q, k))
    (top,) = PairSum(largest, sides, [LEFT], *shape).loop(pairs, *fixed, *positions, maximum=True)
    mixed, totals = PairSum(weighted, [RIGHT, LEFT, LEFT, *sides], [LEFT, LEFT], *shape)(
        pairs, v, top, jnp.full(count, jnp.where(scale < 0, -scale, scale)), q, k, *positions
    )
    mixed /= jnp.where(totals == 0, 1, totals)[..., None]
    return left.scatter(mixed.reshape(count, heads, size, v.shape[-1]).astype(dtype))


def _pairs(left: Blocks, right: Blocks, behind: int, ahead: int) -> Pairs:
    first, key_steps, query_steps = take((right.first, right.lengths, left.lengths), left.owner)
    earliest = jnp.maximum(left.positions[:, 0] - behind, 0)
    latest = jnp.minimum(jnp.minimum(left.positions[:, -1], query_steps - 1) + ahead, key_steps - 1)
    counts = latest // right.size - earliest // right.size + 1
    return Pairs(first + earliest // right.size, jnp.where(latest >= earliest, counts, 0))


def _group(sizes: tuple[int, int], scores_each: int) -> int:
    """How many pairs to take at once: no more than a batch of short sequences has."""
    group = max(
        (_CPU_SCORES if hardware.on_cpu() else _ACCELERATOR_SCORES) // max(scores_each, 1), 1
    )
    return group if is_symbolic(*sizes) else min(group, 2 * max(sizes))
