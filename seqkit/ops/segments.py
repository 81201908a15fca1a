"""Reductions over each sequence, from ``[rows, time, ...]`` to ``[num_segments, ...]``.

Padding is left out, whatever it holds. An empty sequence sums to zero, and has no valid argmax. On
a CPU the reductions are scatters. On an accelerator, a scatter with colliding indices is slow and
nondeterministic, so there each sequence gathers its slots instead.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, at_most, flatten_slots, is_symbolic, select, take
from seqkit.ragged import layout

_BLOCK, _SHORT_BLOCK = 64, 32
_RUN, _LEVELS = 256, 2
_NO_SLOT = 2**31 - 1


def segment_sum(values: Array, ids: Array, num_segments: int) -> Array:
    long = at_most(2 * _BLOCK * num_segments - ids.size, 0) and not is_symbolic(ids.size)
    if _scatters(ids) and not (long and ids.size % _SHORT_BLOCK == 0):
        return _scattered_sum(values, ids, num_segments)
    return _sum_by_blocks(values, ids, num_segments)


def segment_spread(values: Array, ids: Array) -> Array:
    """``values[ids]``, and zero at padding. Its gradient is ``_scattered_sum``, and as accurate."""
    levels = _scatter_indices(ids, values.shape[0])
    spread = take(values, levels.pop())
    for indices in reversed(levels):
        spread = take(jnp.concatenate([values, spread]), indices)
    return spread.reshape(*ids.shape, *values.shape[1:])


def segment_argmax(values: Array, ids: Array, num_segments: int) -> Array:
    """The earliest flat slot that holds each maximum. A NaN counts as the maximum."""
    values = flatten_slots(values)
    slots = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    if not _scatters(ids):
        nothing = jnp.zeros((), values.dtype), jnp.int32(_NO_SLOT)
        return _reduce_ranges(_larger, nothing, (values, slots), ids, num_segments)[1]
    ids = ids.ravel()
    largest = take(jax.ops.segment_max(values, ids, num_segments), ids)
    candidates = jnp.where((values == largest) | (values != values), slots, values.shape[0])
    return jax.ops.segment_min(candidates, ids, num_segments)


def _scatters(ids: Array) -> bool:
    return hardware.on_cpu() or is_symbolic(*ids.shape)


def _scattered_sum(values: Array, ids: Array, num_segments: int) -> Array:
    levels, values, totals = _scatter_indices(ids, num_segments), flatten_slots(values), []
    for indices, blocks in itertools.pairwise(levels):
        sums = jax.ops.segment_sum(values, indices, num_segments + blocks.shape[0])
        totals.append(sums[:num_segments])
        values = sums[num_segments:]
    return sum(totals, jax.ops.segment_sum(values, levels[-1], num_segments))


def _scatter_indices(ids: Array, num_segments: int) -> list[Array]:
    """The scatter indices of a hierarchical sum: for the slots, then for their blocks, and so on.

    A scatter adds its terms one by one, so after a million terms its error is about 1%. To keep
    every sum short, the steps of each block's first sequence are first added into a separate
    partial sum, at entry ``num_segments + block``.
    """
    levels: list[Array] = []
    longest, ids = ids.shape[1], jnp.where(ids < num_segments, ids, -1).ravel()
    while not at_most(longest, _RUN) and len(levels) < _LEVELS:
        block, leaders = jnp.arange(ids.size, dtype=jnp.int32) // _RUN, ids[::_RUN]
        levels.append(jnp.where((ids >= 0) & (ids == leaders[block]), num_segments + block, ids))
        longest, ids = longest // _RUN, leaders
    return [*levels, ids]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_by_blocks(values: Array, ids: Array, num_segments: int) -> Array:
    values = flatten_slots(values)
    if not _scatters(ids):
        return _reduce_ranges(jnp.add, jnp.zeros((), values.dtype), values, ids, num_segments)
    # A scatter is single-threaded, so it gets only the blocks in which a sequence begins or ends.
    blocks = ids.reshape(1, ids.size // _SHORT_BLOCK, _SHORT_BLOCK)
    whole = (blocks == blocks[..., :1]).all(axis=2)
    owners = jnp.where(whole, blocks[..., 0], -1)
    sums = values.reshape(*blocks.shape, *values.shape[1:]).sum(axis=2, dtype=values.dtype)
    others = jnp.where(whole[..., None], -1, blocks).ravel()
    return _scattered_sum(sums, owners, num_segments) + jax.ops.segment_sum(
        values, others, num_segments
    )


@_sum_by_blocks.defjvp
def _sum_by_blocks_jvp(
    num_segments: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The transpose of this scatter is one gather, so a gradient scatters nothing."""
    values, ids = primals
    return _sum_by_blocks(values, ids, num_segments), _scattered_sum(tangents[0], ids, num_segments)


def _larger(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """The larger of two ``(value, slot)`` pairs. NaN wins, and a tie goes to the earlier slot."""
    (a, i), (b, j) = first, second
    beats = (a > b) | ((a != a) & (b == b))
    ties = (a == b) | ((a != a) & (b != b))
    keep = (j == _NO_SLOT) | ((i != _NO_SLOT) & (beats | (ties & (i < j))))
    return lax.select(keep, a, b), lax.select(keep, i, j)


def _reduce_ranges(
    combine: Callable[..., PyTree], identity: PyTree, level: PyTree, ids: Array, num_segments: int
) -> PyTree:
    """Reduces each sequence's range of the flat slots, as a query of a segment tree does.

    A level holds the reductions of blocks of the level below. A range takes its two partial blocks
    from one level, and leaves the whole blocks between them to the next. So two levels serve rows
    of 8,192 steps, and nothing is summed that belongs to another sequence.
    """
    first, last = layout.bounds(ids, num_segments)
    start, end = first[:, None], jnp.where(first < 0, first, last + 1)[:, None]

    def reduce(tree: PyTree) -> PyTree:
        return lax.reduce(tree, identity, combine, (1,))

    def gathered(level: PyTree, index: Array, wanted: Array) -> PyTree:
        found = take(level, index)
        return select(wanted, found, jax.tree.map(jnp.full_like, found, identity))

    def in_blocks(leaf: Array) -> Array:
        count = len(leaf) // _BLOCK
        return leaf[: count * _BLOCK].reshape(count, _BLOCK, *leaf.shape[1:])

    parts, longest, steps = [], ids.shape[1], jnp.arange(_BLOCK, dtype=jnp.int32)[None]
    while longest > 2 * _BLOCK:
        whole_start, whole_end = -(-start // _BLOCK), end // _BLOCK
        head, tail = start + steps, jnp.maximum(whole_end, whole_start) * _BLOCK + steps
        wanted = jnp.hstack([head < jnp.minimum(whole_start * _BLOCK, end), tail < end])
        parts.append(gathered(level, jnp.hstack([head, tail]), wanted))
        level = reduce(jax.tree.map(in_blocks, level))
        start, end, longest = whole_start, whole_end, longest // _BLOCK
    rest = start + jnp.arange(longest, dtype=jnp.int32)[None]
    parts.append(gathered(level, rest, rest < end))
    return functools.reduce(combine, map(reduce, parts))
