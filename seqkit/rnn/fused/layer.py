"""``dynamic_rnn`` around the fused loop. Everything here is ordinary XLA."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._arrays import PyTree, flatten_slots, select, take, varying_as, widen
from seqkit.ragged import Ragged
from seqkit.rnn import schedule
from seqkit.rnn.fused import guards, steps, support
from seqkit.rnn.fused.recurrence import plus_products, recur
from seqkit.rnn.gru import GRU
from seqkit.rnn.lstm import LSTM, LSTMState


@functools.partial(jax.jit, static_argnames=("reverse", "with_states"))
def run(
    cell: LSTM | GRU,
    x: Ragged,
    initial: PyTree,
    reset: Array | None,
    done: Array | None,
    reverse: bool,
    with_states: bool,
) -> tuple[PyTree, Ragged]:
    """``dynamic_rnn`` on arguments that it and ``check_call`` have checked."""
    support.check_sizes(cell, x.values.dtype)
    support.check_jax()
    rows = max(1, -(-len(x.values) // steps.ROWS)) * steps.ROWS
    slots = schedule.whole(x.segment_ids, reverse, reset, done, rows)
    cell = widen(cell)
    kernel, start = cell.recurrent_kernel.astype(jnp.float32), None
    gates = _gate_inputs(cell, take(flatten_slots(x.values), slots.at, distinct=True))
    if initial is not None:
        # A starting h joins the inputs through its product, so the kernel needs only the memory.
        loaded = jax.tree.leaves(take(initial, slots.load, distinct=True))
        gates, start = plus_products(gates, loaded[0], kernel), loaded[-1]

    kernel, gates, start = varying_as((kernel, gates, start), (kernel, gates, start))
    form = steps.LSTM_FORM if isinstance(cell, LSTM) else steps.GRU_FORMS[cell.update]
    h, *c = recur(form, kernel, gates, guards.on_hopper_only(slots.fresh), start)

    states = LSTMState(h, *c) if c else h
    outputs = schedule.in_rows(x, h, reverse)
    if with_states:
        shown = schedule.in_rows(x, states, reverse)
        outputs = outputs, shown if done is None else select(~done, shown)
    return schedule.finals(x, slots, states, initial), x.with_values(outputs)


def _gate_inputs(cell: LSTM | GRU, xs: Array) -> Array:
    """``[time, rows, 4 * hidden]``, in the order that ``steps`` describes."""
    projected = jax.vmap(jax.vmap(cell.project))(xs)
    if isinstance(cell, GRU):
        x_rz, x_n = jnp.split(projected, [2 * cell.hidden_size], axis=-1)
        bias = 0 if cell.recurrent_bias is None else cell.recurrent_bias
        second = jnp.broadcast_to(jnp.asarray(bias, x_n.dtype), x_n.shape)
        projected = jnp.concatenate([x_rz, second, x_n], axis=-1)
    return projected.astype(xs.dtype)
