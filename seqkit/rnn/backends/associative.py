"""``kernel="associative"``: a parallel scan over time, for a cell that is linear in its state."""

import functools

from jax import Array

from seqkit._base import compiling, hardware, loops
from seqkit._base.arrays import flatten_slots, select, take, widen
from seqkit.kernels.choice import Refusal
from seqkit.ragged import Ragged
from seqkit.rnn.backends import schedule
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.cells.mingru import Affine, LinearCell


def declines(call: Call) -> Refusal | None:
    options = call.options
    if not isinstance(call.cell, LinearCell):
        return Refusal("needs a cell that is linear in its state", "Use a MinGRU")
    if name := options.first_set("shrink", "remat", "unroll"):
        return Refusal(f"has no loop, so it does not support {name}", "Leave that out")
    if options.parallel is False:
        return Refusal("is ruled out by parallel=False", "Leave that out")
    if not options.forced and hardware.on_cpu():
        return Refusal("is slower than the scan on a CPU")
    return None


@compiling.jit
def run(call: Call) -> Result:
    cell, x, initial, reset, done, _, options, reset_to, _ = call
    projected = x if isinstance(cell, Affine) else x.map(cell.project)
    finals, states = recur(projected, initial, reset, done, options.reverse, reset_to)
    ys = states.astype(projected.values[1].dtype)
    states = schedule.after_flags(x, states, done, reset_to)
    return finals, (ys, states) if options.with_states else ys


@functools.partial(compiling.jit, static_argnames="reverse")
def recur(
    x: Ragged,
    initial: Array | None,
    reset: Array | None,
    done: Array | None,
    reverse: bool,
    reset_to: Array | None,
) -> tuple[Array, Array]:
    """Solves ``h = a * h + b`` for ``x.values == (a, b)``. Returns the final and all states."""
    slots = schedule.whole(x.segment_ids, reverse, reset, done, x.segment_ids.shape[0])
    a, b = widen(take(flatten_slots(x.values), slots.at, distinct=True))
    if (start := schedule.starting(slots, initial, reset_to)) is not None:
        b += select(slots.fresh, a) * start

    def join(earlier: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
        # Selecting before multiplying keeps a NaN out of the gradients too.
        a, b = select(~later[0], earlier[1:])
        through = select(~later[0], later[1])
        return earlier[0] | later[0], through * a, through * b + later[2]

    states = loops.associative_scan(join, (slots.fresh, a, b))[2]
    return schedule.finals(x, slots, states, initial, reset_to), schedule.in_rows(
        x, states, reverse
    )
