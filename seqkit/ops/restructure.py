"""Operations that change the lengths or the number of sequences."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    PyTree,
    as_int32,
    at_most,
    is_concrete,
    is_symbolic,
    select,
    take,
    take_with_repeats,
)
from seqkit.ragged import (
    Ragged,
    assemble,
    layout,
    mark_broken,
    mark_invalid_slots,
    require_ragged,
    require_same_ids,
    steps_at,
)
from seqkit.ragged.blocks import owners
from seqkit.ragged.sharding import on_every_device


def slice(x: Ragged, start: ArrayLike, length: ArrayLike | None = None) -> Ragged:
    """Keeps ``length[i]`` steps of sequence ``i``, from step ``start[i]``, in their same slots.

    A slice that extends outside its sequence is an error. Under ``jit`` that sequence becomes NaN.

    Args:
        x: The sequences.
        start: ``[num_segments]``, or one number for all. It is ignored for unused ids.
        length: In the same form. By default, the rest of each sequence.

    Examples:
        >>> [s.tolist() for s in sk.unpack(sk.slice(sk.pack([[1, 2, 3], [4, 5]]), 1, [1, 0]))]
        [[2], []]
    """
    require_ragged("x", x)
    first = _for_each("start", start, x)
    count = x.lengths - first if length is None else _for_each("length", length, x)
    bad = x.segment_mask & ((first < 0) | (count < 0) | (count > x.lengths - first))
    if is_concrete(bad) and bad.any():
        i = int(bad.argmax())
        raise ValueError(
            f"start={first[i]} and length={count[i]} do not lie within sequence {i}, which has "
            f"{x.lengths[i]} steps. Limit them with x.lengths."
        )
    return _slice(x, first, count, bad | (x.lengths < 0))


@compiling.jit
def _slice(x: Ragged, first: Array, count: Array, bad: Array) -> Ragged:
    (first, count), bad = take((first, count), x.segment_ids), layout.slots_of(bad, x.segment_ids)
    kept = bad | (x.positions >= first) & (x.positions < first + count)
    ids = jnp.where(kept, x.segment_ids, -1)
    return mark_invalid_slots(assemble(select(kept, x.values), ids, x.segment_mask), bad)


@on_every_device
def concatenate(parts: Sequence[Ragged], *, time: int | None = None) -> Ragged:
    """Concatenates along time: result ``i`` is sequence ``i`` of each part, in order.

    Shapes cannot depend on lengths, so the result is large enough for any. If some part has a row
    for each id, so does the result, and its width is the sum of the parts' widths. Otherwise the
    result has as many rows as the tallest part, and twice that summed width.

    Args:
        parts: Batches with the same ``num_segments``, in any layouts.
        time: Gives each id a row of this width instead. A longer result is an error, or under
            ``jit`` becomes NaN.

    Examples:
        >>> joined = sk.concatenate([sk.pack([[1, 2], []]), sk.pack([[3], [4]])])
        >>> [s.tolist() for s in sk.unpack(joined)]
        [[1, 2, 3], [4]]
    """
    _check_alike("parts", parts)
    for i, part in enumerate(parts):
        require_same_ids(f"parts[{i}]", part, "parts[0]", parts[0])
    if time is not None:
        time = checks.integer("time", time, minimum=0)
        remedy = f"That is over time={time}. Raise time."
        checks.in_range("The joined lengths", _total_lengths(parts), time + 1, remedy)
    return mark_broken(_concatenate(parts, time), *parts)


@functools.partial(compiling.jit, static_argnames="time")
def _concatenate(parts: Sequence[Ragged], time: int | None) -> Ragged:
    lengths = _total_lengths(parts)
    rows = functools.reduce(jax.core.max_dim, (part.segment_ids.shape[0] for part in parts))
    width = sum(part.segment_ids.shape[1] for part in parts)
    if time is None and rows != 0 and not at_most(lengths.shape[0] - rows, 0):
        ids = _shared_rows(lengths, rows, width)
    else:
        ids = layout.one_row_each(lengths, width if time is None else time)
    in_use = jnp.stack([part.segment_mask for part in parts]).any(axis=0)
    positions, values = layout.positions(ids), None
    for part in parts:
        from_part = steps_at(part, ids, positions)
        values = from_part if values is None else select(positions >= 0, from_part, values)
        positions -= take(_total_lengths([part]), ids)
    return mark_invalid_slots(assemble(values, ids, in_use), take(lengths > ids.shape[1], ids))


def _total_lengths(parts: Sequence[Ragged]) -> Array:
    return functools.reduce(jnp.add, (layout.lengths(x.segment_ids, x.num_segments) for x in parts))


@on_every_device
def join(batches: Sequence[Ragged]) -> Ragged:
    """Stacks the rows of several batches into one, and offsets each batch's ids to follow on.

    Per-sequence results then come out as those of the separate batches concatenated, unused ids
    included. Narrower batches are padded to the widest.

    Examples:
        >>> sk.pool(sk.join([sk.pack([[1, 2]]), sk.pack([[10]])]), "sum").tolist()
        [3, 10]
    """
    _check_alike("batches", batches)
    return _join(batches)


@compiling.jit
def _join(batches: Sequence[Ragged]) -> Ragged:
    time = functools.reduce(jax.core.max_dim, (x.segment_ids.shape[1] for x in batches))

    def widened(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, 0), (0, time - leaf.shape[1]), *[(0, 0)] * (leaf.ndim - 2)])

    parts, offset = [], 0
    for x in batches:
        ids = widened(layout.offset_ids(x.segment_ids, x.num_segments, offset) + 1) - 1
        parts.append((jax.tree.map(widened, select(x.mask, x.values)), ids, x.segment_mask))
        offset += x.num_segments
    joined = assemble(*jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts))
    return mark_broken(joined, joined)


@on_every_device
def repeat(
    x: Ragged, counts: ArrayLike, *, num_segments: int | None = None, time: int | None = None
) -> Ragged:
    """Makes ``counts[i]`` copies of sequence ``i``, each with an id and a row of its own.

    This is Paddle's ``sequence_expand`` of sequences. For one vector each, see ``expand``.

    Args:
        x: The sequences.
        counts: ``[num_segments]``, or one number for all. Zero drops a sequence.
        num_segments: The result's capacity in sequences, required if ``counts`` is traced. Too
            small a capacity, or a negative count, is an error, or under ``jit`` makes every copy
            NaN.
        time: The width of the result, by default that of ``x``. A longer sequence is an error,
            or under ``jit`` becomes NaN.

    Examples:
        >>> [s.tolist() for s in sk.unpack(sk.repeat(sk.pack([[1, 2], [3], [4]]), [2, 0, 1]))]
        [[1, 2], [1, 2], [4]]
    """
    require_ragged("x", x)
    each = jnp.where(x.segment_mask, _for_each("counts", counts, x), 0)
    checks.in_range("counts", each, 2**31, "Pass counts of 0 or more.")
    size = _capacity_for(each, counts, num_segments, x)
    time = x.segment_ids.shape[1] if time is None else time
    return _repeat(x.to_padded(time), each, size, time)


@functools.partial(compiling.jit, static_argnames=("size", "time"))
def _repeat(rows: tuple[PyTree, Array], each: Array, size: int, time: int) -> Ragged:
    ends, copies = jnp.cumsum(jnp.abs(each), dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
    in_use = copies < ends.max(initial=0)
    padded, lengths = take_with_repeats(rows, owners(ends, copies))
    ids = layout.one_row_each(jnp.abs(lengths), time)
    bad = (each < 0).any() | (ends.max(initial=0) > size) | (lengths < 0) | (lengths > time)
    return mark_invalid_slots(assemble(padded, ids, in_use), take(bad, ids))


def _capacity_for(each: Array, counts: ArrayLike, num_segments: int | None, x: Ragged) -> int:
    if num_segments is not None:
        size = checks.integer("num_segments", num_segments, minimum=0)
        if is_concrete(each) and each.sum() > size:
            raise ValueError(f"num_segments is {size}. Pass {each.sum()} or more, one per copy.")
        return size
    if not is_concrete(counts):
        raise TypeError("counts is traced, so the result's shape is unknown. Pass num_segments.")
    if is_symbolic(x.num_segments):
        return max(int(np.asarray(counts)), 0) * x.num_segments
    return int(np.broadcast_to(counts, x.num_segments).clip(0).sum())


def _for_each(name: str, value: ArrayLike, x: Ragged) -> Array:
    return as_int32(checks.one_or_each(name, checks.integers(name, value), x.num_segments))


def _shared_rows(lengths: Array, rows: int, width: int) -> Array:
    """Segment ids for at most ``rows * width`` steps, in sequences no longer than ``width``.

    Laid end to end, each sequence starts within some stretch of ``width`` slots. That stretch is
    its row, and a row twice as wide can hold the overhang.
    """
    starts = jnp.cumsum(lengths, dtype=jnp.int32) - lengths
    slots = starts + starts // jax.core.max_dim(width, 1) * width
    return layout.starting_at(slots, lengths, rows, 2 * width)


def _check_alike(name: str, parts: Sequence[Ragged]) -> None:
    if not isinstance(parts, list | tuple) or not parts:
        raise TypeError(
            f"{name} is a {type(parts).__name__} of no batches. Pass a list of Raggeds."
        )

    def step(part: Ragged) -> PyTree:
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[2:])}", part.values)

    for i, part in enumerate(parts):
        require_ragged(f"{name}[{i}]", part)
        if step(part) != step(parts[0]):
            raise ValueError(
                f"{name}[{i}] has steps of {step(part)}, but {name}[0] has {step(parts[0])}. "
                f"Give all {name} one dtype and trailing shape."
            )
