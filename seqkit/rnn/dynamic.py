"""The public doors to the engines, where their arguments are checked."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit import _checks, _platform
from seqkit._arrays import PyTree, align, common_dtype, is_concrete, wide, zeros
from seqkit.ragged import Ragged, laid_out_like, require_ragged
from seqkit.rnn import engine, linear
from seqkit.rnn.cell import Cell, compute_dtype, conform_state
from seqkit.rnn.regularise import with_recurrent_dropout
from seqkit.rnn.steps import Step

Kernel = Literal["auto", "scan", "fused"]


def dynamic_rnn(
    cell: Cell | Callable[[Any, Any], tuple[Any, Any]],
    x: Ragged,
    *,
    initial_state: PyTree = None,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    done: ArrayLike | None = None,
    shrink: bool = False,
    kernel: Kernel = "auto",
    with_states: bool = False,
    remat: int | None = None,
    unroll: int | None = None,
    parallel: bool | None = None,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
) -> tuple[PyTree, Ragged]:
    """Runs a cell along every sequence of a batch. For each sequence ``i``, it computes::

        state = initial_state[i]
        for t in range(length):
            state, y[t] = cell(state, x[t])

    Args:
        cell: A built-in cell, or any function ``(state, x) -> (state, y)`` of one example.
            Its state, input and output may be pytrees.
        x: The inputs, ``[rows, time, ...]``.
        initial_state: ``[num_segments, ...]``. Zeros by default for a built-in cell. A function
            needs one, in which a scalar stands for the same scalar in every sequence.
        reverse: Reads each sequence from its end. Outputs stay aligned with their inputs.
        reset: ``[rows, time]``, bool or 0/1. Zeroes the state *before* each flagged step.
        done: ``[rows, time]``, bool or 0/1. Zeroes the state *after* each flagged step, the
            returned state included. The step's own output is kept.
        shrink: Skips rows while they hold only padding, which speeds up a padded batch of uneven
            lengths. It takes longer to compile, and rematerialises as ``remat`` does.
        kernel: "scan", or "auto", which picks the scan. There is no "fused" kernel yet.
        with_states: Makes the output's values a pair: the outputs, and each step's new state.
        remat: Keeps only one state in this many steps for the backward pass, and computes the
            rest again. Any ``time`` works.
        unroll: How many steps XLA compiles into one turn of the loop. By default 1 on a
            CPU, and 8 elsewhere.
        parallel: Runs a ``MinGRU`` by ``lax.associative_scan``, not step by step. That is the
            default on an accelerator, unless ``shrink``, ``remat`` or ``unroll`` is given.
        recurrent_dropout: The share of the state to drop as it enters each recurrent product,
            with one mask for each sequence. It needs a ``Cell``.
        key: Turns that dropout on. Leave it out to evaluate.

    Returns:
        The final states ``[num_segments, ...]``, and the outputs, laid out like ``x`` and zero
        at padding. An empty sequence keeps its initial state.

    Examples:
        >>> x = sk.pack([[1.0, 2.0, 3.0], [], [4.0, 5.0]], rows=1)
        >>> totals, sums = sk.dynamic_rnn(lambda h, x: (h + x, h + x), x, initial_state=0.0)
        >>> totals.tolist(), sums.values.tolist()
        ([6.0, 0.0, 9.0], [[1.0, 3.0, 6.0, 4.0, 9.0]])
    """
    require_ragged("x", x)
    _check_kernel(kernel)
    _check_combination(reverse, reset, done)
    options = engine.Options(
        reverse=bool(reverse),
        shrink=bool(shrink),
        remat=None if remat is None else _checks.integer("remat", remat),
        unroll=None if unroll is None else _checks.integer("unroll", unroll),
        with_states=bool(with_states),
    )
    flags = _flags("reset", reset, x), _flags("done", done, x)
    _check_dropout(cell, recurrent_dropout)
    parallel = _is_parallel(cell, parallel, options)
    if not isinstance(cell, Cell):
        return engine.run(cell, x, _function_state(cell, x, initial_state), *flags, options)
    x, initial_state = _cell_arguments(cell, x, initial_state)
    if parallel:
        return linear.run_cell(cell, x, initial_state, *flags, options.reverse, options.with_states)
    if recurrent_dropout and key is not None:
        cell, x = with_recurrent_dropout(cell, x, float(recurrent_dropout), key)
    return engine.run_compiled(cell, x, initial_state, *flags, options)


def linear_recurrence(
    a: Ragged,
    b: Ragged,
    *,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    done: ArrayLike | None = None,
) -> tuple[Array, Ragged]:
    """Computes ``h = a[t] * h + b[t]`` along every sequence, in parallel over time.

    It multiplies runs of ``a`` together, so their product must stay finite, as it does for decays.
    The options, and what is returned, are as in ``dynamic_rnn``. The final state is float32 or
    wider.

    Args:
        a: ``[rows, time, ...]``, with the lengths of ``b``. Its step may be a scalar, or have
            axes of size 1.
        b: ``[rows, time, ...]``. The outputs are laid out like it.

    Examples:
        >>> rewards = sk.pack([[1.0, 0.0, 4.0], [2.0]], rows=1)
        >>> discount = rewards.with_values(jnp.full((1, 4), 0.5))
        >>> sk.linear_recurrence(discount, rewards, reverse=True)[1].values.tolist()
        [[2.0, 2.0, 4.0, 2.0]]
    """
    decay = _checks.array("a.values", laid_out_like("a", a, "b", b).values)
    values = _checks.array("b.values", b.values)
    _checks.floats("a or b", (decay, values))
    _check_combination(reverse, reset, done)
    decay = align(decay, values) if decay.ndim == 2 else decay
    if decay.ndim != values.ndim or any(
        n not in (1, m) for n, m in zip(decay.shape, values.shape, strict=True)
    ):
        raise ValueError(f"a has steps {decay.shape[2:]}. Pass scalars, or b's {values.shape[2:]}.")
    dtype = common_dtype(decay, values)
    initial: Any = initial_state
    if initial is not None:
        zero = jnp.zeros((b.num_segments, *values.shape[2:]), wide(dtype))
        initial = _checks.array("initial_state", initial)
        initial = (
            jnp.full_like(zero, initial) if initial.ndim == 0 else jnp.asarray(initial, zero.dtype)
        )
        _checks.shape("initial_state", initial, zero.shape, "[num_segments, ...]")
    x = b.with_values((decay.astype(wide(dtype)), values.astype(wide(dtype))))
    flags = _flags("reset", reset, b), _flags("done", done, b)
    finals, states = linear.run(x, initial, *flags, bool(reverse))
    return finals, b.with_values(states.astype(dtype))


def _is_parallel(cell: object, parallel: bool | None, options: engine.Options) -> bool:
    possible = isinstance(cell, linear.LinearCell)
    stepwise = options.shrink or options.remat or options.unroll
    if parallel and not possible:
        raise ValueError("parallel is True, but the cell is not linear in its state. Use a MinGRU.")
    if parallel and stepwise:
        raise ValueError(
            "parallel is True, so there is no loop. Leave out shrink, remat and unroll."
        )
    return possible and not stepwise and not _platform.on_cpu() if parallel is None else parallel


def _check_dropout(cell: object, rate: float) -> None:
    _checks.rate("recurrent_dropout", rate)
    if rate and (not isinstance(cell, Cell) or isinstance(cell, linear.LinearCell)):
        raise ValueError(
            f"recurrent_dropout is {rate}, but a {type(cell).__name__} has no recurrent product "
            "that seqkit can see. Pass 0, or use an LSTM, a GRU or your own sk.Cell."
        )


def _check_kernel(kernel: str) -> None:
    _checks.choice("kernel", kernel, ("auto", "scan", "fused"))
    if kernel == "fused":
        raise ValueError('kernel is "fused", but this version has none. Pass kernel="scan".')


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
    flags = _checks.array(name, flags)
    _checks.shape(name, flags, x.segment_ids.shape, "[rows, time]")
    if flags.dtype != bool and is_concrete((flags, x.segment_ids)):
        with jax.ensure_compile_time_eval():
            flags = jnp.where(x.mask, flags, 0)  # Padding may hold anything.
    return jnp.asarray(_checks.flags(name, flags))


def _cell_arguments(cell: Cell, x: Ragged, initial: PyTree) -> tuple[Ragged, PyTree]:
    dtype = compute_dtype(cell, x.values, "x.values")
    expected = (*x.segment_ids.shape, cell.input_size)
    _checks.shape("x.values", x.values, expected, "[rows, time, input_size]")
    if initial is not None:
        zero = cell.zero_state(x.num_segments, dtype=dtype)
        initial = conform_state("initial_state", initial, zero)
    return x.with_values(x.values.astype(dtype)), initial


def _function_state(cell: Step, x: Ragged, initial: PyTree) -> PyTree:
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

    def for_each_sequence(leaf: Any) -> Array:
        return jnp.broadcast_to(leaf, jnp.shape(leaf) or (x.num_segments,))

    initial = jax.tree.map(for_each_sequence, _checks.arrays("initial_state", initial))
    _checks.leading("initial_state", initial, (x.num_segments,), "num_segments")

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
