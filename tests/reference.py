"""The cells' equations as plain loops over one sequence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk


def norm(z, gain):
    return z if gain is None else (z - z.mean()) / jnp.sqrt(z.var() + 1e-5) * gain


def lstm_step(cell, state, x, mask=1):
    h, c = state
    p_i, p_f, p_o = (0, 0, 0) if cell.peepholes is None else cell.peepholes
    g_x, g_h, (g_c, shift) = cell.layer_norm or (None, None, (None, 0))
    z = norm(x @ cell.input_kernel, g_x) + norm((mask * h) @ cell.recurrent_kernel, g_h) + cell.bias
    i, f, g, o = z.reshape(4, -1)
    c = jax.nn.sigmoid(f + p_f * c) * c + jax.nn.sigmoid(i + p_i * c) * jnp.tanh(g)
    h = jax.nn.sigmoid(o + p_o * c) * jnp.tanh(norm(c, g_c) + shift)
    return sk.LSTMState(h, c), h


def gru_step(cell, h, x, mask=1):
    gates, candidate = slice(2 * len(h)), slice(2 * len(h), None)
    g_x, g_h, _ = cell.layer_norm or (None, None, None)

    def of_x(part):
        return (
            norm(x @ cell.input_kernel[:, part], g_x if g_x is None else g_x[part])
            + cell.bias[part]
        )

    def of_h(h, part):
        return norm((mask * h) @ cell.recurrent_kernel[:, part], g_h if g_h is None else g_h[part])

    r, z = jax.nn.sigmoid(of_x(gates) + of_h(h, gates)).reshape(2, -1)
    if cell.reset_after:
        n = jnp.tanh(of_x(candidate) + r * (of_h(h, candidate) + cell.recurrent_bias))
    else:
        n = jnp.tanh(of_x(candidate) + of_h(r * h, candidate))
    h = z * h + (1 - z) * n if cell.update == "keep" else (1 - z) * h + z * n
    return h, h


def min_gru_step(cell, h, x):
    z, n = (x @ cell.input_kernel + cell.bias).reshape(2, -1)
    h = (1 - jax.nn.sigmoid(z)) * h + jax.nn.sigmoid(z) * n
    return h, h


STEPS = {sk.LSTM: lstm_step, sk.GRU: gru_step, sk.MinGRU: min_gru_step}


def crf_paths(emissions, transitions, start, end):
    """Every path of a non-empty sequence, and its score."""
    steps, tags = emissions.shape
    paths = np.array(list(itertools.product(range(tags), repeat=steps)))
    scores = (
        emissions[np.arange(steps)[None], paths].sum(1) + start[paths[:, 0]] + end[paths[:, -1]]
    )
    return paths, scores + transitions[paths[:, :-1], paths[:, 1:]].sum(1)


def loop(cell, state, xs, reverse=False, reset=None, done=None, reset_to=None):
    step = cell if type(cell) not in STEPS else lambda s, x: STEPS[type(cell)](cell, s, x)
    zero = jax.tree.map(jnp.zeros_like, state) if reset_to is None else reset_to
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


def linear_attention(
    state,
    queries,
    keys,
    values,
    log_decay=None,
    beta=None,
    reverse=False,
    reset=None,
    done=None,
    reset_to=0,
):
    """For one sequence. In reverse, an episode is entered at its ``done``."""
    before, after = (done, reset) if reverse else (reset, done)

    def step(s, now):
        q, k, v, log_decay, beta, before, after = now
        s = s if before is None else jnp.where(before, reset_to, s)
        s = s if log_decay is None else jnp.exp(log_decay).reshape(len(s), -1, 1) * s
        u = v if beta is None else beta[:, None] * (v - jnp.einsum("hkv,hk->hv", s, k))
        s = s + k[:, :, None] * u[:, None]
        y = jnp.einsum("hkv,hk->hv", s, q) / q.shape[-1] ** 0.5
        return s if after is None else jnp.where(after, reset_to, s), y

    steps = queries, keys, values, log_decay, beta, before, after
    return jax.lax.scan(step, state, steps, reverse=reverse)


def rms_norm(z, gain, epsilon=1e-6):
    return z / jnp.sqrt(jnp.square(z).mean(-1, keepdims=True) + epsilon) * gain[None]


def product(layer, name, xs):
    bias = getattr(layer, f"{name}_bias")
    return xs @ getattr(layer, f"{name}_kernel") + (0 if bias is None else bias[None])


def mlp(layer, xs):
    gate = product(layer, "gate", xs)
    return product(layer, "output", gate / (1 + jnp.exp(-gate)) * product(layer, "input", xs))


def attention(layer, xs, reset=None):
    """One sequence from its start, head by head, with positions as complex rotations."""
    steps, size = jnp.arange(len(xs)), layer.head_size
    first = 0 * steps if reset is None else jax.lax.cummax(jnp.where(reset, steps, 0))
    seen = (steps[None] <= steps[:, None]) & (steps[None] >= first[:, None])
    seen &= steps[:, None] - steps[None] < (layer.window or 10**6)
    pairs = 0 if layer.rope is None else (layer.rope_size or size) // 2
    rates = np.array([layer.rope ** (-k / pairs) for k in range(pairs)], xs.dtype)
    turns = jnp.exp(
        jax.lax.complex(
            *[a * (steps - first)[:, None].astype(xs.dtype) * rates[None] for a in (0, 1)]
        )
    )

    def head(name, h):
        z = product(layer, name, xs)[:, h * size : (h + 1) * size]
        if name == "value":
            return z
        gain = getattr(layer, f"{name}_gain")
        z = z if gain is None else rms_norm(z, gain)
        turned = jax.lax.complex(z[:, :pairs], z[:, pairs : 2 * pairs]) * turns
        return jnp.hstack([turned.real, turned.imag, z[:, 2 * pairs :]])

    ys = []
    for h in range(layer.heads):
        k, v = (head(name, h * layer.key_heads // layer.heads) for name in ("key", "value"))
        scores = head("query", h) @ k.T * (layer.scale or size**-0.5)
        ys.append(jax.nn.softmax(scores, where=seen) @ v if len(xs) else v)
    y = jnp.hstack(ys)
    y = y if layer.gate_kernel is None else y * jax.nn.sigmoid(product(layer, "gate", xs))
    return product(layer, "output", y)


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a):
        above, row = row, [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def ctc_paths(logits, labels):
    """The log-probability of every path that spells the labels."""
    paths = itertools.product(range(logits.shape[1]), repeat=len(logits))
    paths = [path for path in paths if [k for k, _ in itertools.groupby(path) if k] == labels]
    scores = jax.nn.log_softmax(logits)[np.arange(len(logits))[None], np.array(paths, int)]
    return scores.sum(axis=1)


def ctc_loss(logits, labels):
    return -jax.nn.logsumexp(ctc_paths(logits, labels))


def ctc_best_text(logits):
    """The log-probability of the likeliest."""
    paths = itertools.product(range(logits.shape[1]), repeat=len(logits))
    texts = {tuple(k for k, _ in itertools.groupby(path) if k) for path in paths}
    return -jnp.stack([ctc_loss(logits, list(text)) for text in texts]).min()
