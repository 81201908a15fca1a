"""Computes from segment ids where each sequence lies, and whether the layout is valid.

A sequence's layout is *broken* if it is in several places, if it has steps but its id is not in
use, or if its id carries ``FAULT``.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from seqkit._base import checks, compiling, meshes
from seqkit._base.arrays import grid, put, take

FAULT = 2**30
"""A bit set in the id of a sequence that had invalid input under ``jit``, to mark it as broken."""


def starts(ids: Any) -> Any:
    """``[rows, time]``: true where a run of one id begins. NumPy in gives NumPy out."""
    xp = np if isinstance(ids, np.ndarray) else jnp
    previous = xp.concatenate([xp.full_like(ids[:, :1], -1), ids[:, :-1]], axis=1)
    return (ids >= 0) & (ids != previous)


def ends(ids: Array) -> Array:
    """``[rows, time]``: true at the last step of each sequence."""
    return starts(ids[:, ::-1])[:, ::-1]


@compiling.jit
def positions(ids: Array) -> Array:
    """``[rows, time]``: each slot's step within its sequence, zero at padding."""
    time = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    return jnp.where(ids >= 0, time - lax.cummax(jnp.where(starts(ids), time, 0), axis=1), 0)


class _Extents(NamedTuple):
    first: Array
    last: Array
    broken: Array


@functools.partial(compiling.jit, static_argnums=1)
def _extents(ids: Array, num_segments: int) -> _Extents:
    """Every sequence's bounds and validity from one scatter, which saves GPU kernel launches."""
    if (rows := meshes.sharding_of(ids)) is None:
        found = _scatter_bounds(ids, num_segments, 0, ids.size)
    else:

        def on_device(shard: Array) -> Array:
            before = lax.axis_index(axes) * shard.size
            return lax.pmax(_scatter_bounds(shard, num_segments, before, ids.size), axes)

        axes = next(part for part in rows.spec if part is not None)
        found = meshes.per_device(on_device, rows, PartitionSpec(axes), PartitionSpec())(ids)
    first, last, from_back = found[1:].T
    in_pieces = (first >= 0) & (first + from_back != ids.size - 1)
    return _Extents(first, last, in_pieces | (found[0, 1] >= 0))


def _scatter_bounds(ids: Array, num_segments: int, before: Array | int, total: int) -> Array:
    """For each id: its latest start, its latest end, and its earliest start counted from the back.

    ``ids`` may be one shard, which begins ``before`` slots into a batch of ``total`` slots. Only
    broken ids collide in the scatter.
    """
    slots = before + jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    begins, unmarked = starts(ids), ids & ~FAULT
    # Ids out of range go to entry 0. If that were the last, XLA would scatter twice to trim it.
    stray = (ids < -1) | (unmarked >= num_segments)
    places = jnp.where(stray, 0, jnp.where(begins | ends(ids), unmarked + 1, -1))
    from_back = jnp.where(ids >= FAULT, total, jnp.where(begins, total - 1 - slots, -1))
    marks = jnp.stack([jnp.where(begins, slots, -1), slots, from_back], axis=-1)
    found = jnp.full((num_segments + 1, 3), -1, jnp.int32)
    return found.at[places].max(marks, mode="drop", wrap_negative_indices=False)


def bounds(ids: Array, num_segments: int) -> tuple[Array, Array]:
    """Each sequence's first and last slot, counted along the flattened rows.

    Both are -1 for an empty sequence. For a sequence in several places, they bound the last piece.
    """
    return _extents(ids, num_segments)[:2]


@compiling.jit
def broken(ids: Array, in_use: Array) -> Array:
    """``[num_segments]``: the sequences for which ``validate`` would raise.

    The steps of an id out of range could belong to any sequence, so such an id breaks them all.
    """
    extents = _extents(ids, in_use.shape[0])
    return extents.broken | ((extents.first >= 0) & ~in_use)


@compiling.jit
def slots_of(chosen: Array, ids: Array) -> Array:
    """``[rows, time]``: the slots of the chosen sequences, and any that have no valid id."""
    return (ids != -1) & ~take(~chosen, ids)


def one_row_each(lengths: Array, time: int) -> Array:
    """Segment ids with sequence ``i`` at the start of row ``i``."""
    ids, steps = grid(lengths.shape[0], time)
    return jnp.where(steps < lengths[:, None], ids, -1)


def starting_at(slots: Array, lengths: Array, rows: int, time: int) -> Array:
    """Segment ids with sequence ``i`` from ``slots[i]``, counted along the flattened rows."""
    places = jnp.arange(rows * time, dtype=jnp.int32)
    ids = jnp.arange(lengths.shape[0], dtype=jnp.int32)
    begun = put(jnp.full_like(places, -1), jnp.where(lengths > 0, slots, -1), ids)
    latest = take(begun + 1, lax.cummax(jnp.where(begun >= 0, places, -1))) - 1
    return jnp.where(places < take(slots + lengths, latest), latest, -1).reshape(rows, time)


def offset_ids(ids: Array, num_segments: int, offset: Array | int) -> Array:
    """Adds ``offset`` to a batch's ids, for joining it after another batch.

    An id that is out of range stays out of range. Otherwise it could name another batch's sequence.
    """
    known = (ids >= 0) & (ids & ~FAULT < num_segments)
    return jnp.where(known, ids + offset, jnp.where(ids == -1, ids, -2))


def with_fault(ids: Array, bad: Array) -> Array:
    """The ids with ``FAULT`` at the ``bad`` slots, which marks their sequences as broken."""
    return jnp.where(bad & (ids >= 0), ids | FAULT, ids)


@functools.partial(compiling.jit, static_argnums=1)
def lengths(ids: Array, num_segments: int) -> Array:
    first, last = bounds(ids, num_segments)
    return jnp.where(first >= 0, last - first + 1, 0)


def runs(ids: Array, num_segments: int) -> Array:
    """``[num_segments]``: how many separate runs of slots each id has. Valid is 0 or 1."""
    started = jnp.where(starts(ids), ids, -1).ravel()
    return jax.ops.segment_sum(jnp.ones_like(started), started, num_segments)


def validate(ids: np.ndarray, in_use: np.ndarray) -> None:
    """Raises unless every id is in range, in use and contiguous within one row."""
    if (faulty := (ids >= FAULT) & (ids < FAULT + len(in_use))).any():
        raise ValueError(
            f"Sequence {ids[faulty][0] - FAULT} went wrong under jit, where an invalid length, "
            "flag, offset or id cannot raise. Make the batch outside jit to see the cause."
        )
    checks.refuse(
        "segment_ids",
        ids,
        (ids < -1) | (ids >= len(in_use)),
        f"Use -1 for padding, and ids below len(segment_mask), which is {len(in_use)}. "
        "For ids that count from 1 within each row, use Ragged.from_packed. To divide a batch, "
        "make it with num_shards, and to put batches together, use sk.join.",
    )
    count = np.bincount(ids[starts(ids)], minlength=len(in_use))
    if (count > 1).any():
        raise ValueError(
            f"segment_ids has id {np.argmax(count > 1)} in several places. Keep each sequence "
            "contiguous within one row. For ids that restart in each row, use Ragged.from_packed. "
            "To put batches together, use sk.join, and not jax.tree.map."
        )
    checks.refuse(
        "segment_mask",
        in_use,
        (count > 0) & ~in_use,
        "That id has steps in segment_ids. Set it to True, or mark its slots with -1. "
        "To put batches together, use sk.join.",
    )
