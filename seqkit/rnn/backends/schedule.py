"""Turns segment ids and flags into index arrays for the loop, and its states into results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import PyTree, put, select, take, take_with_repeats, zeros
from seqkit.ragged import Ragged, layout


class Slots(NamedTuple):
    """What happens at each slot, in the order of processing. An index of -1 means nothing.

    The state is reset at every padding slot, so it cannot grow or overflow there.
    """

    at: Array
    """The index into the flattened batch at which the input is read and the output written."""
    fresh: Array
    """Where the carried state is dropped before the step."""
    load: Array
    """The segment id whose initial state replaces the dropped state. Otherwise zeros do."""
    store: Array
    """The segment id whose final state this step produces."""
    restart: Array
    """The segment id whose ``reset_to`` replaces the state, after a flag."""


_IDLE = -1, True, -1, -1, -1


def schedule(
    ids: Array, reverse: bool, reset: Array | None, done: Array | None, size: int
) -> Slots:
    """Plans a pass over ``[rows, time]``, as ``[blocks, size, rows]``.

    Flags mark the same boundaries in either direction: in reverse, an episode starts at ``done``.
    """
    at = jnp.where(ids >= 0, jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape), -1)
    if reverse:
        ids, at, done, reset = jax.tree.map(lambda a: a[:, ::-1], (ids, at, reset, done))
    load = fresh = layout.starts(ids)
    store = layout.ends(ids)
    if reset is not None:
        fresh, load = fresh | reset, load & ~reset
    if done is not None:
        # A flag on a row's last step wraps round to its first, which is fresh in any case.
        fresh, store = fresh | jnp.roll(done, 1, axis=1), store & ~done
    slots = (
        at,
        fresh | (ids < 0),
        jnp.where(load, ids, -1),
        jnp.where(store, ids, -1),
        jnp.where(fresh & ~load, ids, -1),
    )

    rows, time = ids.shape
    count = 1 if time == size else jax.core.max_dim(1, -(-time // size))

    def to_blocks(leaf: Array, fill: int) -> Array:
        padded = jnp.pad(leaf.T, ((0, count * size - time), (0, 0)), constant_values=fill)
        return padded.reshape(count, size, rows)

    return Slots(*map(to_blocks, slots, _IDLE))


def whole(ids: Array, reverse: bool, reset: Array | None, done: Array | None, rows: int) -> Slots:
    """Plans a pass as one block, ``[time, rows]``, with idle rows added to make up ``rows``."""
    slots = schedule(ids, reverse, reset, done, jax.core.max_dim(ids.shape[1], 1))
    idle = (0, 0), (0, rows - ids.shape[0])
    pairs = zip(slots, _IDLE, strict=True)
    return Slots(*(jnp.pad(leaf[0], idle, constant_values=fill) for leaf, fill in pairs))


def in_rows(x: Ragged, states: PyTree, reverse: bool) -> PyTree:
    """Converts time-major results from ``whole`` to the layout of ``x``, with zeros at padding."""
    rows, time = x.segment_ids.shape

    def to_batch_major(leaf: Array) -> Array:
        leaf = leaf[:time, :rows].swapaxes(0, 1)
        return leaf[:, ::-1] if reverse else leaf

    return select(x.mask, jax.tree.map(to_batch_major, states))


def starting(slots: Slots, initial: PyTree, reset_to: PyTree) -> PyTree:
    """Returns the state to start from at each fresh slot, or None if all are zeros."""
    start = take(initial, slots.load, distinct=True)
    if reset_to is None:
        return start
    return select(slots.restart >= 0, take_with_repeats(reset_to, slots.restart), start)


def finals(
    x: Ragged, slots: Slots, states: PyTree, initial: PyTree, reset_to: PyTree = None
) -> PyTree:
    """Returns each sequence's final state, from the states of a pass planned by ``whole``."""
    last = put(zeros((x.num_segments,), states, 2), slots.store, states, add=True)
    return completed(x, slots, last, initial, reset_to)


def completed(x: Ragged, slots: Slots, last: PyTree, initial: PyTree, reset_to: PyTree) -> PyTree:
    """Fills in the final states that no step stores: for empty sequences, and after ``done``."""
    has_steps = layout.lengths(x.segment_ids, x.num_segments) > 0
    if reset_to is not None:
        stored = put(jnp.zeros_like(has_steps), slots.store, slots.store >= 0)
        last = select(stored | ~has_steps, last, reset_to)
    return last if initial is None else select(has_steps, last, initial)


def after_flags(x: Ragged, states: PyTree, done: Array | None, reset_to: PyTree) -> PyTree:
    """Applies ``done`` to each step's new state ``[rows, time, ...]``."""
    return (
        states
        if done is None
        else select(~done, states, take_with_repeats(reset_to, x.segment_ids))
    )
