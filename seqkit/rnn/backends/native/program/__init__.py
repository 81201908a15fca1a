"""Runs any cell on the CPU, by compiling its step to a program for native/program/.

docs/step-compiler.md follows one small cell through these passes:

    ../../graph.py           Inlining
    rewrites.py              Peephole rewrites
    hoisting.py              Loop-invariant code motion
    autodiff.py              Differentiation, and activity analysis
    lowering.py, rules.py    Instruction selection, to the instruction set of ir.py
    builder.py               Vectorisation, and common subexpression elimination
    rematerialisation.py     The choice of residuals
    scheduling.py            Loop fission, and instruction scheduling
    allocation.py            Register allocation
    assembler.py             Dead code elimination, and encoding. disassembler.py undoes that.
    launch.py                The call to the kernel
"""

import dataclasses
import functools
import math

import jax

from seqkit._base import compiling
from seqkit._base.arrays import PyTree, select, take_with_repeats, widen, zeros
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.ragged import assemble
from seqkit.rnn.backends import schedule
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.graph import UntranslatableError
from seqkit.rnn.backends.native.program import launch
from seqkit.rnn.backends.native.program.hoisting import HoistedStep
from seqkit.rnn.backends.standard import SCAN
from seqkit.rnn.cells.base import Cell, input_dtype, plain_step
from seqkit.rnn.cells.mingru import MinGRU
from seqkit.rnn.cells.regularise import with_recurrent_dropout

# Below these sizes, the scan was measured to be faster.
_MIN_UNITS, _MIN_SLOTS, _MIN_STEPS = 8, 128, 4
# Each core's workspace is about as large as the context of this many slots.
_SMALL_CONTEXT, _SLOTS_PER_CORE = 4096, 512
_PASSES = wrapper.Passes(launch.forward, launch.backward, native.cannot_lower, launch.active)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticRefusal:
    """Lets a ``jit`` function return a refusal, so that the refusal is cached with the trace."""

    refusal: Refusal


def declines(call: Call) -> Refusal | None:
    if option := call.options.first_set("remat", "parallel"):
        return Refusal(f"does not support {option}", "Leave that out")
    is_cell = isinstance(call.cell, Cell)
    refusal = native.cannot_trace(launch.LIBRARY, call if is_cell else call._replace(cell=None))
    if refusal := refusal or (None if call.options.forced else _unless_faster(call)):
        return refusal
    if is_cell:
        result = jax.eval_shape(_run_cell, call)
    else:
        result = jax.eval_shape(lambda: _run(call, check_only=True))
    return result.refusal if isinstance(result, _StaticRefusal) else None


def run(call: Call) -> Result:
    # A function may be new in every call, and so would only fill the cache of compiled programs.
    result = _run_cell(call) if isinstance(call.cell, Cell) else _run(call)
    assert not isinstance(result, _StaticRefusal)
    return result


def _unless_faster(call: Call) -> Refusal | None:
    """The kernel vectorises along the state, and repacks the weights in every call."""
    cell, (rows, time) = call.cell, call.x.segment_ids.shape
    if isinstance(cell, MinGRU):
        return Refusal("is no faster than the scan for a cell that is linear in its state")
    if rows * time < _MIN_SLOTS or time < _MIN_STEPS:
        return Refusal(f"is slower than the scan below {_MIN_SLOTS} slots or {_MIN_STEPS} steps")
    context = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(call.context))
    if context > _SMALL_CONTEXT and rows * time < _SLOTS_PER_CORE * native.cores():
        return Refusal("needs too much memory for so large a context and so few steps")
    state = jax.eval_shape(lambda: cell.zero_state(1)) if call.initial is None else call.initial
    if all(math.prod(leaf.shape[1:]) < _MIN_UNITS for leaf in jax.tree.leaves(state)):
        return Refusal(f"is slower than the scan for hidden sizes below {_MIN_UNITS}")
    return None


@compiling.jit
def _run_cell(call: Call) -> Result | _StaticRefusal:
    cell, x, initial = call[:3]
    if initial is None:
        initial = cell.zero_state(x.num_segments, dtype=input_dtype(x.values))
    if call.key is not None:
        cell, x = with_recurrent_dropout(cell, x, call.options.recurrent_dropout, call.key)
    step = functools.partial(plain_step, widen(cell))
    return _run(call._replace(cell=step, x=x, initial=initial))


def _run(call: Call, check_only: bool = False) -> Result | _StaticRefusal:
    cell, x, initial, reset, done, _, options, reset_to, context = call
    # At a flag the kernel zeroes all that it carries, the context too, and it reads flags forward
    # in time. Any other use of flags is a part of the step, which selects the state to start from.
    flagged = reset is not None or done is not None
    in_step = flagged and (context is not None or options.reverse)
    restart = None
    if in_step or reset_to is not None:
        slots = schedule.whole(x.segment_ids, options.reverse, reset, done, len(x.segment_ids))
        ids = schedule.in_rows(x, slots.restart, options.reverse)
        restart = ids >= 0, take_with_repeats(reset_to, ids)

    def step(state: PyTree, now: tuple[PyTree, PyTree], *context: PyTree) -> Result:
        state = state if now[1] is None else select(~now[1][0], state, now[1][1])
        state, y = cell(state, now[0], *context)
        return state, (y, state) if options.with_states else y

    inputs = assemble((x.values, restart), x.segment_ids, x.segment_mask)
    try:
        hoisted = HoistedStep(step, initial, inputs, *(() if context is None else [context]))
    except UntranslatableError as error:
        return _StaticRefusal(Refusal(*error.args))
    plain = dataclasses.replace(options, with_states=False, recurrent_dropout=0.0)
    flags = (None, None) if in_step else (reset, done)
    flat = Call(
        hoisted.cell, hoisted.x, hoisted.initial, *flags, None, plain, None, hoisted.context or None
    )
    if refusal := native.cannot_trace(launch.LIBRARY, flat):
        return _StaticRefusal(refusal)
    if check_only:
        return None, None
    finals, y = hoisted.unflatten(*wrapper.run_uncached(SCAN, _PASSES, options.kernel, flat))
    if options.with_states:
        y = y[0], schedule.after_flags(x, y[1], done, reset_to)
    if restart is not None:
        after_done = zeros((), finals) if reset_to is None else reset_to
        finals = schedule.completed(x, slots, finals, initial, after_done)
    return finals, y
