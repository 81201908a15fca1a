"""Runs any cell natively, by turning its step into a program for native/program/.

split.py        Traces the step, and leaves to JAX what need not be done token by token
translate.py    Goes through that and its ``jax.vjp``, by the rules of ``primitives.py``
builder.py      Writes the instructions
assembly.py     Puts them in order, and gives each result its place
passes.py       Calls the kernel
"""

import dataclasses
import functools
import math

import jax
from jax import Array

from seqkit._base import compiling
from seqkit._base.arrays import PyTree, select, take_with_repeats, widen
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.ragged import assemble
from seqkit.rnn.backends import schedule
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.native.program import passes
from seqkit.rnn.backends.native.program.graph import UntranslatableError
from seqkit.rnn.backends.native.program.split import Split
from seqkit.rnn.backends.standard import SCAN
from seqkit.rnn.cells.base import Cell, input_dtype, plain_step
from seqkit.rnn.cells.mingru import LinearCell
from seqkit.rnn.cells.regularise import with_recurrent_dropout

# Where the scan was measured to overtake it.
_FEWEST_UNITS, _FEWEST_SLOTS, _FEWEST_STEPS = 8, 128, 4
_PASSES = wrapper.Passes(passes.forward, passes.backward, native.cannot_lower)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Verdict:
    """A refusal that a ``jit`` can return, and so remember."""

    refusal: Refusal | None = None


def declines(call: Call) -> Refusal | None:
    if option := call.options.first_set("remat", "parallel"):
        return Refusal(f"does not do {option}", "Leave that out")
    is_cell = isinstance(call.cell, Cell)
    refusal = native.cannot_trace(passes.LIBRARY, call if is_cell else call._replace(cell=None))
    if refusal := refusal or (None if call.options.forced else _unless_faster(call)):
        return refusal
    if is_cell:
        return jax.eval_shape(_attempt_cell, call)[0].refusal
    return jax.eval_shape(lambda: _attempt(call, only_ask=True))[0].refusal


def run(call: Call) -> Result:
    # A function may be new in every call, and so would only fill the cache of compiled programs.
    return (_attempt_cell if isinstance(call.cell, Cell) else _attempt)(call)[1]


def _unless_faster(call: Call) -> Refusal | None:
    """The kernel works in vectors along a state, and rearranges the weights in each call."""
    cell, (rows, time) = call.cell, call.x.segment_ids.shape
    if isinstance(cell, LinearCell):
        return Refusal("is no faster than the scan for a cell that is linear in its state")
    if rows * time < _FEWEST_SLOTS or time < _FEWEST_STEPS:
        return Refusal(
            f"is slower than the scan below {_FEWEST_SLOTS} slots or {_FEWEST_STEPS} steps"
        )
    state = jax.eval_shape(lambda: cell.zero_state(1)) if call.initial is None else call.initial
    if all(math.prod(leaf.shape[1:]) < _FEWEST_UNITS for leaf in jax.tree.leaves(state)):
        return Refusal(f"is slower than the scan for hidden sizes below {_FEWEST_UNITS}")
    return None


@compiling.jit
def _attempt_cell(call: Call) -> tuple[_Verdict, PyTree]:
    cell, x, initial = call[:3]
    if initial is None:
        initial = cell.zero_state(x.num_segments, dtype=input_dtype(x.values))
    if call.key is not None:
        cell, x = with_recurrent_dropout(cell, x, call.options.recurrent_dropout, call.key)
    step = functools.partial(plain_step, widen(cell))
    return _attempt(call._replace(cell=step, x=x, initial=initial))


def _attempt(call: Call, only_ask: bool = False) -> tuple[_Verdict, PyTree]:
    """The kernel starts from zeros after a flag, so ``reset_to`` is a part of the step's input."""
    cell, x, initial, reset, done, _, options, reset_to = call
    restart = None
    if reset_to is not None:
        slots = schedule.whole(x.segment_ids, False, reset, done, x.segment_ids.shape[0])
        ids = slots.restart.T[:, : x.segment_ids.shape[1]]
        restart = ids >= 0, take_with_repeats(reset_to, ids)

    def step(state: PyTree, now: tuple[PyTree, tuple[Array, PyTree] | None]) -> Result:
        state, y = cell(state if now[1] is None else select(*now[1], state), now[0])
        return state, (y, state) if options.with_states else y

    try:
        split = Split(step, initial, assemble((x.values, restart), x.segment_ids, x.segment_mask))
    except UntranslatableError as error:
        return _Verdict(Refusal(*error.args)), None
    plain = dataclasses.replace(options, with_states=False, recurrent_dropout=0.0)
    flat = Call(split.cell, split.x, split.initial, reset, done, None, plain)
    refusal = native.cannot_trace(passes.LIBRARY, flat)
    if refusal or only_ask:
        return _Verdict(refusal), None
    finals, y = split.restored(*wrapper.run_uncached(SCAN, _PASSES, options.kernel, flat))
    if options.with_states:
        y = y[0], schedule.after_flags(x, y[1], done, reset_to)
    if reset_to is not None:
        finals = schedule.completed(x, slots, finals, initial, reset_to)
    return _Verdict(), (finals, y)
