"""``dynamic_rnn``: checks a call, and hands it to a back end."""

import inspect

from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.kernels.choice import KernelChoice
from seqkit.ragged import Ragged, assemble, poison_broken
from seqkit.ragged.flags import Flags
from seqkit.ragged.sharding import by_rows
from seqkit.rnn import arguments
from seqkit.rnn.backends import BACKENDS, Kernel
from seqkit.rnn.cells.base import Cell, Step


@by_rows(flags=("reset", "done"))
def dynamic_rnn(
    cell: Cell | Step,
    x: Ragged,
    *,
    initial_state: PyTree = None,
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
        reset: Booleans or 0/1, as a ``Ragged`` in any layout or as ``[rows, time]``. Zeroes the
            state *before* each flagged step.
        done: Likewise. Zeroes the state *after* each flagged step, the returned state included.
            The step's own output is kept.
        reset_to: The state after a flag, in place of zeros: ``[num_segments, ...]``, or a scalar.
            It is differentiable, so it can be learned.
        shrink: A hint for the scan: to skip rows while they hold only padding, as the native kernel
            always does. It then takes longer to compile, and rematerialises as ``remat`` does.
        kernel: The back end. "auto" takes the fastest that can run the call, and ``which_kernel``
            says which that is. The others are "native", C++ for most cells on a CPU; "fused", for
            a standard LSTM or GRU in half precision on a Hopper GPU; "associative", for a
            ``MinGRU``; and "scan", which runs every call. One that is named and cannot run it
            raises.
        with_states: Makes the output's values a pair: the outputs, and each step's new state.
        remat: Keeps only one state in this many steps for the backward pass, and computes the
            rest again. It need not divide ``time``. Only the scan does this.
        unroll: A hint for the scan: how many steps XLA compiles into one turn of the loop. By
            default 1 on a CPU, and 8 elsewhere.
        parallel: Runs a ``MinGRU`` by ``lax.associative_scan``, not step by step. That is the
            default on an accelerator, unless ``shrink``, ``remat`` or ``unroll`` is given.
        recurrent_dropout: The share of the state to drop as it enters each recurrent product,
            with one mask for each sequence. It needs a ``Cell``.
        key: Turns that dropout on. Leave it out to evaluate. A Flax cell that draws random numbers
            draws them from this key if there is one, and otherwise from its own streams.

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
    finals, outputs = BACKENDS.run(call.options.kernel, call)
    return poison_broken((finals, assemble(outputs, x.segment_ids, x.segment_mask)), *sources)


def which_kernel(cell: Cell | Step, x: Ragged, **options: object) -> KernelChoice:
    """Says which back end ``dynamic_rnn`` would use for the same arguments, and runs nothing.

    It answers for the default device. If the program is then exported, compiled for another
    platform or divided among devices by ``jit``, "auto" has the scan stand in for a kernel. On a
    mesh with explicit axes each device runs its own rows, so ask about a batch of that size.

    Examples:
        >>> cell = sk.LSTM.init(jax.random.key(0), 3, 8)
        >>> choice = sk.which_kernel(cell, sk.pack([np.ones((5, 3))]), remat=2)
        >>> choice.kernel, list(choice.declined)
        ('scan', ['native', 'fused', 'associative'])
    """
    given = inspect.signature(dynamic_rnn).bind(cell, x, **options)
    given.apply_defaults()
    call, _ = arguments.checked(**given.arguments)
    return BACKENDS.choose(call.options.kernel, call)
