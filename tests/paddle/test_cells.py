"""Paddle's recurrent operators. Their inputs come projected, so input kernels are identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.paddle.cases import cases, flat, levels, ragged, verify

pytestmark = pytest.mark.core


def gates(array, order):
    blocks = jnp.split(array, len(order), axis=-1)
    return jnp.concatenate([blocks[k] for k in order], axis=-1)


def paddle_gru(weight, bias, attrs):
    names = "origin_mode", "gate_activation", "candidate_activation"
    return sk.interop.from_paddle(weight, bias, **{name: attrs[name] for name in names})


@pytest.mark.variants(3)
@cases("gru_unit")
def test_gru_unit(case):
    def unit(x, h_prev, weight, bias):
        return {"h": jax.vmap(paddle_gru(weight, bias, case["attrs"]))(h_prev, x)[0]}

    verify(case, unit)


@pytest.mark.variants(2)
@cases("dynamic_gru")
def test_dynamic_gru(case):
    def layer(x, lengths, weight, bias, h0):
        cell, reverse = paddle_gru(weight, bias, case["attrs"]), case["attrs"]["is_reverse"]
        _, y = sk.dynamic_rnn(cell, ragged(x, lengths), initial_state=h0, reverse=reverse)
        return {"h": flat(y)}

    verify(case, layer)


@cases("lstm_unit")
def test_lstm_unit(case):
    def unit(x, c_prev):
        size = c_prev.shape[1]
        bias = jnp.repeat(jnp.array([0, case["attrs"]["forget_bias"], 0, 0], float), size)
        cell = sk.LSTM(gates(jnp.eye(4 * size), (0, 1, 3, 2)), jnp.zeros((size, 4 * size)), bias)
        return jax.vmap(cell)(sk.LSTMState(jnp.zeros_like(c_prev), c_prev), x)[0]._asdict()

    verify(case, unit)


@pytest.mark.variants(2)
@cases("dynamic_lstm")
def test_dynamic_lstm(case):
    attrs = case["attrs"]

    def layer(x, lengths, weight, bias, h0, c0):
        activations = {name: attrs[name] for name in attrs if name.endswith("activation")}
        cell = sk.interop.from_paddle(weight, bias, **activations)
        _, y = sk.dynamic_rnn(
            cell,
            ragged(x, lengths),
            initial_state=None if h0 is None else sk.LSTMState(h0, c0),
            reverse=attrs["is_reverse"],
            with_states=True,
        )
        h, states = flat(y)
        return {"h": h, "c": states.c}

    verify(case, layer)


@pytest.mark.variants(1)
@cases("dynamic_rnn")
def test_dynamic_rnn(case):
    def layer(x, lengths, h0, static, static_lengths, w_x, w_h, w_s, bias):
        *outer, steps = levels(x, lengths)
        if outer:
            steps = sk.lookup(sk.pool(steps, "sum"), outer[0])
        if static_lengths:
            static = sk.pool(ragged(static, static_lengths), "sum")
        zeros = jnp.zeros((steps.num_segments, len(bias)))
        extra = sk.expand(zeros if static is None else static @ w_s, steps)

        def step(h, inputs):
            h = jnp.tanh(inputs[0] @ w_x + h @ w_h + inputs[1] + bias)
            return h, h

        steps = steps.with_values((steps.values, extra.values))
        _, y = sk.dynamic_rnn(step, steps, initial_state=zeros if h0 is None else h0)
        h, offsets = y.to_offsets()
        np.testing.assert_array_equal([np.diff(offsets)], case["outputs"]["lengths"])
        return {"h": h}

    verify(case, layer)
