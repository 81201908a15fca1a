"""``kernel="scan"``: the definition of ``dynamic_rnn``, which accepts every call.

An outer loop runs over blocks of steps, and ``loop.py`` runs over the steps of a block. Matmuls are
hoisted out of the inner loop only, so that their results stay in the CPU's cache. A block is also
the unit that ``remat`` recomputes, and in which ``shrink`` skips rows.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import compiling, meshes
from seqkit._base.arrays import (
    PyTree,
    flatten_slots,
    is_floating,
    is_symbolic,
    put,
    select,
    take,
    varying_as,
    widen,
    zeros,
)
from seqkit._base.stand_ins import (
    filled,
    first_true,
    stand_in,
    stop_closure_gradient_unless,
    stop_gradient_unless,
)
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.scan import context, divided, tuning
from seqkit.rnn.backends.scan.loop import Steps, entering, scan_cell, scan_steps
from seqkit.rnn.backends.scan.shrink import Carry, skipping_idle_rows
from seqkit.rnn.backends.schedule import Slots, after_flags, completed, schedule, starting
from seqkit.rnn.cells.base import Cell, input_dtype, plain_step
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM
from seqkit.rnn.cells.mingru import Affine, MinGRU
from seqkit.rnn.cells.regularise import Masked, with_recurrent_dropout


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    # A plain function may be a new object in every call, so jitting it would only fill the cache.
    if isinstance(call.cell, Cell):
        return _run_cell(call)
    has_steps = call.x.mask.any()
    finals, outputs = stop_closure_gradient_unless(has_steps, lambda: _run(call))
    return select(has_steps, finals, call.initial), outputs


@compiling.jit
def _run_cell(call: Call) -> Result:
    if call.key is not None:
        rate = call.options.recurrent_dropout
        cell, x = with_recurrent_dropout(call.cell, call.x, rate, call.key)
        call = call._replace(cell=cell, x=x)
    return _run(call)


def _run(call: Call) -> Result:
    cell, x, initial, reset, done, _, options, reset_to, _ = call
    rows, time = x.segment_ids.shape
    if meshes.first_sharding(x) and time != 0:
        if not isinstance(cell, Cell):
            return divided.run(cell, call)
        zero = cell.zero_state(x.num_segments, dtype=input_dtype(x.values))
        call = call._replace(initial=zero if initial is None else initial)
        return divided.run(functools.partial(plain_step, cell), call)
    if call.context is not None:
        return _run(context.looked_up(call))
    tuned = tuning.choose(
        rows, time, shrink=options.shrink, remat=options.remat, unroll=options.unroll
    )
    blocks = schedule(x.segment_ids, options.reverse, reset, done, tuned.block)
    inputs = flatten_slots(x.values)
    if isinstance(cell, Cell):
        # Gradients accumulate over steps and blocks in the weights' dtype, so widen them first.
        cell = widen(cell)
        zero_state = cell.zero_state(dtype=input_dtype(inputs))
    else:
        zero_state = zeros((), initial, 1)
    substitute = None if _is_safe_on_zeros(cell) else _first_step(inputs, call, blocks)

    def steps_at(slots: Slots, xs: PyTree) -> Steps:
        start = starting(slots, initial, reset_to)
        if substitute is not None:
            xs, start = filled(slots.at >= 0, (xs, start), (substitute.x, substitute.start))
        return Steps(xs, slots.fresh, start)

    def advance(carry: Carry, slots: Slots, xs: PyTree) -> tuple[Carry, PyTree]:
        state, finals = carry
        steps = steps_at(slots, xs)
        if isinstance(cell, Cell):
            states, ys = scan_cell(cell, state, steps, tuned)
        else:
            states, ys = scan_steps(cell, state, steps, tuned.unroll)
        state = jax.tree.map(lambda leaf: leaf[-1], states)
        finals = _write(finals, slots.store, states)
        return (state, finals), (ys, states) if options.with_states else ys

    def one_step() -> tuple[PyTree, PyTree]:
        slot = zeros((), blocks, 3)
        now = steps_at(slot, take(inputs, slot.at))
        step = functools.partial(plain_step, cell) if isinstance(cell, Cell) else cell
        return step(entering(zero_state, now), now.x)

    # Under shard_map, the loop's inputs must vary over the same axes as the state that it carries.
    state, y = jax.eval_shape(one_step)
    inputs, initial, reset_to = varying_as((inputs, initial, reset_to), state)
    if isinstance(cell, Cell):
        cell = varying_as(cell, state)
        cell = cell if substitute is None else stop_gradient_unless(x.mask.any(), cell)
    output = (y, state) if options.with_states else y
    shrinks = options.shrink and not is_symbolic(rows)
    inner = skipping_idle_rows(advance, output) if shrinks else advance

    def block(carry: tuple[Carry, PyTree], slots: Slots) -> tuple[tuple[Carry, PyTree], None]:
        """Reads and writes the batch in place, so that it never needs a time-major copy."""
        states, outputs = inner(carry[0], slots, take(inputs, slots.at, distinct=True))
        return (states, _write(carry[1], slots.at, outputs)), None

    body = jax.checkpoint(block, prevent_cse=False) if options.remat or options.shrink else block
    carry = (zeros((rows,), state), zeros((x.num_segments,), state)), zeros((rows * time,), output)
    ((_, finals), outputs), _ = lax.scan(body, carry, blocks)

    outputs = jax.tree.map(lambda leaf: leaf.reshape(rows, time, *leaf.shape[1:]), outputs)
    if options.with_states:
        outputs = outputs[0], after_flags(x, outputs[1], done, reset_to)
    return completed(x, blocks, finals, initial, reset_to), outputs


def _write(tree: PyTree, index: Array, updates: PyTree) -> PyTree:
    """Writes to entries that still hold zeros. It adds, since that is cheaper to transpose."""

    def write(leaf: Array, update: Array) -> Array:
        return put(leaf, index, update, add=is_floating(leaf))

    return jax.tree.map(write, tree, updates)


def _first_step(inputs: PyTree, call: Call, blocks: Slots) -> Steps:
    """Returns a real first step's input and state, which the cell is given in place of padding."""
    index = first_true(blocks.at >= 0)
    slot = take(jax.tree.map(jnp.ravel, blocks), index)
    found = take(inputs, slot.at), starting(slot, call.initial, call.reset_to)
    x, start = stand_in(found, index >= 0)
    return Steps(x, slot.fresh, start)


def _is_safe_on_zeros(cell: object) -> bool:
    """Whether the step contains no user code, so that it is known to be finite on zero padding."""
    if isinstance(cell, Masked):
        return _is_safe_on_zeros(cell.cell)
    return type(cell) in (LSTM, GRU, MinGRU, Affine) and not any(map(callable, vars(cell).values()))
