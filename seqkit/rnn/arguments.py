"""Checks the arguments of ``dynamic_rnn``, once, for every back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import PyTree, common_dtype, zeros
from seqkit.ops.matmul import as_arrays
from seqkit.ragged import Ragged, assemble, require_ragged
from seqkit.ragged.flags import Flags, read_flags
from seqkit.rnn import foreign
from seqkit.rnn.backends import KERNELS
from seqkit.rnn.backends.call import Call, Options, Result
from seqkit.rnn.cells.base import Cell, cast_input, compute_dtype
from seqkit.rnn.cells.lstm import LSTM
from seqkit.rnn.cells.mingru import LinearCell

_ZEROS = Cell.zero_state, LSTM.zero_state, LinearCell.zero_state


def checked(
    cell: Cell | Callable[..., Result],
    x: Ragged,
    *,
    initial_state: PyTree,
    context: PyTree,
    reverse: bool,
    reset: Flags,
    done: Flags,
    reset_to: PyTree,
    shrink: bool,
    kernel: str,
    with_states: bool,
    remat: int | None,
    unroll: int | None,
    parallel: bool | None,
    recurrent_dropout: float,
    key: Array | None,
) -> tuple[Call, list[Ragged]]:
    """The ``Call`` for a back end, and the batches to pass to ``mark_broken``."""
    require_ragged("x", x)
    checks.choice("kernel", kernel, KERNELS)
    *flags, sources = read_flags(x, reverse, reset, done)
    flagged = _check_direction(reverse, reset, done)
    reset_to = reset_to if flagged else None
    cell = foreign.unwrapped(cell)
    context = None if context is None else _checked_context(context, cell, x)
    extra = () if context is None else (context,)
    if isinstance(cell, Cell):
        cell = as_arrays(cell)  # The back ends read a cell's kernels directly.
    else:
        initial_state = _broadcast_state(initial_state, x)
        cell, x = foreign.as_function(cell, x, initial_state, key, *extra)
    _check_dropout(cell, recurrent_dropout)
    key = key if recurrent_dropout else None
    options = Options(
        kernel="associative" if parallel and kernel in ("auto", "scan") else kernel,
        reverse=bool(reverse),
        with_states=bool(with_states),
        shrink=bool(shrink),
        remat=None if remat is None else checks.integer("remat", remat),
        unroll=None if unroll is None else checks.integer("unroll", unroll),
        parallel=None if parallel is None else bool(parallel),
        recurrent_dropout=0.0 if key is None else float(recurrent_dropout),
    )
    _check_parallel(cell, options)
    if isinstance(cell, Cell):
        x, initial, restart = _for_cell(cell, x, initial_state, reset_to, flagged)
    else:
        initial = _for_function(cell, x, initial_state, *extra)
        restart = None if reset_to is None else checks.state("reset_to", reset_to, initial)
    return Call(cell, x, initial, flags[0], flags[1], key, options, restart, context), sources


def _checked_context(context: PyTree, cell: object, x: Ragged) -> PyTree:
    if isinstance(cell, Cell):
        raise TypeError(
            f"context was given, but a {type(cell).__name__} takes only a state and an input. Pass "
            "a function, such as `lambda h, x, c: cell(h, jnp.concatenate([x, c]))`, and an "
            "initial_state."
        )
    nodes = jax.tree.leaves(context, lambda node: isinstance(node, Ragged))
    if any(isinstance(node, Ragged) for node in nodes):
        raise TypeError(
            "context holds a Ragged, but it needs arrays [num_segments, ...]. "
            "Pass the batch's to_padded(), which gives its values and their lengths."
        )
    context = checks.arrays("context", context)
    checks.leading("context", context, (x.num_segments,), "num_segments")
    return jax.tree.map(jnp.asarray, context)


def _check_direction(reverse: bool, reset: Flags, done: Flags) -> bool:
    """Checks that flags are not combined with ``reverse``, and returns whether there are flags."""
    flagged = reset is not None or done is not None
    if reverse and flagged:
        raise ValueError(
            f"{'done' if reset is None else 'reset'} was given with reverse=True, but a stream "
            "runs forward only. To reverse episodes, make each a sequence of its own."
        )
    return flagged


def _check_parallel(cell: object, options: Options) -> None:
    if options.parallel and not isinstance(cell, LinearCell):
        raise ValueError("parallel is True, but the cell is not linear in its state. Use a MinGRU.")
    if options.parallel and options.first_set("shrink", "remat", "unroll"):
        raise ValueError(
            "parallel is True, so there is no loop. Leave out shrink, remat and unroll."
        )


def _check_dropout(cell: object, rate: float) -> None:
    checks.rate("recurrent_dropout", rate)
    if rate and (not isinstance(cell, Cell) or isinstance(cell, LinearCell)):
        raise ValueError(
            f"recurrent_dropout is {rate}, but a {type(cell).__name__} has no recurrent product "
            "that seqkit can see. Pass 0, or use an LSTM, a GRU or your own sk.Cell."
        )


def _for_cell(
    cell: Cell, x: Ragged, initial: PyTree, reset_to: PyTree, flagged: bool
) -> tuple[Ragged, PyTree, PyTree]:
    """The inputs and both states, cast to the dtypes that the cell will work in."""
    dtype = compute_dtype(cell, x.values, "x.values")
    if hasattr(x.values, "shape"):
        expected = (*x.segment_ids.shape, cell.input_size)
        checks.shape("x.values", x.values, expected, "[rows, time, input_size]")
    zero = functools.partial(cell.zero_state, x.num_segments, dtype=dtype)
    if initial is not None:
        initial = checks.state("initial_state", initial, zero(), "[num_segments, hidden]")
    if reset_to is not None:
        reset_to = checks.state("reset_to", reset_to, zero())
    # To a back end, None means zeros, but a user's zero_state may return something else.
    if type(cell).zero_state not in _ZEROS:
        initial = zero() if initial is None else initial
        reset_to = zero() if reset_to is None and flagged else reset_to
    return assemble(cast_input(x.values, dtype), x.segment_ids, x.segment_mask), initial, reset_to


def _broadcast_state(initial: PyTree, x: Ragged) -> PyTree:
    """A step function's initial state, with scalars broadcast to ``[num_segments, ...]``."""
    initial = checks.arrays("initial_state", initial)

    def like(leaf: Array) -> jax.ShapeDtypeStruct:
        weak = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct((x.num_segments, *leaf.shape[1:]), leaf.dtype, weak_type=weak)

    return checks.state("initial_state", initial, jax.tree.map(like, initial))


