"""``kernel="xla"``: attention's definition, over the pairs of blocks that can see each other."""

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import align, is_symbolic, select, take, wide
from seqkit.ops.attention import ring
from seqkit.ops.attention.call import Call
from seqkit.ops.pairs import LEFT, RIGHT, Pairs, PairSum
from seqkit.ragged.blocks import Blocks, block_size

_BLOCK = 128
# How many scores a turn of the loop makes. A CPU needs its cache, and an accelerator few turns.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**18, 2**25
_FAR = 2**30


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    queries, keys, scale, options, offset, reach, cache = call
    if keys is None:
        return ring.attend_once(call)
    keys, dtype = keys if cache is None else ring.joined(cache, keys), queries.values.dtype
    left, right = (Blocks.of(x, block_size(x, _BLOCK)) for x in (queries, keys))
    first, last = _visible(left, right, options.causal, options.window, offset, reach)
    k, v = (a.astype(wide(dtype)) for a in keys.values)
    if options.causal or options.window:
        # A weight of zero would not keep a NaN from the queries that cannot see it. A mask does.
        finite = jnp.isfinite(v).all(axis=3)
        k, v = jnp.where(finite[..., None], k, jnp.nan), select(finite, v)

    # The query heads that share a key head become one taller block.
    q = left.gather(queries.values.astype(wide(dtype)))
    k, v = right.gather((k, v))
    count, heads, size, width = q.shape
    shared = heads // k.shape[1]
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


def _group(sizes: tuple[int, int], scores_each: int) -> int:
    """How many pairs to take at once: no more than a batch of short sequences has."""
    group = max(
        (_CPU_SCORES if hardware.on_cpu() else _ACCELERATOR_SCORES) // max(scores_each, 1), 1
    )
    return group if is_symbolic(*sizes) else min(group, 2 * max(sizes))
