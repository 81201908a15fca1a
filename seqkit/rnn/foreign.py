"""Runs Flax's and Equinox's cells under ``dynamic_rnn``, without importing either library."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import PyTree, zeros
from seqkit.ragged import Ragged

_RandomStep: TypeAlias = Callable[..., tuple[PyTree, PyTree]]
"""A step that takes a key for each of the module's random streams, then the cell's arguments."""
_Example: TypeAlias = Callable[[], tuple[PyTree, ...]]
"""Makes arguments for one step of the cell."""


def unwrapped(cell: Any) -> Any:
    """The seqkit cell inside an adapter, so that it takes the fast path. Otherwise ``cell``."""
    return cell.__seqkit_cell__() if hasattr(type(cell), "__seqkit_cell__") else cell


def as_function(
    cell: Any, x: Ragged, initial: PyTree, key: Array | None, *context: PyTree
) -> tuple[Any, Ragged]:
    """Turns a Flax or Equinox cell into a pure function ``(state, x, *context) -> (state, y)``.

    Returns:
        The function, and the batch to run it on. Any other cell is returned unchanged.
    """
    if isinstance(cell, type):
        return cell, x
    if initial is None and hasattr(cell, "initialize_carry"):
        raise ValueError(
            f"initial_state is None, but Flax's {type(cell).__name__} needs one. Pass what its "
            f"initialize_carry gives for the shape ({x.num_segments}, inputs), or convert it with "
            "sk.interop.from_flax, which also runs faster."
        )

    def one_step() -> tuple[PyTree, ...]:
        return zeros((), initial, 1), zeros((), x.values, 2), *zeros((), context, 1)

    if initial is not None and hasattr(cell, "unbind"):
        return _from_linen(cell, x, one_step, key)
    nnx = sys.modules.get("flax.nnx")
    if initial is not None and nnx is not None and isinstance(cell, nnx.Module):
        return _from_nnx(nnx, cell, x, one_step, key)
    if initial is not None and (kind := _equinox_kind(cell)):
        return _from_equinox(cell, kind, x, initial), x
    return cell, x


def _equinox_kind(cell: Any) -> str | None:
    """The name of Equinox's cell class. A subclass that overrides ``__call__`` does not count."""
    owner = next((kind for kind in type(cell).__mro__ if "__call__" in vars(kind)), object)
    known = owner.__module__.startswith("equinox.") and owner.__name__ in ("GRUCell", "LSTMCell")
    return owner.__name__ if known else None


def _from_equinox(cell: Any, kind: str, x: Ragged, initial: PyTree) -> Callable[..., PyTree]:
    """Equinox's cells take the input first, and return only the state: ``h``, or ``(h, c)``."""
    expected = (*x.segment_ids.shape, cell.input_size)
    checks.shape("x.values", checks.array("x.values", x.values), expected, "[rows, time, inputs]")
    leaves, structure = jax.tree.flatten(initial)
    if len(leaves) != (2 if kind == "LSTMCell" else 1):
        raise TypeError(
            f"initial_state has {len(leaves)} arrays, which does not suit Equinox's {kind}. "
            "Pass h for a GRUCell, and (h, c) for an LSTMCell."
        )
    for leaf in leaves:
        expected = (x.num_segments, cell.hidden_size)
        checks.shape("initial_state", leaf, expected, "[num_segments, hidden]")

    def step(state: PyTree, x: Array) -> tuple[PyTree, Array]:
        parts = jax.tree.leaves(cell(x, state))
        return jax.tree.unflatten(structure, parts), parts[0]

    return step


def _from_linen(cell: Any, x: Ragged, one_step: _Example, key: Array | None) -> tuple[Any, Ragged]:
    if cell.scope is None:
        raise TypeError("cell is from linen, so it holds no weights. Pass cell.bind(variables).")
    if cell.is_initializing():
        cell(*one_step())
    module, variables = cell.unbind()
    names = sorted(set(cell.scope.rngs) - {"params"})
    if not names:
        return functools.partial(module.apply, variables), x

    def step(keys: list[Array], *given: PyTree) -> tuple[PyTree, PyTree]:
        return module.apply(variables, *given, rngs=dict(zip(names, keys, strict=True)))

    keys = map(cell.make_rng, names) if key is None else jax.random.split(key, len(names))
    return _with_fresh_keys(step, list(keys), x)


def _from_nnx(
    nnx: Any, cell: Any, x: Ragged, one_step: _Example, key: Array | None
) -> tuple[Any, Ragged]:
    def streams(module: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]

    originals, drawn = streams(cell), list[bool]()
    if not originals:
        return cell, x

    def step(keys: list[Array], *given: PyTree) -> tuple[PyTree, PyTree]:
        copy = nnx.clone(cell)  # The copy belongs to the current trace, so it may be mutated.
        for stream, key in zip(streams(copy), keys, strict=True):
            stream.key.set_value(key)
            stream.count.set_value(jax.numpy.uint32(0))
        before = jax.tree.leaves(nnx.state(copy, nnx.Not(nnx.RngState)))
        counts = [stream.count.get_value() for stream in streams(copy)]
        result = copy(*given)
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

    keys = [stream.key.get_value() for stream in originals]
    jax.eval_shape(lambda: step(keys, *one_step()))
    if not any(drawn):
        return cell, x
    if key is not None:
        return _with_fresh_keys(step, list(jax.random.split(key, len(originals))), x)
    try:
        each = zip(originals, drawn, keys, strict=True)
        keys = [stream() if used else unchanged for stream, used, unchanged in each]
    except sys.modules["flax.errors"].TraceContextError as error:
        raise ValueError(
            "cell draws random numbers, but was made outside this jit or grad, so its streams "
            "cannot advance. Pass it in as an argument of nnx.jit, or give dynamic_rnn a key."
        ) from error
    return _with_fresh_keys(step, keys, x)


def _with_fresh_keys(step: _RandomStep, keys: list[Array], x: Ragged) -> tuple[Any, Ragged]:
    """Derives each step's keys from its segment id and position, so the layout does not matter."""

    def cell(
        state: PyTree, inputs: tuple[PyTree, Array, Array], *context: PyTree
    ) -> tuple[PyTree, PyTree]:
        x, segment, position = inputs
        fresh = [jax.random.fold_in(jax.random.fold_in(key, segment), position) for key in keys]
        return step(fresh, state, x, *context)

    return cell, x.with_values((x.values, x.segment_ids, x.positions))