def _for_function(cell: Any, x: Ragged, initial: PyTree, *context: PyTree) -> PyTree:
    """Checks a function's initial state, and promotes it to the dtypes that the function makes."""
    if isinstance(cell, type):
        raise TypeError(f"cell is the class {cell.__name__}. Make a cell with its init.")
    if not callable(cell):
        raise TypeError(f"cell is a {type(cell).__name__}. Pass a cell or a function (state, x).")
    if initial is None:
        raise ValueError(
            "initial_state is None, but only a built-in cell has a default. "
            f"Pass [num_segments, ...] with num_segments={x.num_segments}."
        )

    if context and not checks.accepts(cell, 3):
        raise TypeError(
            "context was given, but cell cannot take it. Pass a function (state, x, context)."
        )
    one = jax.eval_shape(lambda: zeros((), initial, 1))
    result = jax.eval_shape(
        lambda: cell(zeros((), initial, 1), zeros((), x.values, 2), *zeros((), context, 1))
    )
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"cell returned {_describe(result)}. Return a pair, (state, y).")
    if _describe(result[0]) != _describe(one):
        raise TypeError(
            f"cell turned a state of {_describe(one)} into {_describe(result[0])}. Keep its "
            "structure and shapes, and give initial_state a leading num_segments axis."
        )
    return jax.tree.map(_promoted, initial, result[0])


def _promoted(leaf: Array, made: Array) -> Array:
    if leaf.dtype != made.dtype and common_dtype(leaf, made) != made.dtype:
        raise TypeError(
            f"cell turned a {leaf.dtype} state into {made.dtype}. "
            "Cast initial_state, or the cell's result, so that they agree."
        )
    return leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf.astype(made.dtype)


def _describe(tree: PyTree) -> str:
    return repr(jax.tree.map(lambda leaf: f"shape {leaf.shape}", tree)).replace("'", "")
