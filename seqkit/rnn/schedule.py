"""Turns a batch into what the loop reads, block by block, and its outputs back again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqkit import _layout
from seqkit._arrays import PyTree


class Slots(NamedTuple):
    """What happens at each slot, in the order of travel. Every leaf has the same leading axes.

    Ids are -1 where nothing is to be done. No state is carried over padding: it starts afresh at
    every slot there, so that nothing can grow in it.
    """

    x: PyTree
    padding: Array
    fresh: Array
    """Where the carried state is dropped before the step."""
    load: Array
    """The id whose initial state replaces it. Otherwise zeros do."""
    store: Array
    """The id whose final state this step produces."""


def schedule(x: PyTree, ids: Array, reset: Array | None, done: Array | None) -> Slots:
    """Plans a forward pass over ``[rows, time, ...]``."""
    load = fresh = _layout.starts(ids)
    store = _layout.ends(ids)
    if reset is not None:
        fresh, load = fresh | reset, load & ~reset
    if done is not None:
        # A flag on a row's last step wraps round to its first, which is fresh in any case.
        fresh, store = fresh | jnp.roll(done, 1, axis=1), store & ~done
    padding = ids < 0
    return Slots(x, padding, fresh | padding, jnp.where(load, ids, -1), jnp.where(store, ids, -1))


def to_blocks(slots: Slots, size: int) -> Slots:
    """``[rows, time, ...]`` to ``[blocks, size, rows, ...]``, padding the last block."""
    rows, time = slots.padding.shape
    count = max(1, -(-time // size))

    def split(leaf: Array, fill: int | None) -> Array:
        shape = (rows, count * size - time, *leaf.shape[2:])
        tail = jnp.zeros(shape, leaf.dtype) if fill is None else jnp.full(shape, fill, leaf.dtype)
        leaf = jnp.concatenate([leaf, tail], axis=1).swapaxes(0, 1)
        return leaf.reshape(count, size, *leaf.shape[1:])

    x = jax.tree.map(lambda leaf: split(leaf, None), slots.x)
    return Slots(x, *map(split, slots[1:], (True, True, -1, -1)))


def from_blocks(tree: PyTree, time: int) -> PyTree:
    """``[blocks, size, rows, ...]`` back to ``[rows, time, ...]``."""

    def join(leaf: Array) -> Array:
        return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])[:time].swapaxes(0, 1)

    return jax.tree.map(join, tree)
