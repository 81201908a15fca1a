"""The cells' equations as plain loops over one sequence."""

import jax
import jax.numpy as jnp

import seqkit as sk


def lstm_step(cell, state, x):
    h, c = state
    p_i, p_f, p_o = (0, 0, 0) if cell.peepholes is None else cell.peepholes
    i, f, g, o = (x @ cell.input_kernel + h @ cell.recurrent_kernel + cell.bias).reshape(4, -1)
    c = jax.nn.sigmoid(f + p_f * c) * c + jax.nn.sigmoid(i + p_i * c) * jnp.tanh(g)
    h = jax.nn.sigmoid(o + p_o * c) * jnp.tanh(c)
    return sk.LSTMState(h, c), h


def gru_step(cell, h, x):
    x_r, x_z, x_n = (x @ cell.input_kernel + cell.bias).reshape(3, -1)
    w_r, w_z, w_n = jnp.split(cell.recurrent_kernel, 3, axis=1)
    r, z = jax.nn.sigmoid(x_r + h @ w_r), jax.nn.sigmoid(x_z + h @ w_z)
    if cell.reset_after:
        n = jnp.tanh(x_n + r * (h @ w_n + cell.recurrent_bias))
    else:
        n = jnp.tanh(x_n + (r * h) @ w_n)
    h = z * h + (1 - z) * n if cell.update == "keep" else (1 - z) * h + z * n
    return h, h


STEPS = {sk.LSTM: lstm_step, sk.GRU: gru_step}


def loop(cell, state, xs, reverse=False, reset=None, done=None):
    step = cell if type(cell) not in STEPS else lambda s, x: STEPS[type(cell)](cell, s, x)
    zero = jax.tree.map(jnp.zeros_like, state)
    ys = [None] * len(xs)
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        if reset is not None:
            state = jax.tree.map(lambda z, s, t=t: jnp.where(reset[t], z, s), zero, state)
        state, ys[t] = step(state, xs[t])
        if done is not None:
            state = jax.tree.map(lambda z, s, t=t: jnp.where(done[t], z, s), zero, state)
    if not ys:
        y = jax.eval_shape(step, state, jnp.ones(xs.shape[1:], xs.dtype))[1]
        return state, jnp.zeros((0, *y.shape), y.dtype)
    return state, jnp.stack(ys)


def stack(rnn, xs):
    states, width = [], 2 if rnn.direction == "bidirectional" else 1
    for layer in range(len(rnn.cells) // width):
        outputs = []
        for k, cell in enumerate(rnn.cells[layer * width : (layer + 1) * width]):
            reverse = k == 1 or (rnn.direction == "alternating" and layer % 2 == 1)
            state, ys = loop(cell, cell.zero_state(), xs, reverse)
            states.append(state)
            outputs.append(ys)
        xs = jnp.concatenate(outputs, axis=-1)
    return tuple(states), xs
