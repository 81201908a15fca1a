"""Softmax attention over the pairs of blocks that can see each other, and no others."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import compiling, hardware
from seqkit._base.arrays import align, common_dtype, is_symbolic, poison, select, take, wide
from seqkit.ops.pairs import LEFT, RIGHT, Pairs, PairSum
from seqkit.ragged import Ragged, layout
from seqkit.ragged.blocks import Blocks, block_size

_BLOCK = 128
# How many scores a turn of the loop makes. A CPU needs its cache, and an accelerator few turns.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**18, 2**25
_FAR = 2**30


@functools.partial(compiling.jit, static_argnames=("causal", "window"))
def attention(
    queries: Ragged,
    keys: Ragged,
    values: Array,
    scale: ArrayLike,
    causal: bool,
    window: int | None,
    offset: Array | None = None,
    reach: Array | None = None,
) -> Array:
    """Steps are ``[heads, width]``, and ``values`` is laid out like ``keys``.

    ``reach``, ``[rows, time]``, limits how far behind each query a key may lie.
    """
    dtype = common_dtype(queries.values, keys.values, values)
    left, right = (Blocks.of(x, block_size(x, _BLOCK)) for x in (queries, keys))
    first, last = _visible(left, right, causal, window, offset, reach)
    # A weight of zero would not keep a NaN from the queries that cannot see it.
    finite = jnp.isfinite(values).all(axis=(2, 3)) if causal or window else None
    values = values if finite is None else select(finite, values)

    # The query heads that share a key head become one taller block.
    q = left.gather(queries.values.astype(wide(dtype)))
    k, v = right.gather((keys.values.astype(wide(dtype)), values.astype(wide(dtype))))
    count, heads, size, width = q.shape
    shared = heads // k.shape[1]
    scale = jnp.asarray(scale, q.dtype)
    q = jnp.where(scale < 0, -q, q).reshape(count, heads // shared, shared * size, width)
    positions = *(jnp.tile(bound, (1, shared)) for bound in (first, last)), right.positions

    def scores(q: Array, k: Array, first: Array, last: Array, at: Array) -> tuple[Array, Array]:
        at = at[:, None, None]
        visible = (at >= first[:, None, :, None]) & (at <= last[:, None, :, None])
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

    pairs, sides = _pairs(left, right, first, last), [LEFT, RIGHT, LEFT, LEFT, RIGHT]
    sizes = count, k.shape[0]
    shape = sizes, _group(sizes, heads * size * right.size)
    fixed = lax.stop_gradient((q, k))
    (top,) = PairSum(largest, sides, [LEFT], *shape).loop(pairs, *fixed, *positions, maximum=True)
    mixed, totals = PairSum(weighted, [RIGHT, LEFT, LEFT, *sides], [LEFT, LEFT], *shape)(
        pairs, v, top, jnp.full(count, jnp.where(scale < 0, -scale, scale)), q, k, *positions
    )
    mixed /= jnp.where(totals == 0, 1, totals)[..., None]
    mixed = mixed.reshape(count, heads, size, v.shape[-1])
    if finite is not None:
        tainted = _sees(~finite, keys, left.owner, first, last)
        mixed = poison(tainted[:, None], mixed)
    return left.scatter(mixed.astype(dtype))


def _visible(
    left: Blocks,
    right: Blocks,
    causal: bool,
    window: int | None,
    offset: Array | None,
    reach: Array | None,
) -> tuple[Array, Array]:
    """The positions of each query's first and last key, ``[blocks, size]``."""
    at = left.positions
    if offset is not None:
        at += take(offset.clip(0, _FAR // 2), left.owner)[:, None]
    span = _FAR if window is None else min(window - 1, _FAR)
    behind = span if reach is None else jnp.minimum(span, take(reach.ravel(), left.slots))
    last = jnp.minimum(at if causal else at + span, take(right.lengths, left.owner)[:, None] - 1)
    return jnp.maximum(at - behind, 0), jnp.where(left.slots < 0, -1, last)


def _pairs(left: Blocks, right: Blocks, first: Array, last: Array) -> Pairs:
    earliest = jnp.where(first <= last, first, _FAR).min(axis=1) // right.size
    counts = last.max(axis=1) // right.size - earliest + 1
    return Pairs(take(right.first, left.owner) + earliest, jnp.maximum(counts, 0))


def _sees(marked: Array, keys: Ragged, owner: Array, first: Array, last: Array) -> Array:
    """Whether each query has a marked slot among its keys."""
    before = jnp.pad(jnp.cumsum(marked.ravel(), dtype=jnp.int32), (1, 0))
    start = take(layout.bounds(keys.segment_ids, keys.num_segments)[0], owner)[:, None]
    return (first <= last) & (take(before, start + last + 1) > take(before, start + first))


def _group(sizes: tuple[int, int], scores_each: int) -> int:
    """How many pairs to take at once: no more than a batch of short sequences has."""
    group = max(
        (_CPU_SCORES if hardware.on_cpu() else _ACCELERATOR_SCORES) // max(scores_each, 1), 1
    )
    return group if is_symbolic(*sizes) else min(group, 2 * max(sizes))
