"""The XLA code around the fused loop, for the forward and the backward pass."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import flatten_slots, take
from seqkit.kernels import wrapper
from seqkit.rnn.backends import schedule
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.fused import steps
from seqkit.rnn.backends.fused.recurrence import plus_products, recur, replay
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM, LSTMState


def forward(keep: bool, call: Call) -> tuple[Result, list[Array]]:
    """Saves only the states as residuals. The backward pass recomputes the gates in one matmul."""
    return _layer(call, None)


def backward(wanted: Call, call: Call, result: Result, kept: list[Array], d: Result) -> Call:
    return wrapper.pull_back(lambda call: _layer(call, kept)[0], wanted, call, d)


def _layer(call: Call, kept: list[Array] | None) -> tuple[Result, list[Array]]:
    """Returns the result, and every step's states.

    If those states are passed as ``kept``, the forward loop is skipped and the result is
    differentiable.
    """
    cell, x, initial, reset, done, _, options, *_ = call
    rows = max(1, -(-len(x.values) // steps.ROWS)) * steps.ROWS
    slots = schedule.whole(x.segment_ids, options.reverse, reset, done, rows)
    kernel, start = cell.recurrent_kernel.astype(jnp.float32), None
    gates = _gate_inputs(cell, take(flatten_slots(x.values), slots.at, distinct=True))
    if initial is not None:
        # The initial h enters through its matmul here, so the kernel needs only the initial memory.
        loaded = jax.tree.leaves(take(initial, slots.load, distinct=True))
        gates, start = plus_products(gates, loaded[0], kernel), loaded[-1]

    form = steps.LSTM_FORM if isinstance(cell, LSTM) else steps.GRU_FORMS[cell.update]
    loop = recur if kept is None else functools.partial(replay, kept=kept)
    h, *c = loop(form, kernel, gates, slots.fresh, start)

    states = LSTMState(h, *c) if c else h
    outputs = schedule.in_rows(x, h, options.reverse)
    if options.with_states:
        all_states = schedule.in_rows(x, states, options.reverse)
        outputs = outputs, schedule.after_flags(x, all_states, done, None)
    return (schedule.finals(x, slots, states, initial), outputs), [h, *c]


def _gate_inputs(cell: LSTM | GRU, xs: Array) -> Array:
    """Returns the input projections ``[time, rows, 4 * hidden]``, with gates as in ``steps``."""
    projected = jax.vmap(jax.vmap(cell.project))(xs)
    if isinstance(cell, GRU):
        x_rz, x_n = jnp.split(projected, [2 * cell.hidden_size], axis=-1)
        bias = 0 if cell.recurrent_bias is None else cell.recurrent_bias
        second = jnp.broadcast_to(jnp.asarray(bias, x_n.dtype), x_n.shape)
        projected = jnp.concatenate([x_rz, second, x_n], axis=-1)
    return projected.astype(xs.dtype)
