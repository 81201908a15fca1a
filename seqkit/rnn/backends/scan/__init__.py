"""``kernel="scan"``: takes every call, and defines the results.

An outer loop goes over blocks of steps, and ``loop`` over the steps of a block. Products are
hoisted within a block, so their results stay in cache. A block is also what ``remat`` recomputes,
and where ``shrink`` leaves rows out.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import (
    PyTree,
    flatten_slots,
    is_floating,
    put,
    select,
    take,
    varying_as,
    widen,
    zeros,
)
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.scan import tuning
from seqkit.rnn.backends.scan.loop import Steps, entering, scan_cell, scan_steps
from seqkit.rnn.backends.scan.shrink import skipping_idle_rows
from seqkit.rnn.backends.schedule import Slots, schedule
from seqkit.rnn.cells.base import Cell, input_dtype, plain_step
from seqkit.rnn.cells.regularise import with_recurrent_dropout


class _Substitute(NamedTuple):
    """The state and input of one example, for a cell to work on at padding."""

    state: PyTree
    x: PyTree


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    # A function may be new in every call, and so would only fill the cache of compiled programs.
    return _run_cell(call) if isinstance(call.cell, Cell) else _run(call)


@jax.jit
def _run_cell(call: Call) -> Result:
    if call.key is not None:
        rate = call.options.recurrent_dropout
        cell, x = with_recurrent_dropout(call.cell, call.x, rate, call.key)
        call = call._replace(cell=cell, x=x)
    return _run(call)


def _run(call: Call) -> Result:
    cell, x, initial, reset, done, _, options = call
    rows, time = x.segment_ids.shape
    tuned = tuning.choose(
        rows, time, shrink=options.shrink, remat=options.remat, unroll=options.unroll
    )
    blocks = schedule(x.segment_ids, options.reverse, reset, done, tuned.block)
    inputs = flatten_slots(x.values)
    if isinstance(cell, Cell):
        # Gradients add up over steps and blocks in the dtype that the weights have here.
        cell, substitute = widen(cell), None
        zero_state = cell.zero_state(dtype=input_dtype(inputs))
    else:
        substitute = _substitute(inputs, initial, blocks)
        zero_state = zeros((), initial, 1)

    def advance(carry: PyTree, slots: Slots, xs: PyTree) -> tuple[PyTree, PyTree]:
        state, finals = carry
        steps = _steps(slots, xs, initial, substitute)
        if isinstance(cell, Cell):
            states, ys = scan_cell(cell, state, steps, tuned)
        else:
            states, ys = scan_steps(cell, state, steps, tuned.unroll)
        state = jax.tree.map(lambda leaf: leaf[-1], states)
        finals = _write(finals, slots.store, states)
        return (state, finals), (ys, states) if options.with_states else ys

    def one_step() -> tuple[PyTree, PyTree]:
        slot = zeros((), blocks, 3)
        now = _steps(slot, take(inputs, slot.at), initial, substitute)
        step = functools.partial(plain_step, cell) if isinstance(cell, Cell) else cell
        return step(entering(zero_state, now), now.x)

    # Under shard_map, the loop's inputs must vary over the same axes as the state that it carries.
    state, y = jax.eval_shape(one_step)
    inputs, initial = varying_as((inputs, initial), state)
    cell = varying_as(cell, state) if isinstance(cell, Cell) else cell
    output = (y, state) if options.with_states else y
    inner = skipping_idle_rows(advance, output) if options.shrink else advance

    def block(carry: PyTree, slots: Slots) -> tuple[PyTree, None]:
        """Reads and writes the batch in place, so that it never needs a time-major copy."""
        states, outputs = inner(carry[0], slots, take(inputs, slots.at, distinct=True))
        return (states, _write(carry[1], slots.at, outputs)), None

    body = jax.checkpoint(block, prevent_cse=False) if options.remat or options.shrink else block
    carry = (zeros((rows,), state), zeros((x.num_segments,), state)), zeros((rows * time,), output)
    ((_, finals), outputs), _ = lax.scan(body, carry, blocks)

    outputs = jax.tree.map(lambda leaf: leaf.reshape(rows, time, *leaf.shape[1:]), outputs)
    if options.with_states and done is not None:
        outputs = outputs[0], select(~done, outputs[1])
    if initial is not None:
        finals = select(x.lengths > 0, finals, initial)
    return finals, outputs


def _write(tree: PyTree, index: Array, updates: PyTree) -> PyTree:
    """Fills in entries that still hold zeros. Adding, unlike setting, is free to transpose."""

    def write(leaf: Array, update: Array) -> Array:
        return put(leaf, index, update, add=is_floating(leaf))

    return jax.tree.map(write, tree, updates)


def _substitute(inputs: PyTree, initial: PyTree, blocks: Slots) -> _Substitute:
    """A copy of a real first step of the batch, or ones if it has none.

    Zeros are not safe for every function: with ``w * log(x)``, the zero cotangent at padding
    meets an infinity, and the gradient of ``w`` is NaN. A real step is as safe as the batch.
    """
    at, load = (jnp.append(index, jnp.int32(-1)) for index in (blocks.at, blocks.load))
    first = jnp.argmax(at >= 0)

    def or_ones(leaf: Array) -> Array:
        return jnp.where(at[first] >= 0, lax.stop_gradient(leaf), 1) if is_floating(leaf) else leaf

    return jax.tree.map(or_ones, _Substitute(take(initial, load[first]), take(inputs, at[first])))


def _steps(slots: Slots, xs: PyTree, initial: PyTree, substitute: _Substitute | None) -> Steps:
    start = take(initial, slots.load, distinct=True)
    if substitute is not None:
        spread = jax.tree.map(lambda leaf: lax.broadcast(leaf, slots.at.shape), substitute)
        start, xs = select(slots.at >= 0, _Substitute(start, xs), spread)
    return Steps(xs, slots.fresh, start)
