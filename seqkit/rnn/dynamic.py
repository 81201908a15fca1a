"""``dynamic_rnn``: checks its options, and hands the work to the right engine."""

from collections.abc import Callable
from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike

from seqkit import _checks, _platform
from seqkit._arrays import PyTree
from seqkit.ragged import Ragged, require_ragged
from seqkit.rnn import arguments, engine, foreign, fused, linear
from seqkit.rnn.cell import Cell
from seqkit.rnn.regularise import with_recurrent_dropout

Kernel = Literal["auto", "scan", "fused"]
KERNELS = ("auto", "scan", "fused")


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
            Its state, input and output may be pytrees. Flax's nnx and bound linen cells are such.
        x: The inputs, ``[rows, time, ...]``.
        initial_state: ``[num_segments, ...]``. Zeros by default for a built-in cell. A function
            needs one, in which a scalar stands for the same scalar in every sequence.
        reverse: Reads each sequence from its end. Outputs stay aligned with their inputs.
        reset: ``[rows, time]``, bool or 0/1. Zeroes the state *before* each flagged step.
        done: ``[rows, time]``, bool or 0/1. Zeroes the state *after* each flagged step, the
            returned state included. The step's own output is kept.
        shrink: Skips rows while they hold only padding, which speeds up a padded batch of uneven
            lengths. It takes longer to compile, and rematerialises as ``remat`` does.
        kernel: "scan"; "fused", one persistent kernel for a standard LSTM or GRU in half precision
            on a Hopper GPU, which has not yet run on hardware; or "auto", which picks the scan.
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
    cell = foreign.as_function(foreign.unwrapped(cell), x, initial_state)
    _checks.choice("kernel", kernel, KERNELS)
    flags = arguments.stream_flags(x, reverse, reset, done)
    options = engine.Options(
        reverse=bool(reverse),
        shrink=bool(shrink),
        remat=None if remat is None else _checks.integer("remat", remat),
        unroll=None if unroll is None else _checks.integer("unroll", unroll),
        with_states=bool(with_states),
    )
    _check_dropout(cell, recurrent_dropout)
    key = key if recurrent_dropout else None
    if kernel == "fused":
        scan_only = {"shrink": shrink, "remat": remat, "unroll": unroll, "parallel": parallel}
        fused.check_call(cell, **scan_only, recurrent_dropout=key is not None)
    parallel = _is_parallel(cell, parallel, options)
    if not isinstance(cell, Cell):
        return engine.run(cell, x, arguments.for_function(cell, x, initial_state), *flags, options)
    x, initial_state = arguments.for_cell(cell, x, initial_state)
    if kernel == "fused":
        return fused.run(cell, x, initial_state, *flags, options.reverse, options.with_states)
    if parallel and isinstance(cell, linear.LinearCell):
        return linear.run_cell(cell, x, initial_state, *flags, options.reverse, options.with_states)
    if key is not None:
        cell, x = with_recurrent_dropout(cell, x, float(recurrent_dropout), key)
    return engine.run_compiled(cell, x, initial_state, *flags, options)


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
