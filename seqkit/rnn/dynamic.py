"""The entry point ``dynamic_rnn``, which checks its arguments and calls a back end."""

import inspect
from collections.abc import Callable

import jax
from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.kernels.choice import KernelChoice
from seqkit.ragged import Ragged, assemble, mark_broken
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows
from seqkit.rnn import arguments
from seqkit.rnn.backends import BACKENDS, Kernel
from seqkit.rnn.cells.base import Cell
from seqkit.rnn.context import hoisted


@by_rows(flags=("reset", "done"))
def dynamic_rnn(
    cell: Cell | Callable[..., tuple[PyTree, PyTree]],
    x: Ragged,
    *,
    initial_state: PyTree = None,
    context: PyTree = None,
    reverse: bool = False,
    reset: Flags = None,
    done: Flags = None,
    reset_to: PyTree = None,
    shrink: bool = False,
    kernel: Kernel = "auto",
    with_states: bool = False,
    remat: int | None = None,
    unroll: int | None = None,
    parallel: bool | None = None,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
) -> tuple[PyTree, Ragged]:
    """Runs a cell along every sequence of a batch. For each sequence ``i``, it computes:

        state = initial_state[i]
        for t in range(length):
            state, y[t] = cell(state, x[t])

    Args:
        cell: A built-in cell, or any function ``(state, x) -> (state, y)`` for one step of one
            example. Its state, input and output may be pytrees. Flax's NNX cells, bound Linen
            cells and Equinox's cells also work.
        x: The inputs, ``[rows, time, ...]``.
        initial_state: The initial states, ``[num_segments, ...]``. For a built-in cell the default
            is zeros. A plain function requires this argument. A scalar is used for every sequence.
        context: A pytree ``[num_segments, ...]`` that each sequence reads at every step, such as an
            attention memory or static covariates. The cell must then be a function, and is called
            as ``cell(state, x[t], context[i])``. It is differentiable, and flags leave it alone.
            What the cell computes from only the context and its weights is computed once.
        reverse: Whether to read each sequence from its end. Outputs stay aligned with their inputs.
        reset: Flags that zero the state *before* each flagged step. They are booleans or 0/1, as a
            ``Ragged`` in any layout or as an array ``[rows, time]``.
        done: Flags that zero the state *after* each flagged step, including the returned state.
            The flagged step's output is unchanged.
        reset_to: The state to use after a flag instead of zeros: ``[num_segments, ...]``, or a
            scalar. It is differentiable, so it can be learned.
        shrink: A hint for the scan to skip rows while they hold only padding, which the native
            kernel always does. It slows compilation, and turns on gradient checkpointing.
        kernel: The back end. "auto" picks the fastest that can run the call, and ``which_kernel``
            reports its choice. "native" is C++ for most cells on a CPU. "fused" is for a standard
            LSTM or GRU in half precision on a Hopper GPU. "associative" is for a ``MinGRU``.
            "scan" runs every call. A named back end that cannot run the call raises an error.
        with_states: Whether to make the output's values a pair: the outputs, and the state after
            each step.
        remat: Turns on gradient checkpointing. The state is saved once every ``remat`` steps, and
            the backward pass recomputes the rest. It need not divide ``time``. Only the scan
            supports this.
        unroll: A hint for the scan: how many steps to unroll into one iteration of the loop. The
            default is 1 on a CPU, and 8 elsewhere.
        parallel: Whether to run a ``MinGRU`` with ``lax.associative_scan`` instead of step by step.
            That is the default on an accelerator, unless ``shrink``, ``remat`` or ``unroll`` is
            given.
        recurrent_dropout: The dropout rate for the state as it enters each recurrent matmul, with
            one mask for each sequence. It requires a ``Cell``.
        key: The random key for ``recurrent_dropout``. Leave it out to evaluate without dropout.
            A Flax cell that draws random numbers uses this key if given, and otherwise its own
            random streams.

    Returns:
        The final states ``[num_segments, ...]``, and the outputs, laid out like ``x`` and zero
        at padding. An empty sequence keeps its initial state.

    Examples:
        >>> x = sk.pack([[1.0, 2.0, 3.0], [], [4.0, 5.0]], rows=1)
        >>> totals, sums = sk.dynamic_rnn(lambda h, x: (h + x, h + x), x, initial_state=0.0)
        >>> totals.tolist(), sums.values.tolist()
        ([6.0, 0.0, 9.0], [[1.0, 3.0, 6.0, 4.0, 9.0]])
    """
    call, sources = arguments.checked(
        cell,
        x,
        initial_state=initial_state,
        context=context,
        reverse=reverse,
        reset=reset,
        done=done,
        reset_to=reset_to,
        shrink=shrink,
        kernel=kernel,
        with_states=with_states,
        remat=remat,
        unroll=unroll,
        parallel=parallel,
        recurrent_dropout=recurrent_dropout,
        key=key,
    )
    finals, outputs = BACKENDS.run(call.options.kernel, hoisted(call))
    return mark_broken((finals, assemble(outputs, x.segment_ids, x.segment_mask)), *sources)


def which_kernel(
    cell: Cell | Callable[..., tuple[PyTree, PyTree]], x: Ragged, **options: object
) -> KernelChoice:
    """Reports which back end ``dynamic_rnn`` would use for these arguments, without running it.

    The answer is for the default device. If the program is later exported, compiled for another
    platform or sharded across devices by ``jit``, "auto" falls back to the scan. On a mesh with
    explicit axes, each device runs its own rows, so pass a batch of the size that one device gets.

    Examples:
        >>> cell = sk.LSTM.init(jax.random.key(0), 3, 8)
        >>> choice = sk.which_kernel(cell, sk.pack([np.ones((5, 3))]), remat=2)
        >>> choice.kernel, list(choice.declined)
        ('scan', ['native', 'fused', 'associative'])
    """
    given = inspect.signature(dynamic_rnn).bind(cell, x, **options)
    given.apply_defaults()
    call, _ = arguments.checked(**given.arguments)
    found: list[KernelChoice] = []
    jax.eval_shape(lambda: found.append(BACKENDS.choose(call.options.kernel, hoisted(call))))
    return found[0]
