"""The ways to run a layer, which must all agree: whole, in pieces, by steps and as episodes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import (
    PyTree,
    select,
)
from seqkit.layers.protocol import Layer
from seqkit.ops.restructure import slice
from seqkit.ragged import Ragged

Form = Callable[..., tuple[PyTree, PyTree]]
"""A way to run a layer: ``(layer, inputs, *more) -> (final states, the outputs' values)``."""


class Inputs(NamedTuple):
    x: Ragged
    context: Ragged | None


def whole(layer: Layer, inputs: Inputs) -> tuple[PyTree, PyTree]:
    return from_state(layer, inputs, None)


def from_state(
    layer: Layer, inputs: Inputs, state: PyTree, flags: dict[str, Any] | None = None
) -> tuple[PyTree, PyTree]:
    options = dict(flags or {})
    if inputs.context is not None:
        options["context"] = inputs.context
    result = layer(inputs.x, initial_state=state, **options)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Ragged):
        raise AssertionError("A layer returns (state, Ragged): but this one does not.")
    return result[0], result[1].values


def as_episodes(layer: Layer, inputs: Inputs, flags: dict[str, Any]) -> tuple[PyTree, PyTree]:
    x = inputs.x
    joined = Ragged(x.values, jnp.minimum(x.segment_ids, 0), x.segment_mask)
    return from_state(layer, inputs._replace(x=joined), None, flags)


def in_pieces(layer: Layer, inputs: Inputs, state: PyTree) -> tuple[PyTree, PyTree]:
    """Two of the sequences end with their first piece, so their second is empty."""
    x = inputs.x
    cut = jnp.minimum(x.lengths, jnp.array([1, 4, 0, 1, 2], jnp.int32))
    first, second = slice(x, 0, cut), slice(x, cut)
    state, early = from_state(layer, inputs._replace(x=first), state)
    state, late = from_state(layer, Inputs(second, None), state)
    return state, select(first.mask, early, late)


def by_steps(
    layer: Layer, inputs: Inputs, zero: PyTree, reset: Array, done: Array
) -> tuple[PyTree, PyTree]:
    """For a right-padded batch. At padding, a step runs on a real input and is discarded."""
    x, step = inputs.x, jax.vmap(layer.step)
    if inputs.context is not None:
        # A call without steps puts the context in the state, where flags keep it.
        zero, _ = from_state(layer, inputs._replace(x=slice(x, 0, 0)), zero)
    spare = jax.tree.map(lambda leaf: lax.stop_gradient(leaf[jnp.ones(5, int), 0]), x.values)
    after, _ = jax.eval_shape(step, zero, spare)
    zero = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), zero, after)

    def advance(state: PyTree, now: tuple[PyTree, Array, Array, Array]) -> tuple[PyTree, PyTree]:
        values, real, reset, done = now
        after, y = step(select(reset, zero, state), select(real, values, spare))
        return select(done, zero, select(real, after, state)), select(real, y)

    transposed = functools.partial(jax.tree.map, lambda leaf: leaf.swapaxes(0, 1))
    state, y = lax.scan(advance, zero, transposed((x.values, x.mask, reset, done)))
    return state, transposed(y)
