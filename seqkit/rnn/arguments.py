"""Checks the arguments of ``dynamic_rnn``, once, for every back end."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, common_dtype, is_concrete, zeros
from seqkit.ragged import Ragged, assemble, require_ragged
from seqkit.rnn import foreign
from seqkit.rnn.backends import KERNELS
from seqkit.rnn.backends.call import Call, Options
from seqkit.rnn.cells.base import Cell, Step, compute_dtype, conform_state
from seqkit.rnn.cells.mingru import LinearCell


def checked(
    cell: Cell | Step,
    x: Ragged,
    *,
    initial_state: PyTree,
    reverse: bool,
    reset: ArrayLike | None,
    done: ArrayLike | None,
    shrink: bool,
    kernel: str,
    with_states: bool,
    remat: int | None,
    unroll: int | None,
    parallel: bool | None,
    recurrent_dropout: float,
    key: Array | None,
) -> Call:
    require_ragged("x", x)
    cell = foreign.as_function(foreign.unwrapped(cell), x, initial_state)
    checks.choice("kernel", kernel, KERNELS)
    flags = stream_flags(x, reverse, reset, done)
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
        return Call(cell, *_for_cell(cell, x, initial_state), *flags, key, options)
    return Call(cell, x, _for_function(cell, x, initial_state), *flags, key, options)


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


def stream_flags(
    x: Ragged, reverse: bool, reset: ArrayLike | None, done: ArrayLike | None
) -> tuple[Array | None, Array | None]:
    """``reset`` and ``done`` as booleans, if they make sense together."""
    _check_combination(reverse, reset, done)
    return _flags("reset", reset, x), _flags("done", done, x)


def _check_combination(reverse: bool, reset: ArrayLike | None, done: ArrayLike | None) -> None:
    if not is_concrete(reverse):
        raise TypeError("reverse is traced, but it shapes the loop. Pass True or False.")
    if reset is not None and done is not None:
        raise ValueError(
            "Both reset and done were given, but they mark the same boundaries, one step apart. "
            "Pass reset to flag first steps, or done to flag last steps."
        )
    if reverse and (reset is not None or done is not None):
        raise ValueError(
            f"{'done' if reset is None else 'reset'} was given with reverse=True, but a stream "
            "runs forward only. To reverse episodes, make each a sequence of its own."
        )


def _flags(name: str, flags: Any, x: Ragged) -> Array | None:
    if flags is None:
        return None
    flags = checks.array(name, flags)
    checks.shape(name, flags, x.segment_ids.shape, "[rows, time]")
    if flags.dtype != bool and is_concrete((flags, x.segment_ids)):
        with jax.ensure_compile_time_eval():
            flags = jnp.where(x.mask, flags, 0)  # Padding may hold anything.
    return jnp.asarray(checks.flags(name, flags))


def _for_cell(cell: Cell, x: Ragged, initial: PyTree) -> tuple[Ragged, PyTree]:
    """The inputs and the initial state, cast to the dtypes that the cell will work in."""
    dtype = compute_dtype(cell, x.values, "x.values")
    expected = (*x.segment_ids.shape, cell.input_size)
    checks.shape("x.values", x.values, expected, "[rows, time, input_size]")
    if initial is not None:
        zero = cell.zero_state(x.num_segments, dtype=dtype)
        initial = conform_state("initial_state", initial, zero)
    return assemble(x.values.astype(dtype), x.segment_ids, x.segment_mask), initial


def _for_function(cell: Step, x: Ragged, initial: PyTree) -> PyTree:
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

    def for_each_sequence(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, jnp.shape(leaf) or (x.num_segments,))

    initial = jax.tree.map(for_each_sequence, checks.arrays("initial_state", initial))
    checks.leading("initial_state", initial, (x.num_segments,), "num_segments")

    one = jax.eval_shape(lambda: zeros((), initial, 1))
    result = jax.eval_shape(lambda: cell(zeros((), initial, 1), zeros((), x.values, 2)))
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
