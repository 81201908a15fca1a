"""Nested sequences: a tuple of ``Ragged`` levels, outermost first.

The innermost level holds the values. Every other level holds indices into the sequences of the
next, so ``sk.lookup`` takes results up a level and ``sk.descend`` takes them down.
"""

import itertools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import PyTree, is_concrete
from seqkit.packing.levels import per_level, read_levels
from seqkit.packing.lists import pack_sequences, unpack
from seqkit.packing.sequences import Example, ranges
from seqkit.packing.sources import listed
from seqkit.ragged import Ragged, assemble, formats, require_ragged

Sizes = Sequence[int | None] | None


def pack_nested(
    sequences: Iterable[Example],
    *,
    depth: int | None = None,
    rows: Sizes = None,
    time: Sizes = None,
    num_segments: Sizes = None,
    too_long: str = "error",
) -> tuple[Ragged, ...]:
    """Packs nested lists, each level as ``sk.pack`` would. Any member may be empty.

    Args:
        sequences: For example documents, each a list of sentences, each a list of token ids.
        depth: How many levels to make. By default, one for each depth of lists, down to numbers
            or arrays.
        rows: A size or None for each level, outermost first.
        time: In the same form as ``rows``.
        num_segments: In the same form as ``rows``.
        too_long: "error", "truncate" to keep the first ``time`` members at each level, or
            "keep_last" to keep the last.

    Examples:
        >>> documents, sentences = sk.pack_nested([[[1, 2], [3]], [[4]]])
        >>> sums = sk.lookup(sk.pool(sentences, "sum"), documents)
        >>> [s.tolist() for s in sk.unpack(sums)], sk.pool(sums, "sum").tolist()
        ([[3, 3], [4]], [6, 4])
    """
    sequences = listed("sequences", sequences)
    depth = _depth(sequences) if depth is None else checks.integer("depth", depth)
    times = per_level("time", time, depth)
    levels = read_levels("sequences[{}]", sequences, times, too_long)
    sizes = per_level("rows", rows, depth), times, per_level("num_segments", num_segments, depth)
    return tuple(
        pack_sequences(level.name, level.data, count, width, capacity, too_long)
        for level, count, width, capacity in zip(levels, *sizes, strict=True)
    )


def _depth(sequences: Sequence[Example]) -> int:
    depth = 1
    while lists := [s for s in sequences if isinstance(s, list | tuple)]:
        sequences = list(itertools.chain.from_iterable(lists))
        if not sequences or not (isinstance(sequences[0], list | tuple) or np.ndim(sequences[0])):
            break
        depth += 1
    return depth


def unpack_nested(levels: Sequence[Ragged]) -> list[Example]:
    """Nested lists, with the innermost sequences as NumPy arrays.

    Examples:
        >>> sk.unpack_nested(sk.pack_nested([[[1, 2], []], []]))
        [[array([1, 2], dtype=int32), array([], dtype=int32)], []]
    """
    *outer, inner = _with_all_ids(levels)
    members = unpack(inner)
    for level in reversed(outer):
        members = [[members[i] for i in indices] for indices in unpack(level)]
    return list(itertools.compress(members, np.asarray(levels[0].segment_mask)))


def nested_from_offsets(
    flat_values: PyTree, offsets: Sequence[Array | Sequence[int]]
) -> tuple[Ragged, ...]:
    """Wraps a Paddle LoD tensor of any depth. Like ``Ragged.from_offsets``, it works under jit.

    Args:
        flat_values: ``[steps, ...]``.
        offsets: A list for each level, outermost first. Each counts the next level's sequences.

    Examples:
        >>> levels = sk.nested_from_offsets(jnp.arange(6), [[0, 2, 3], [0, 3, 4, 6]])
        >>> [level.lengths.tolist() for level in levels]
        [[2, 1], [3, 1, 2]]
    """
    if len(offsets) == 0 or np.ndim(offsets[0]) == 0:
        raise ValueError(f"offsets is {offsets}. Pass a list for each level, such as [[0, 2, 5]].")
    levels, values = [], flat_values
    for depth in reversed(range(len(offsets))):
        # Checked here first, so that an error names the level.
        total = checks.table("flat_values", values, "steps")[1]
        formats.ids_from_offsets(offsets[depth], total, f"offsets[{depth}]")
        levels.append(Ragged.from_offsets(values, offsets[depth]))
        values = jax.device_put(np.arange(levels[-1].num_segments, dtype=np.int32))
    return tuple(reversed(levels))


def nested_to_offsets(levels: Sequence[Ragged]) -> tuple[PyTree, list[np.ndarray]]:
    """The inverse of ``nested_from_offsets``. Only the innermost values may be traced."""
    offsets = []
    for depth, level in enumerate(_with_all_ids(levels)):
        if depth == 0:
            chosen = np.flatnonzero(levels[0].segment_mask)
        outer = depth < len(levels) - 1
        values, bounds = (jax.tree.map(np.asarray, level) if outer else level).to_offsets()
        lengths = np.diff(bounds)[chosen]
        offsets.append(np.append(0, np.cumsum(lengths)))
        steps = ranges(bounds[chosen], lengths)
        values = jax.tree.map(lambda leaf, steps=steps: leaf.take(steps, axis=0), values)
        if outer:
            chosen = np.asarray(values, np.int64)
    return values, offsets


def _with_all_ids(levels: Sequence[Ragged]) -> list[Ragged]:
    """Checks the levels, and marks every id as in use, so that list indices are ids."""
    if not isinstance(levels, list | tuple) or not levels:
        raise TypeError(f"levels is a {type(levels).__name__}. Pass a tuple of Ragged levels.")
    for depth, level in enumerate(levels):
        require_ragged(f"levels[{depth}]", level)
    if not is_concrete((levels[:-1], levels[-1].segment_ids)):
        raise TypeError("levels is traced, but the result's shape depends on it. Call outside jit.")
    for depth, (outer, inner) in enumerate(itertools.pairwise(levels)):
        name, size = f"levels[{depth}].values", inner.num_segments
        remedy = f"The next level has {size} ids. Pass the levels outermost first."
        ids = checks.integers(name, outer.values, remedy=remedy)
        checks.in_range(name, ids, size, remedy, where=np.asarray(outer.segment_ids) >= 0)
    return [assemble(x.values, x.segment_ids, np.ones(x.num_segments, bool)) for x in levels]
