"""Runs a user's function on padding without turning any gradient into NaN.

A result that is discarded still sends a cotangent of zero back through the function. If the
function has no finite derivative at that input, as ``log`` and a norm have none at zero, the
product is NaN. The usual cure is the "double where": replace the input as well as the output. The
replacement here, called a stand-in, is a copy of a real step, which is as safe as the batch itself.
If the batch has no steps, the stand-in is arbitrary and the gradients are stopped.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import meshes
from seqkit._base.arrays import (
    PyTree,
    flatten,
    is_floating,
    on_key_data,
    select,
    take,
    varying_axes,
)
from seqkit._base.mapping import over_slots

T = TypeVar("T")

_NONE = 2**31 - 1


def stand_in(tree: PyTree, exists: Array) -> PyTree:
    """A copy of one step with no gradient. Unless ``exists``, distinct numbers from 0.3 to 0.8."""

    def copied(leaf: Array) -> Array:
        if not is_floating(leaf):
            return leaf
        arbitrary = 0.3 + jnp.arange(leaf.size, dtype=jnp.float32) * 0.618 % 1 / 2
        sharded_like_leaf = jnp.zeros_like(leaf) + arbitrary.reshape(leaf.shape).astype(leaf.dtype)
        return jnp.where(exists, leaf, sharded_like_leaf)

    return jax.tree.map(copied, lax.stop_gradient(tree))


def filled(real: Array, tree: PyTree, example: PyTree) -> PyTree:
    """``tree`` where ``real`` is true along its leading axes, and ``example`` elsewhere."""
    ones = (1,) * real.ndim  # The select broadcasts these, which also shards them like tree.
    return select(real, tree, jax.tree.map(lambda leaf: lax.broadcast(leaf, ones), example))


def first_true(flags: Array) -> Array:
    """The first flat index at which ``flags`` is true, or -1."""
    first = jnp.where(flags, _numbered(flags), _NONE).min(initial=_NONE)
    return jnp.where(first == _NONE, -1, first)


def _numbered(array: Array) -> Array:
    """Each entry's flat index, sharded like ``array``."""
    numbers = jnp.arange(array.size, dtype=jnp.int32).reshape(array.shape)
    return jnp.zeros_like(array, jnp.int32) + numbers


def stop_gradient_unless(learning: Array, tree: PyTree) -> PyTree:
    """The identity, with a gradient of zero if ``learning`` is false, even for a NaN cotangent."""

    def gated(leaf: Any) -> Any:
        traced = isinstance(leaf, jax.core.Tracer) and isinstance(leaf, jax.Array)
        # A replicated weight has one gradient for all devices, which one device cannot stop.
        if traced and is_floating(leaf) and {*varying_axes(learning)} <= {*varying_axes(leaf)}:
            return jnp.where(learning, leaf, lax.stop_gradient(leaf))
        return leaf

    return jax.tree.map(gated, tree)


def stop_closure_gradient_unless(learning: Array, function: Callable[[], T]) -> T:
    """Calls a function, with ``stop_gradient_unless`` on every array that it closes over."""
    if not isinstance(learning, jax.core.Tracer) and learning:
        return function()
    closed, result = jax.make_jaxpr(lambda: function(), return_shape=True)()
    leaves = jax.core.eval_jaxpr(closed.jaxpr, stop_gradient_unless(learning, closed.consts))
    return flatten(result)[1].unflatten(leaves)


def with_stand_ins(real: Array, tree: PyTree) -> PyTree:
    """``tree`` where ``real`` is true along its leading axes, and a ``stand_in`` elsewhere."""
    first = first_true(real)

    def example(leaf: Array) -> Array:
        if meshes.sharding_of(leaf) is None:
            return take(leaf.reshape(real.size, *leaf.shape[real.ndim :]), first)
        # A sum transfers one step between devices, where indexing would all-gather them all.
        return (
            select(_numbered(real) == first, leaf).sum(tuple(range(real.ndim))).astype(leaf.dtype)
        )

    return filled(real, tree, stand_in(jax.tree.map(on_key_data(example), tree), real.any()))


def map_where(function: Callable[..., PyTree], real: Array, *arguments: PyTree) -> PyTree:
    """Maps a function over the axes of ``real`` where that is true, and gives zeros elsewhere."""
    safe = with_stand_ins(real, arguments)

    def mapped() -> PyTree:
        return over_slots(function, *safe, shape=real.shape)

    return select(real, stop_closure_gradient_unless(real.any(), mapped))
