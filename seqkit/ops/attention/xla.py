"""``kernel="xla"``: attention in plain JAX, which defines the result.

The definition sums over the pairs of blocks that attend. On an accelerator, values and first
derivatives come from accelerator.py, which moves less memory. A decoding step is in decoding.py.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import align, is_symbolic, wide, widen
from seqkit.kernels import wrapper
from seqkit.ops.attention import accelerator, decoding, kv_cache
from seqkit.ops.attention.call import Call, between
from seqkit.ops.attention.tiling import maskable, tile
from seqkit.ops.pairs import LEFT, RIGHT, PairSum
from seqkit.ragged.blocks import block_size

_BLOCK = 128
# Scores per loop iteration. On a CPU they should fit the cache. An accelerator wants few launches.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**18, 2**25


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    if call.keys_values is None:
        return decoding.attend_to_cache(call)
    if call.cache is not None:
        everything = kv_cache.prepend_to(call.cache, call.keys_values)
        call = call._replace(keys_values=everything, cache=None)
    sizes = [size for leaf in jax.tree.leaves(call) for size in leaf.shape]
    if hardware.on_cpu() or is_symbolic(*sizes) or 0 in sizes:
        return _sum_over_pairs(call)
    return wrapper.run(_SUM_OVER_PAIRS, accelerator.PASSES, "auto", call)


def _sum_over_pairs(call: Call) -> Array:
    """Two passes: one for each query's largest score, and one for the weighted sum of values."""
    dtype, scale = call.queries.values.dtype, call.scale
    queries, keys, first, last, pairs = tile(call, lambda x: block_size(x, _BLOCK))
    q = queries.gather(call.queries.values.astype(wide(dtype)))
    k, v = keys.gather(maskable(widen(call)))

    # In grouped-query attention, the query heads of one key head become one taller block.
    count, heads, size, width = q.shape
    group = heads // k.shape[1]
    q = jnp.where(scale < 0, -q, q).reshape(count, heads // group, group * size, width)
    positions = *(jnp.tile(bound, (1, group)) for bound in (first, last)), keys.positions

    def scores(q: Array, k: Array, *positions: Array) -> tuple[Array, Array]:
        return matmul("phqd,phkd->phqk", q, k), between(*positions)[:, None]

    def matmul(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=q.dtype)

    def largest(*entries: Array) -> list[Array]:
        each, visible = scores(*entries)
        return [jnp.where(visible, each, -jnp.inf).max(axis=-1)]

    def weighted(v: Array, maximum: Array, scale: Array, *entries: Array) -> list[Array]:
        each, visible = scores(*entries)
        below = jnp.where(visible, each - maximum[..., None], 0) * align(scale, each)
        weights = jnp.where(visible, jnp.exp(below), 0)
        return [matmul("phqk,phkd->phqd", weights, v), weights.sum(axis=-1)]

    sides, counts = [LEFT, RIGHT, LEFT, LEFT, RIGHT], (count, k.shape[0])
    shape = counts, _pairs_per_iteration(counts, heads * size * keys.size)
    first_pass = PairSum(largest, sides, [LEFT], *shape)
    (maximum,) = first_pass.loop(pairs, *lax.stop_gradient((q, k)), *positions, maximum=True)
    y, totals = PairSum(weighted, [RIGHT, LEFT, LEFT, *sides], [LEFT, LEFT], *shape)(
        pairs, v, maximum, jnp.full(count, jnp.where(scale < 0, -scale, scale)), q, k, *positions
    )
    y /= jnp.where(totals == 0, 1, totals)[..., None]
    return queries.scatter(y.reshape(count, heads, size, v.shape[-1]).astype(dtype))


def _pairs_per_iteration(block_counts: tuple[int, int], scores_per_pair: int) -> int:
    """As many as the budget of scores allows, but no more than a batch of short sequences has."""
    budget = _CPU_SCORES if hardware.on_cpu() else _ACCELERATOR_SCORES
    pairs = max(budget // max(scores_per_pair, 1), 1)
    return pairs if is_symbolic(*block_counts) else min(pairs, 2 * max(block_counts))


_SUM_OVER_PAIRS = wrapper.Definition("xla", _sum_over_pairs, weights=("scale",))
DEFINITION = wrapper.Definition("xla", run, weights=("scale",))
