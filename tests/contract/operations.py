"""Every operation that the contract covers, each beside a plain version for one sequence.

``run(params, x)`` takes a batch with steps ``[WIDTH]``. It returns a pytree of ``Ragged``s and
arrays ``[num_segments, ...]``. ``plain(params, steps, i)`` returns the same for sequence ``i``.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from seqkit._base.arrays import align, select, widen
from seqkit.ops.matmul import matmul
from tests import reference
from tests.contract.pretending import ACCELERATOR, as_accelerator
from tests.helpers import has_native, randomised
from tests.ops import cudnn_stand_in

WIDTH, HIDDEN, SEGMENTS = 3, 2, 6
KEY = jax.random.key(0)


class Operation(NamedTuple):
    run: Callable
    plain: Callable | None
    params: Any = ()
    patches: Callable | None = None
    """What ``pretending.patched`` installs while the entry runs."""


def base_name(name):
    """The entry of which this one is a copy on another back end, or else its own name."""
    return re.sub(r"_(xla|accelerator|cudnn).*", "", name)


def weights(*shape, seed=1):
    return randomised(jnp.zeros(shape), seed)


def pooling(mode, reduce):
    def plain(_, s, i):
        return reduce(s) if len(s) else jnp.full(WIDTH, 7, s.dtype)

    return Operation(lambda _, x: sk.pool(x, mode, empty=7), plain)


def usable(kernel, x):
    """The native kernel has no float64, which the finite differences need."""
    return "scan" if kernel == "native" and x.values.dtype == jnp.float64 else kernel


def recurrent(cell, *, initial=True, flags=None, reset_to=False, kernel="auto", **options):
    def flagged(values):
        return {flags: values[..., 0] > 0.3} if flags else {}

    def restarting(state):
        return {"reset_to": jax.tree.map(jnp.sin, state)} if reset_to else {}

    def run(params, x):
        cell, state = params
        given = {**flagged(x.values), **options, **restarting(state)}
        return sk.dynamic_rnn(cell, x, initial_state=state, kernel=usable(kernel, x), **given)

    def plain(params, s, i):
        cell, states = params
        state = jax.tree.map(lambda a: a[i], states) if initial else cell.zero_state()
        return reference.loop(
            cell, state, s, options.get("reverse", False), **flagged(s), **restarting(state)
        )

    states = randomised(cell.zero_state(SEGMENTS), 2) if initial else None
    return Operation(run, plain, (randomised(cell), states))


def function(kernel="auto", **options):
    def step(w):
        # The norm has no finite gradient at zero, so this fails if padding is merely zeroed.
        def cell(h, x):
            h = jnp.tanh(w @ h + x / jnp.linalg.norm(w[0] * x))
            return h, 2 * h

        return cell

    def run(p, x):
        # A function's weights may lie on the mesh, so it is not run device by device.
        chosen = "auto" if jax.typeof(x.values).sharding.mesh.explicit_axes else usable(kernel, x)
        return sk.dynamic_rnn(step(p[0]), x, initial_state=p[1], kernel=chosen, **options)

    return Operation(
        run,
        lambda p, s, i: reference.loop(step(p[0]), p[1][i], s, options.get("reverse", False)),
        (weights(WIDTH, WIDTH) + jnp.eye(WIDTH)[::-1] * 0.3, weights(SEGMENTS, WIDTH, seed=3)),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hostile(sk.Cell):
    """It has no finite derivative where its input is zero, whatever its weights and its state."""

    input_kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array

    def project(self, x):
        return hostile(*widen((self.input_kernel, x))) + widen(self.bias)

    def step(self, h, projected, recurrent):
        z = jnp.append(recurrent(h, plus=projected), projected)
        h = (z[: len(h)] / jnp.linalg.norm(z)).astype(h.dtype)
        return h, h


def hostile(w, x):
    return x @ w / jnp.linalg.norm(x[:, None] * w)


def mapped(w, x):
    return x.map(lambda a, b: hostile(w, a) * jnp.cos(b[0]), sk.reverse(x).to_row())


def joined(_, x):
    """The second of two batches, with its ids brought back down."""
    both = sk.join([sk.slice(x, 0, 0).to_row(), x])
    return sk.pool(both, "sum")[x.num_segments :]


def stacked(hidden=HIDDEN, **options):
    rnn = randomised(sk.StackedRNN.init(KEY, WIDTH, hidden, num_layers=2, **options))
    return Operation(lambda rnn, x: rnn(x), lambda rnn, s, i: reference.stack(rnn, s), rnn)


def lstm(**options):
    return sk.LSTM.init(KEY, WIDTH, HIDDEN, **options)


def gru(**options):
    return sk.GRU.init(KEY, WIDTH, HIDDEN, **options)


def plain_conv(kernel, s, i):
    padded = jnp.pad(s, ((1, 1), (0, 0)))
    return sum(padded[k : k + len(s)] @ kernel[k] for k in range(3))


def plain_attention(_, s, i):
    return jax.nn.softmax(s @ s[::-1].T / WIDTH**0.5) @ s[::-1] if len(s) else s


def through_steps(_, x):
    table = sk.rank_table(x)
    return table.from_steps(jnp.cumsum(table.to_steps(x), axis=0), x)


def token_ids(values):
    return (values[..., 0] > 0).astype(jnp.int32) + (values[..., 1] > 0).astype(jnp.int32)


def looked_up(table, x):
    rows = sk.lookup(table, x.with_values(jnp.where(x.mask, token_ids(x.values), -5)))
    return rows, sk.pool(x, "sum")


def sampled(loss, formula):
    noise, log_q = jnp.array([1, 3, 3]), jnp.log(jnp.array([0.1, 0.2, 0.3, 0.4]))
    extra = {} if loss is sk.negative_sampling_loss else {"noise_log_probs": log_q}

    def run(params, x):
        labels = jnp.where(x.mask, token_ids(x.values), 99)
        w, b = params
        return x.with_values(
            loss(x.values, labels, weights=w, bias=b, noise=noise, where=x.mask, **extra)
        )

    def plain(params, s, i):
        correction = jnp.log(3 * jnp.exp(log_q.astype(s.dtype))) if extra else 0
        odds, labels = s @ params[0].T + (params[1] - correction)[None], token_ids(s)
        return formula(
            odds[jnp.arange(len(s)), labels], odds[:, noise], labels[:, None] == noise[None]
        )

    return Operation(run, plain, (weights(4, WIDTH), weights(4)))


def logistic(true, noise, hit):
    return jnp.log1p(jnp.exp(-true)) + jnp.log1p(jnp.exp(noise)).sum(axis=1)


def softmax_among(true, noise, hit):
    return jnp.log(jnp.exp(true) + jnp.where(hit, 0, jnp.exp(noise)).sum(axis=1)) - true


def softmax_loss(params, x):
    labels = jnp.where(x.mask, token_ids(x.values), 99)
    head = sk.OutputHead((params[0],), params[1])
    return x.with_values(head.softmax_loss(x.values, labels, where=x.mask))


def plain_softmax_loss(params, s, i):
    log_probs = jax.nn.log_softmax(s @ params[0].T + params[1][None])
    return -jnp.take_along_axis(log_probs, token_ids(s)[:, None], 1)[:, 0]


def crf(params, x):
    labels = x.with_values(jnp.where(x.mask, token_ids(x.values), 99)).to_row()
    return sk.crf_loss(x, labels, **params), sk.crf_marginals(x, **params)


def plain_crf(params, s, i):
    if not len(s):
        return jnp.zeros(()), s
    paths, scores = reference.crf_paths(s, **params)
    log_probs = jax.nn.log_softmax(scores)
    loss = -jnp.where((paths.astype("int32") == token_ids(s)[None]).all(1), log_probs, 0).sum()
    return loss, jnp.einsum(
        "p,ptk->tk", jnp.exp(log_probs), jax.nn.one_hot(paths, WIDTH, dtype=s.dtype)
    )


def linear(initial, x):
    gates = x.with_values(0.5 * x.values[..., 0])
    return sk.linear_recurrence(gates, x, initial_state=initial, reverse=True)


def plain_linear(initial, s, i):
    return reference.loop(lambda h, x: (0.5 * x[0] * h + x,) * 2, initial[i], s, reverse=True)


def returns(end, x):
    done = x.map(lambda step: step[0] > 0.3).to_row()
    return sk.linear_recurrence(0.5, x, reverse=True, done=done, reset_to=end)


def plain_returns(end, s, i):
    flags = {"reset": s[:, 0] > 0.3, "reset_to": end[i]}
    return reference.loop(lambda h, x: (0.5 * h + x,) * 2, 0 * end[i], s, reverse=True, **flags)


def gated(by_channel, delta, flag=None, reverse=False, reset_to=False):
    """``linear_attention`` with one head, all of whose arguments come from the same steps."""

    def arguments(v):
        v = v[..., None, :]
        given = {"queries": jnp.cos(v), "keys": jnp.sin(v) / 2, "values": v[..., :2]}
        given["log_decay"] = -jnp.square(v if by_channel else v[..., 0])
        given |= {"beta": jnp.square(jnp.sin(v[..., 1]))} if delta else {}
        return given | ({flag: v[..., 0, 0] > 0.3} if flag else {})

    def run(initial, x):
        junk, steps = x.values[..., 0], arguments(select(x.mask, x.values))
        batches = {
            name: x.with_values(select(x.mask, a, align(junk, a).astype(a.dtype)))
            for name, a in steps.items()
        }
        more = {"reset_to": jnp.sin(initial)} if reset_to else {}
        return sk.linear_attention(**batches, initial_state=initial, reverse=reverse, **more)

    def plain(initial, s, i):
        more = {"reset_to": jnp.sin(initial[i])} if reset_to else {}
        return reference.linear_attention(initial[i], **arguments(s), reverse=reverse, **more)

    return Operation(run, plain, weights(SEGMENTS, 1, WIDTH, 2))


def plain_causal_conv(params, s, i):
    kernel, padded = params[0], jnp.concatenate([params[1][i], s])
    return padded[-2:], sum(padded[k : k + len(s)] * kernel[k][None] for k in range(3))


def matrix_layer(layer):
    def plain(params, s, i):
        return reference.loop(params[0].step, jax.tree.map(lambda a: a[i], params[1]), s)

    params = randomised(layer), randomised(layer.zero_state(SEGMENTS), 2)
    return Operation(lambda p, x: p[0](x, initial_state=p[1]), plain, params)


def conv_in_episodes(params, x):
    return sk.causal_conv(x, params[0], initial_state=params[1], done=x.values[..., 0] > 0.3)


def plain_conv_in_episodes(params, s, i):
    def step(recent, x):
        window = jnp.concatenate([recent, x[None]])
        return window[1:], (window * params[0]).sum(0)

    return reference.loop(step, params[1][i], s, done=s[:, 0] > 0.3)


def cached(layer, x):
    """The second of two pieces continues from a KV cache whose ring buffer has wrapped."""
    cut, reset = x.lengths // 2, x.values[..., 0] > 0.8
    pieces = sk.slice(x, 0, cut), sk.slice(x, cut)
    cache, first = layer(pieces[0], initial_state=layer.zero_state(x.num_segments), reset=reset)
    _, second = layer(pieces[1], initial_state=cache, reset=reset)
    return x.with_values(select(pieces[0].mask, first.values, second.values))


def flipped(block, x):
    return sk.Sequential([block, sk.Stepwise(jnp.flip)])(x)[1]


def plain_block(block, s, i):
    (norm, attention), (mlp,) = (residual.layers for residual in block.layers)
    s = s + reference.attention(attention, reference.rms_norm(s, norm.gain))
    return (s + 0.5 * reference.mlp(mlp, s))[:, ::-1]


def language_model(model, x):
    return (
        model.loss(x.with_values(token_ids(x.values))).astype(x.values.dtype)
        + sk.pool(x, "sum")[:, 0]
    )


def plain_language_model(model, s, i):
    ids = token_ids(s)
    logits = reference.mlp(model.body, model.embedding[ids[:-1]]) @ model.embedding.T
    return s[:, 0].sum() - jax.nn.log_softmax(logits)[np.arange(len(logits)), ids[1:]].sum()


def plain_offset(_, s, i):
    seen = jnp.tri(len(s), k=1, dtype=bool) & ~jnp.tri(len(s), k=-2, dtype=bool)
    return jax.nn.softmax(s @ s.T / WIDTH**0.5, where=seen) @ s if len(s) else s


def arithmetic(w, x):
    return (1 - x * x / (2 + x * x)) @ w - (-x) @ w


def plain_window(_, s, i):
    near = jnp.tri(len(s), dtype=bool) & ~jnp.tri(len(s), k=-2, dtype=bool)
    return jax.nn.softmax(s @ s.T / WIDTH**0.5, where=near) @ s if len(s) else s


def counting(x):
    """Labels 1, 2, 1, ... for every second step, in a layout of their own."""
    return sk.slice(x.with_values(1 + x.positions % 2), 0, x.lengths // 2).to_row()


def transcribed(_, x):
    """The errors of the best path, scaled by something that has a gradient and shows a NaN."""
    errors = sk.edit_distance(sk.ctc_decode(x), counting(x))
    return errors.astype(x.values.dtype) / 4 + sk.pool(x, "mean")[:, 0]


def plain_transcribed(_, s, i):
    def errors(best):
        spelled = [k for k, _ in itertools.groupby(best.tolist()) if k]
        return np.int32(reference.edit_distance(spelled, ([1, 2] * 4)[: len(s) // 2]))

    count = jax.pure_callback(errors, jax.ShapeDtypeStruct((), np.int32), s.argmax(axis=1))
    return count.astype(s.dtype) / 4 + s[:, 0].sum() / max(len(s), 1)


SPAN_TAGS = ["O", "B-X", "I-X"]


def spans_found(_, x):
    """Counts for two readings of the steps, plus something that has a gradient and shows a NaN."""
    true, found = (x.with_values(v.argmax(axis=-1)) for v in (x.values, x.values[..., :2]))
    counts = sk.span_counts(true, found, tags=SPAN_TAGS)[:, 0]
    return counts.astype(x.values.dtype) / 4 + sk.pool(x, "mean")


def plain_spans_found(_, s, i):
    def counted(*ids):
        true, found = ({*sk.find_spans([SPAN_TAGS[k] for k in row.tolist()])} for row in ids)
        return np.int32([len(true & found), len(true), len(found)])

    like = jax.ShapeDtypeStruct((3,), np.int32)
    counts = jax.pure_callback(counted, like, s.argmax(axis=1), s[:, :2].argmax(axis=1))
    return counts.astype(s.dtype) / 4 + s.sum(0) / max(len(s), 1)


def wide_matmuls(w, h, matmul):
    """The weights are large enough for the native kernel to take the call."""
    return matmul(jnp.tanh(matmul(h, w)), w, transposed=True) / w.shape[1]


def plain_matmul(x, w, transposed=False):
    return x @ (w.T if transposed else w)


def tied_table(_, x):
    rows = sk.lookup(QUANTIZED_TABLE, x.with_values(token_ids(x.values)))
    x = x + rows.with_values(rows.values.astype(x.values.dtype))
    return x.with_values(sk.matmul(x.values, QUANTIZED_TABLE, transposed=True))


def plain_lora(adapters, s, i):
    mlp = jax.tree.map(lambda a: a.astype(s.dtype), ROUNDED_MLP)
    kernels = {path[1:]: getattr(mlp, path[1:]) + u.a @ u.b for path, u in adapters.items()}
    return reference.mlp(dataclasses.replace(mlp, **kernels), s)


def dropping(rnn, x):
    return rnn(x, key=KEY)


MIN_GRU = sk.MinGRU.init(KEY, WIDTH, HIDDEN)
HOSTILE = Hostile(jnp.zeros((WIDTH, HIDDEN)), jnp.zeros((HIDDEN, HIDDEN)), jnp.zeros(HIDDEN))
CRF = {"transitions": weights(WIDTH, WIDTH), "start": weights(WIDTH), "end": weights(WIDTH, seed=2)}
ATTENTION = sk.Attention.init(KEY, WIDTH, heads=2, key_heads=1, head_size=2, window=2, gated=True)
MLP = sk.MLP.init(KEY, WIDTH, 2, bias=True)
QUANTIZED_MLP = sk.quantize(randomised(MLP), bits=4)
QUANTIZED_TABLE = sk.quantize({"embedding": weights(3, WIDTH)})["embedding"]
ROUNDED_MLP, ROUNDED_TABLE = sk.merge_weights((QUANTIZED_MLP, QUANTIZED_TABLE))
BLOCK = sk.Sequential(
    [
        sk.Residual([sk.RMSNorm.init(WIDTH), sk.Attention.init(KEY, WIDTH, heads=1, rope_size=2)]),
        sk.Residual([MLP], scale=0.5),
    ],
    remat=True,
)
DROPPING = sk.StackedRNN.init(KEY, WIDTH, HIDDEN, num_layers=2, dropout=0.2, recurrent_dropout=0.2)

OPERATIONS = {
    "pool_sum": pooling("sum", lambda s: s.sum(0)),
    "pool_mean": pooling("mean", lambda s: s.mean(0)),
    "pool_sqrt": pooling("sqrt", lambda s: s.sum(0) / len(s) ** 0.5),
    "pool_max": pooling("max", lambda s: s.max(0)),
    "pool_min": pooling("min", lambda s: s.min(0)),
    "pool_first": pooling("first", lambda s: s[0]),
    "pool_last": pooling("last", lambda s: s[-1]),
    "pool_std": pooling("std", lambda s: s.std(0) if len(s) > 1 else 0 * s[0]),
    "pool_logsumexp": pooling("logsumexp", lambda s: jnp.log(jnp.exp(s).sum(0))),
    "pool_var_where": Operation(
        lambda _, x: sk.pool(x, "var", where=x.positions != 1),
        lambda _, s, i: s[np.arange(len(s)) != 1].var(0) if len(s) else s.sum(0),
    ),
    "pool_argmax": Operation(
        lambda _, x: sk.pool(x, "argmax").astype(x.values.dtype) + sk.pool(x, "sum"),
        lambda _, s, i: s.sum(0) + (s.argmax(0).astype(s.dtype) if len(s) else 0),
    ),
    "filter": Operation(
        lambda _, x: sk.filter(x, x.positions != 1), lambda _, s, i: s[np.arange(len(s)) != 1]
    ),
    "downsample": Operation(
        lambda _, x: sk.downsample(x, 2, "mean"),
        lambda _, s, i: (s[::2] + jnp.concatenate([s, s[-1:]])[1::2][: len(s[::2])]) / 2,
    ),
    "ctc_loss": Operation(
        lambda _, x: sk.ctc_loss(x, counting(x)),
        lambda _, s, i: reference.ctc_loss(s, ([1, 2] * 4)[: len(s) // 2]),
    ),
    "ctc_align": Operation(
        lambda _, x: sk.ctc_align(x, counting(x), max_labels=3)[0],
        lambda _, s, i: reference.ctc_paths(s, ([1, 2] * 4)[: len(s) // 2]).max(),
    ),
    "ctc_beam_search": Operation(
        lambda _, x: sk.ctc_beam_search(x, beam_size=16).scores,
        lambda _, s, i: reference.ctc_best_text(s),
    ),
    "ctc_decode_edit_distance": Operation(transcribed, plain_transcribed),
    "span_counts": Operation(spans_found, plain_spans_found),
    "lookup": Operation(looked_up, lambda t, s, i: (t[token_ids(s)], s.sum(0)), weights(3, WIDTH)),
    "dropout": Operation(lambda _, x: sk.dropout(x, 0.5, key=KEY), None),
    "softmax": Operation(
        lambda _, x: sk.softmax(x), lambda _, s, i: jnp.exp(s) / jnp.exp(s).sum(0, keepdims=True)
    ),
    "reverse": Operation(lambda _, x: sk.reverse(x), lambda _, s, i: s[::-1]),
    "shift": Operation(
        lambda _, x: sk.shift(x, fill=2),
        lambda _, s, i: jnp.concatenate([jnp.full((1, WIDTH), 2, s.dtype), s])[: len(s)],
    ),
    "shift_ahead": Operation(
        lambda _, x: sk.shift(x, steps=-2, fill=2),
        lambda _, s, i: jnp.concatenate([s, jnp.full((2, WIDTH), 2, s.dtype)])[2:],
    ),
    "join": Operation(joined, lambda _, s, i: s.sum(0)),
    "function_map": Operation(
        mapped,
        lambda w, s, i: jax.vmap(hostile, (None, 0))(w, s) * jnp.cos(s[::-1, :1]),
        weights(WIDTH, HIDDEN),
    ),
    "expand": Operation(
        lambda _, x: sk.expand(sk.pool(x, "sum"), x), lambda _, s, i: 0 * s + s.sum(0)[None]
    ),
    "slice": Operation(
        lambda _, x: sk.slice(x, x.lengths // 3, (x.lengths + 1) // 2),
        lambda _, s, i: s[len(s) // 3 :][: (len(s) + 1) // 2],
    ),
    "concatenate": Operation(
        lambda _, x: sk.concatenate([x, sk.reverse(x)]),
        lambda _, s, i: jnp.concatenate([s, s[::-1]]),
    ),
    "repeat": Operation(lambda _, x: sk.repeat(x, 1), lambda _, s, i: s),
    "context_conv": Operation(lambda k, x: sk.context_conv(x, k), plain_conv, weights(3, WIDTH, 2)),
    "context_conv_stride": Operation(
        lambda k, x: sk.context_conv(x, k, stride=2),
        lambda k, s, i: plain_conv(jax.vmap(jnp.diag)(k), s, i)[::2],
        weights(3, WIDTH),
    ),
    "attend": Operation(lambda _, x: sk.attend(x, sk.reverse(x).to_row()), plain_attention),
    "attend_window": Operation(lambda _, x: sk.attend(x, x, causal=True, window=2), plain_window),
    "causal_conv": Operation(
        lambda p, x: sk.causal_conv(x, p[0], initial_state=p[1]),
        plain_causal_conv,
        (weights(3, WIDTH), weights(SEGMENTS, 2, WIDTH)),
    ),
    "linear_attention_reverse": gated(by_channel=False, delta=False, reverse=True),
    "linear_attention_channels_delta_done": gated(by_channel=True, delta=True, flag="done"),
    "linear_attention_reset_to": gated(by_channel=False, delta=True, flag="reset", reset_to=True),
    "causal_conv_done": Operation(
        conv_in_episodes, plain_conv_in_episodes, (weights(3, WIDTH), weights(SEGMENTS, 2, WIDTH))
    ),
    "attend_offset": Operation(
        lambda _, x: sk.attend(x, x, causal=True, window=3, offset=1), plain_offset
    ),
    "attention_cached": Operation(
        cached, lambda p, s, i: reference.attention(p, s, s[:, 0] > 0.8), randomised(ATTENTION)
    ),
    "function_block": Operation(flipped, plain_block, randomised(BLOCK)),
    "causal_lm": Operation(
        language_model,
        plain_language_model,
        randomised(sk.CausalLM(jnp.zeros((3, WIDTH)), MLP), scale=1),
    ),
    "arithmetic": Operation(
        arithmetic, lambda w, s, i: (1 - s * s / (2 + s * s) + s) @ w, weights(WIDTH, HIDDEN)
    ),
    "mamba": matrix_layer(sk.Mamba.init(KEY, WIDTH, state_size=2, expand=1, window=2)),
    "short_conv": matrix_layer(sk.ShortConv.init(KEY, WIDTH, bias=True)),
    "mamba2": matrix_layer(sk.Mamba2.init(KEY, WIDTH, state_size=2, head_size=3, window=2)),
    "deltanet": matrix_layer(sk.GatedDeltaNet.init(KEY, WIDTH, window=2)),
    "matmul": Operation(
        lambda w, x: wide_matmuls(w, sk.pool(x, "sum"), matmul),
        lambda w, s, i: wide_matmuls(w, s.sum(0), plain_matmul),
        weights(WIDTH, 2**14 // WIDTH + 1),
    ),
    "lora_quantized": Operation(
        lambda adapters, x: sk.with_lora(QUANTIZED_MLP, adapters)(x)[1],
        plain_lora,
        randomised(sk.init_lora(MLP, KEY, rank=2)),
    ),
    "tied_table_quantized": Operation(
        tied_table, lambda _, s, i: (s + (t := ROUNDED_TABLE.astype(s.dtype))[token_ids(s)]) @ t.T
    ),
    "rank_steps": Operation(through_steps, lambda _, s, i: jnp.cumsum(s, axis=0)),
    "nce": sampled(sk.nce_loss, logistic),
    "negative_sampling": sampled(sk.negative_sampling_loss, logistic),
    "sampled_softmax": sampled(sk.sampled_softmax_loss, softmax_among),
    "softmax_loss": Operation(softmax_loss, plain_softmax_loss, (weights(7, WIDTH), weights(7))),
    "lstm_done_remat": recurrent(lstm(), flags="done", remat=4),
    "gru_shrink": recurrent(gru(), shrink=True, remat=4),
    "gru_layer_norm": recurrent(sk.GRU.init(KEY, WIDTH, 4, layer_norm=True)),
    "recurrent_dropout": Operation(dropping, None, randomised(DROPPING)),
    "linear_recurrence": Operation(linear, plain_linear, weights(SEGMENTS, WIDTH)),
    "discounted_returns": Operation(returns, plain_returns, weights(SEGMENTS, WIDTH)),
    "hostile_cell_reverse": recurrent(HOSTILE, reverse=True, remat=4),
    "crf": Operation(crf, plain_crf, CRF),
    "function": function(),
    "function_reverse": function(reverse=True, remat=4),
    "bidirectional": stacked(direction="bidirectional", cell=sk.GRU),
    "alternating": stacked(6, direction="alternating"),  # Wide enough for the native kernel.
}

# On a CPU these use the native kernels of exactly the listed operations. Each joins the suite a
# second time, in plain JAX.
WITH_KERNELS = {
    "attend": ["attend"],
    "attend_window": ["attend"],
    "attend_offset": ["attend"],
    "attention_cached": ["attend"],
    "causal_conv": ["causal_conv"],
    "causal_conv_done": ["causal_conv"],
    "linear_attention_reverse": ["linear_attention"],
    "linear_attention_channels_delta_done": ["linear_attention"],
    "linear_attention_reset_to": ["linear_attention"],
    "mamba": ["causal_conv", "selective_scan"],
    "mamba2": ["causal_conv", "linear_attention"],
    "matmul": ["matmul"],
}
OPERATIONS |= {
    f"{name}_xla": OPERATIONS[name]._replace(run=sk.without_kernels()(OPERATIONS[name].run))
    for name in WITH_KERNELS
    if has_native()
}

# These have separate code for accelerators, which joins the suite on a CPU that pretends to be one.
# Some also lower a size threshold, so that the suite's small inputs take the code for large ones.
ACCELERATOR_FORMS = {
    "ctc_loss_accelerator": ACCELERATOR,
    "crf_accelerator": ACCELERATOR,
    "crf_accelerator_many_tags": as_accelerator(
        {"seqkit.ops.losses.crf_accelerator._MOST_TAGS": 0}
    ),
    "softmax_loss_accelerator": as_accelerator(
        {
            "seqkit.ops.losses.classes._ACCELERATOR_LOGITS": 1,
            "seqkit.ops.losses.classes._FEWEST_CLASSES": 2,
        }
    ),
    "attend_window_accelerator": ACCELERATOR,
    "attend_accelerator": ACCELERATOR,
    "attend_offset_accelerator": ACCELERATOR,
    "attention_cached_accelerator": ACCELERATOR,
    "attend_window_cudnn": cudnn_stand_in.install,
    "attend_cudnn": cudnn_stand_in.install,
    "mamba_accelerator": ACCELERATOR,
    "mamba2_accelerator": ACCELERATOR,
    "linear_attention_reset_to_accelerator": ACCELERATOR,
}
OPERATIONS |= {
    name: OPERATIONS[base_name(name)]._replace(patches=patches)
    for name, patches in ACCELERATOR_FORMS.items()
}

# Each of these joins the suite once for every back end that is listed, and test_backends.py fails
# unless those are just the ones that take it. The fused kernel takes no float32.
STANDARD, LINEAR = ("native", "scan"), ("native", "associative", "scan")
LAYERS = {
    "lstm": (lstm(), {"initial": False}, STANDARD),
    "lstm_done": (lstm(), {"flags": "done"}, STANDARD),
    "lstm_done_reset_to": (lstm(), {"flags": "done", "reset_to": True}, STANDARD),
    "lstm_peepholes_reverse": (lstm(peepholes=True), {"reverse": True}, STANDARD),
    "lstm_layer_norm": (sk.LSTM.init(KEY, WIDTH, 4, layer_norm=True), {}, STANDARD),
    "hostile_cell": (HOSTILE, {"initial": False}, STANDARD),
    "min_gru_reset_to": (MIN_GRU, {"flags": "reset", "reset_to": True}, LINEAR),
    "gru_reset": (gru(), {"flags": "reset"}, STANDARD),
    "gru_paddle_reverse": (gru(reset_after=False, update="replace"), {"reverse": True}, STANDARD),
    "min_gru_reverse": (MIN_GRU, {"reverse": True}, LINEAR),
    "min_gru_done": (MIN_GRU, {"flags": "done"}, LINEAR),
}
OPERATIONS |= {
    f"{name}_{kernel}": recurrent(cell, kernel=kernel, **options)
    for name, (cell, options, kernels) in LAYERS.items()
    for kernel in kernels
    if kernel != "native" or has_native()
}
OPERATIONS |= {"function_native": function("native")} if has_native() else {}
