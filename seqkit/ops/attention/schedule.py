"""A loop over pairs of blocks whose results are added up without atomics.

An iteration takes many pairs, and several of them may share a block of queries or of keys. Adding
their results with a scatter would need atomic sums, which a GPU performs in no fixed order. So the
loop goes through the attention matrix in bands of ``BAND`` diagonals. Within a band, a block is in
at most ``BAND`` pairs. One of those gathers the results of all, and only that one writes.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import take, varying_as
from seqkit.ops.attention.call import FAR
from seqkit.ops.attention.tiling import Tiling
from seqkit.ragged.blocks import owners

BAND = 8
Carry = TypeVar("Carry")


class Side(NamedTuple):
    """The blocks of queries, or those of keys, in the pairs of one iteration.

    Attributes:
        block: ``[pairs]``, each pair's block, or -1 for an idle pair.
        writes: ``[pairs]``, true for the first pair that has each block.
        partners: ``[pairs, BAND]``, the pairs that have the same block, itself included, and then
            -1. For keys it is complete only where ``writes`` holds.
    """

    block: Array
    writes: Array
    partners: Array

    def total(self, results: Array, dtype: jnp.dtype) -> Array:
        """For each pair, the sum of its partners' ``results``."""
        parts = [take(results, self.partners[:, i]).astype(dtype) for i in range(BAND)]
        return sum(parts[1:], parts[0])


def over_pairs(
    tiling: Tiling, count: int, visit: Callable[[Side, Side, Carry], Carry], carry: Carry
) -> Carry:
    """Calls ``visit(queries, keys, carry)`` with ``count`` pairs at a time, until all are done."""
    first, counts = tiling.pairs
    last = first + counts - 1
    # Diagonal 0 of a sequence goes through the last block of keys that its first queries see.
    opening = take(tiling.queries.first, tiling.queries.owner)
    diagonal = take(last, opening) + jnp.arange(len(first), dtype=jnp.int32) - opening
    highest = jnp.where(counts > 0, last - diagonal, -FAR).max()
    lowest = jnp.where(counts > 0, first - diagonal, FAR).min()

    def iteration(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        band, done, carry = (
            state  # The band's highest diagonal, and how many of its pairs are done.
        )
        begin = jnp.maximum(first, diagonal + band - BAND + 1)
        sizes = jnp.maximum(jnp.minimum(last, diagonal + band) - begin + 1, 0)
        ends = jnp.cumsum(sizes, dtype=jnp.int32) - done
        carry = visit(*_sides(begin, sizes, ends, count), carry)
        more = ends[-1] > count
        return jnp.where(more, band, band - BAND), jnp.where(more, done + count, 0), carry

    start = varying_as((highest, jnp.int32(0), carry), tiling.pairs)
    return lax.while_loop(lambda state: state[0] >= lowest, iteration, start)[2]


def _sides(begin: Array, sizes: Array, ends: Array, count: int) -> tuple[Side, Side]:
    """Query block ``i`` has ``sizes[i]`` pairs, which begin at key block ``begin[i]``.

    Pairs are numbered from this iteration's first, and those of block ``i`` end at ``ends[i]``.
    """

    def pair_of(query: Array, key: Array) -> Array:
        """The number of the pair that has these two blocks, or -1 if this iteration has none."""
        first_key, size, end = take((begin, sizes, ends), query)
        pair = end - size + key - first_key
        exists = (first_key <= key) & (key < first_key + size) & (pair >= 0) & (pair < count)
        return jnp.where(exists, pair, -1)

    pairs, steps = jnp.arange(count, dtype=jnp.int32), jnp.arange(BAND, dtype=jnp.int32)[None]
    query = owners(ends, pairs)
    first_key, size, end = take((begin, sizes, ends), query)
    key, busy = jnp.where(query < 0, -1, first_key + pairs - (end - size)), query >= 0
    leader = jnp.maximum(end - size, 0)
    same_query = pair_of(query[:, None], (key + leader - pairs)[:, None] + steps)
    same_key = pair_of(query[:, None] + steps, key[:, None])
    return (
        Side(query, busy & (pairs == leader), same_query),
        Side(key, busy & (pair_of(query - 1, key) < 0), same_key),
    )
