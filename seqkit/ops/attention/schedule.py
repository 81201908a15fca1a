"""A loop over pairs of blocks whose results are added up without atomics.

An iteration takes many pairs, and several of them may share a block of queries or of keys. Adding
their results with a scatter would need atomic sums, which a GPU performs in no fixed order. So the
loop goes through the attention matrix in bands of ``BAND`` diagonals. Within a band, a block is in
at most ``BAND`` pairs. One of those gathers the results of all, and only that one writes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import align, select, take, varying_as, widen
from seqkit.ops.attention.call import FAR
from seqkit.ops.attention.tiling import Tiling

BAND = 8
Carry = TypeVar("Carry")


class Side(NamedTuple):
    """The blocks of queries, or those of keys, in the pairs of one iteration.

    Attributes:
        block: ``[pairs]``, each pair's block. An idle pair has any block, and never writes.
        slot: ``[pairs]``, where that block begins along the batch's flattened rows.
        steps: ``[pairs]``, how many steps it holds.
        written: ``[pairs]``, the same for the first pair that has each block, and 0 for the others.
        partners: ``[pairs, BAND]``, the pairs that have the same block, itself included, and then
            -1. For keys it is complete only in a pair that writes.
        present: ``partners >= 0``.
    """

    block: Array
    slot: Array
    steps: Array
    written: Array
    partners: Array
    present: Array

    def of_partners(self, results: Array, absent: float) -> list[Array]:
        """For each pair, the ``results`` of its first partner, of its second, and so on."""
        return [
            jnp.where(align(self.present[:, i], results), _at(results, self.partners[:, i]), absent)
            for i in range(BAND)
        ]

    def total(self, results: Array) -> Array:
        """For each pair, the sum of its partners' ``results``, in float32 or wider."""
        return functools.reduce(jnp.add, widen(self.of_partners(results, 0)))


def gather(array: Array, index: Array) -> Array:
    """``array[index]``, or zeros where the index is negative. Unlike ``take``, it is one kernel."""
    return select(index >= 0, _at(array, index))


def _at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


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
    extents = [(side.slots[:, 0], (side.slots >= 0).sum(1, jnp.int32)) for side in tiling[:2]]

    def iteration(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        # The band's highest diagonal, and how many of its pairs are done.
        band, done, carry = state
        begin = jnp.maximum(first, diagonal + band - BAND + 1)
        sizes = jnp.maximum(jnp.minimum(last, diagonal + band) - begin + 1, 0)
        ends = jnp.cumsum(sizes, dtype=jnp.int32) - done
        queries, keys = _sides(begin, sizes, ends, count, extents)
        more, carry = ends[-1] > count, visit(queries, keys, carry)
        return jnp.where(more, band, band - BAND), jnp.where(more, done + count, 0), carry

    start = varying_as((highest, jnp.int32(0), carry), tiling.pairs)
    return lax.while_loop(lambda state: state[0] >= lowest, iteration, start)[2]


def _sides(
    begin: Array, sizes: Array, ends: Array, count: int, extents: list[tuple[Array, Array]]
) -> list[Side]:
    """Query block ``i`` has ``sizes[i]`` pairs, which begin at key block ``begin[i]``.

    Pairs are numbered from this iteration's first, and those of block ``i`` end at ``ends[i]``.
    """
    starts, shift = ends - sizes, ends - sizes - begin

    def pair_of(query: Array, key: Array) -> Array:
        """The number of the pair that has these two blocks, or -1 if this iteration has none."""
        pair = key + _at(shift, query)
        exists = (_at(starts, query).clip(0) <= pair) & (pair < _at(ends, query).clip(max=count))
        return jnp.where(exists & (query >= 0) & (query < len(ends)), pair, -1)

    pairs, steps = jnp.arange(count, dtype=jnp.int32), jnp.arange(BAND, dtype=jnp.int32)[None]
    query = (ends[None] <= pairs[:, None]).sum(1, jnp.int32)
    key, leader = pairs - _at(shift, query), _at(starts, query).clip(0)
    same_query = pair_of(query[:, None], (key + leader - pairs)[:, None] + steps)
    same_key = pair_of(query[:, None] + steps, key[:, None])
    leads = pairs == leader, pair_of(query - 1, key) < 0

    columns = []
    for block, (slots, lengths), writes, partners in zip(
        (query, key), extents, leads, (same_query, same_key), strict=True
    ):
        length = _at(lengths, block)
        written = jnp.where(writes & (pairs < ends[-1]), length, 0)
        columns += [jnp.stack([block, _at(slots, block), length, written], axis=1), partners]
    # As one table, all of this is one kernel. XLA would otherwise launch one for each use.
    table = jnp.concatenate(columns, axis=1).reshape(count, 2, -1)
    table, present = lax.optimization_barrier((table, table >= 0))
    return [Side._make((*table[:, i, :4].T, table[:, i, 4:], present[:, i, 4:])) for i in range(2)]
