"""Cells that are Flax modules, recognised without importing Flax."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax import Array

from seqkit._base.arrays import PyTree, zeros
from seqkit.ragged import Ragged

_Drawing: TypeAlias = Callable[[list[Array], PyTree, PyTree], tuple[PyTree, PyTree]]
"""A step that takes a key for each of the module's random streams, then its state and input."""


def unwrapped(cell: Any) -> Any:
    """The seqkit cell inside an adapter, so that it takes the fast path. Otherwise ``cell``."""
    return cell.__seqkit_cell__() if hasattr(type(cell), "__seqkit_cell__") else cell


def as_function(cell: Any, x: Ragged, initial: PyTree, key: Array | None) -> tuple[Any, Ragged]:
    """A Flax module as a pure function, which is what JAX's loops need, and that function's input.

    Any other cell comes back as it is.
    """
    if isinstance(cell, type):
        return cell, x
    if initial is None and hasattr(cell, "initialize_carry"):
        raise ValueError(
            f"initial_state is None, but Flax's {type(cell).__name__} needs one. Pass what its "
            f"initialize_carry gives for the shape ({x.num_segments}, inputs), or convert it with "
            "sk.interop.from_flax, which also runs faster."
        )
    if initial is not None and hasattr(cell, "unbind"):
        return _from_linen(cell, x, initial, key)
    nnx = sys.modules.get("flax.nnx")
    if initial is not None and nnx is not None and isinstance(cell, nnx.Module):
        return _from_nnx(nnx, cell, x, initial, key)
    return cell, x


def _from_linen(cell: Any, x: Ragged, initial: PyTree, key: Array | None) -> tuple[Any, Ragged]:
    if cell.scope is None:
        raise TypeError("cell is from linen, so it holds no weights. Pass cell.bind(variables).")
    if cell.is_initializing():
        cell(zeros((), initial, 1), zeros((), x.values, 2))
    module, variables = cell.unbind()
    names = sorted(set(cell.scope.rngs) - {"params"})
    if not names:
        return functools.partial(module.apply, variables), x

    def step(keys: list[Array], state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        return module.apply(variables, state, x, rngs=dict(zip(names, keys, strict=True)))

    keys = map(cell.make_rng, names) if key is None else jax.random.split(key, len(names))
    return _with_fresh_keys(step, list(keys), x)


def _from_nnx(
    nnx: Any, cell: Any, x: Ragged, initial: PyTree, key: Array | None
) -> tuple[Any, Ragged]:
    def streams(module: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]

    own, drawn = streams(cell), list[bool]()
    if not own:
        return cell, x

    def step(keys: list[Array], state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        copy = nnx.clone(cell)  # It belongs to the present trace, and so may change.
        for stream, key in zip(streams(copy), keys, strict=True):
            stream.key.set_value(key)
            stream.count.set_value(jax.numpy.uint32(0))
        before = jax.tree.leaves(nnx.state(copy, nnx.Not(nnx.RngState)))
        counts = [stream.count.get_value() for stream in streams(copy)]
        result = copy(state, x)
        drawn[:] = [
            s.count.get_value() is not n for s, n in zip(streams(copy), counts, strict=True)
        ]
        after = jax.tree.leaves(nnx.state(copy, nnx.Not(nnx.RngState)))
        if list(map(id, before)) != list(map(id, after)):
            raise ValueError(
                "cell changes its own variables in a step, as BatchNorm does in training, and the "
                "change would be lost. Keep such values in the state, or use a LayerNorm."
            )
        return result

    keys = [stream.key.get_value() for stream in own]
    jax.eval_shape(lambda: step(keys, zeros((), initial, 1), zeros((), x.values, 2)))
    if not any(drawn):
        return cell, x
    if key is not None:
        return _with_fresh_keys(step, list(jax.random.split(key, len(own))), x)
    try:
        keys = [stream() if used else k for stream, used, k in zip(own, drawn, keys, strict=True)]
    except sys.modules["flax.errors"].TraceContextError as error:
        raise ValueError(
            "cell draws random numbers, but was made outside this jit or grad, so its streams "
            "cannot advance. Pass it in as an argument of nnx.jit, or give dynamic_rnn a key."
        ) from error
    return _with_fresh_keys(step, keys, x)


def _with_fresh_keys(step: _Drawing, keys: list[Array], x: Ragged) -> tuple[Any, Ragged]:
    """Draws then depend on a sequence's id and on the step, but not on the layout."""

    def cell(state: PyTree, inputs: tuple[PyTree, Array, Array]) -> tuple[PyTree, PyTree]:
        x, segment, position = inputs
        own = [jax.random.fold_in(jax.random.fold_in(key, segment), position) for key in keys]
        return step(own, state, x)

    return cell, x.with_values((x.values, x.segment_ids, x.positions))
