"""Scoring with a CausalLM, against the logits of each whole sequence on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, randomised, temp_bytes
from tests.layers.models import KEY, MLP, RNN, WIDTH, attention, batch, block, slow

EMBEDDING = randomised(jnp.zeros((7, WIDTH)), scale=2)
MODEL = sk.CausalLM(EMBEDDING, block(attention()))
SIMPLE = sk.CausalLM(EMBEDDING, MLP)
TEXTS = [[1, 2, 3, 4], [5], [], [6, 0]]


@jax.jit
def padded_log_probs(model, tokens, **options):
    logits = model(sk.Ragged.from_padded(tokens[None]), **options)[1].values[0]
    return jax.nn.log_softmax(logits)


def plain(model, text, **options):
    """The log-probability of each token but the first."""
    every = padded_log_probs(model, jnp.array(text + [0] * (8 - len(text))), **options)
    return every[np.arange(len(text))[:-1], np.array(text[1:], int)]


def test_each_token_has_its_own_log_probability_and_a_first_token_has_zero():
    x = sk.pack(TEXTS, rows=1, time=9)
    got, losses = jax.jit(lambda x: (MODEL.log_probs(x), MODEL.loss(x)))(x)
    want = [np.array([0, *plain(MODEL, text)])[: len(text)] for text in TEXTS]
    assert_close(sk.unpack(got), want)
    assert_close(losses, -np.array([scores.sum() for scores in want]))
    assert got.values[0, 7:].tolist() == [0, 0]


def test_the_features_are_what_the_head_reads():
    x = sk.pack(TEXTS, rows=1)
    features, logits = jax.jit(lambda x: (SIMPLE.features(x)[1], SIMPLE(x)[1]))(x)
    assert_close(features.values @ EMBEDDING.T, logits.values)


def test_with_start_the_first_token_is_scored_and_can_be_flagged():
    x, start = sk.pack(TEXTS, rows=1), [3, 0, 1, 2]

    @jax.jit
    def run(x, start):
        return SIMPLE.log_probs(x, start=start), SIMPLE.loss(x, start=start, where=x.positions == 0)

    got, firsts = run(x, np.array(start))
    want = [plain(SIMPLE, [first, *text]) for first, text in zip(start, TEXTS, strict=True)]
    assert_close(sk.unpack(got), want)
    assert_close(firsts, -np.array([scores[:1].sum() for scores in want]))
    assert np.isnan(run(x, np.array([3, 7, 1, -1]))[1]).tolist() == [False, True, False, True]


@pytest.mark.exhaustive
def test_start_need_not_fit_the_dtype_of_the_tokens():
    model = sk.CausalLM(randomised(jnp.zeros((300, WIDTH))), MLP)
    x = sk.Ragged.from_padded(np.array([[1, 2]], np.uint8))
    got = jax.jit(lambda x: model.log_probs(x, start=299))(x)
    assert_close(got.values[0], plain(model, [299, 1, 2]))


@pytest.mark.exhaustive
def test_a_shared_prefix_read_once_gives_the_values_and_gradients_of_the_whole_texts():
    prompts, answers, owners = [[1, 2, 3], [4]], [[5, 6], [0], [2, 2, 1], []], [0, 0, 1, 1]

    def shared(model):
        x = sk.pack(prompts, rows=1)
        empty = model.zero_state(2, max_length=8)
        state, _ = model.features(sk.slice(x, 0, x.lengths - 1), initial_state=empty)
        state, last = jax.tree.map(lambda a: a[np.array(owners)], (state, sk.pool(x, "last")))
        y = sk.pack(answers, rows=1)
        totals = sk.pool(model.log_probs(y, initial_state=state, start=last), "sum")
        return totals - model.loss(y, initial_state=state, start=last)

    def whole(model):
        pairs = [(prompts[i], answer) for i, answer in zip(owners, answers, strict=True)]
        return 2 * jnp.stack([plain(model, p + a)[len(p) - 1 :].sum() for p, a in pairs])

    def with_gradient(function):
        totals, backward = jax.vjp(
            function, sk.CausalLM(EMBEDDING, sk.Sequential([MODEL.body, RNN]))
        )
        return totals, backward(jnp.arange(1.0, 5.0))

    assert_close(*(jax.jit(with_gradient, static_argnums=0)(f) for f in (shared, whole)), 1e-4)


def test_label_smoothing_is_that_of_optax():
    text = TEXTS[0]
    targets = optax.smooth_labels(jax.nn.one_hot(np.array(text[1:]), 7), 0.1)
    want = -(targets * padded_log_probs(SIMPLE, jnp.array(text + [0] * 4))[:3]).sum()
    assert_close(jax.jit(lambda x: SIMPLE.loss(x, label_smoothing=0.1))(sk.pack([text]))[0], want)


@pytest.mark.exhaustive
def test_log_probs_never_holds_every_slots_logits():
    model = sk.CausalLM(jax.ShapeDtypeStruct((100_000, WIDTH), jnp.float32), MLP)
    x = sk.Ragged.from_padded(np.zeros((4, 512), np.int32))
    gradient = jax.grad(lambda model: model.log_probs(x, start=0).values.sum())
    assert temp_bytes(gradient, model) < 2048 * 100_000 * 4 / 10


@pytest.mark.exhaustive
def test_every_method_passes_on_the_context():
    model = sk.CausalLM(EMBEDDING, block(slow(sk.CrossAttention.init, WIDTH, heads=2)))
    texts, memory = [[1, 2, 3], [4, 5]], batch((3, 2), rows=1)

    @jax.jit
    def run(x, memory):
        state, _ = model.features(x, context=memory)
        later = sk.pool(model.log_probs(x, initial_state=state), "sum")
        return (
            sk.pool(model.log_probs(x, context=memory), "sum"),
            -model.loss(x, context=memory),
            later,
        )

    sources = [sk.pack([source], time=3) for source in sk.unpack(memory)]
    want = np.array([plain(model, t, context=s).sum() for t, s in zip(texts, sources, strict=True)])
    assert_close(run(sk.pack(texts), memory), (want,) * 3)


@pytest.mark.exhaustive
def test_a_sampled_answer_with_its_end_token_scores_what_the_decoder_said():
    state, start = MODEL.zero_state(6, max_length=8), jnp.arange(6)
    found = sk.sample_decode(MODEL.step, state, start, key=KEY, max_length=4, end=2, temperature=9)
    assert 0 < found.finished.sum() < 6
    ends = found.finished.tolist()
    answers = sk.pack([s + [2] * end for s, end in zip(lists(found.tokens), ends, strict=True)])
    assert_close(-jax.jit(MODEL.loss)(answers, start=start), found.scores)


@pytest.mark.parametrize(
    "body",
    [
        attention(causal=False),
        sk.Sequential([MLP, block(attention(causal=False))]),
        sk.StackedRNN.init(KEY, WIDTH, 2, direction="bidirectional"),
    ],
    ids=["attention", "nested", "rnn"],
)
def test_a_body_that_looks_ahead_is_refused(body):
    with pytest.raises(ValueError, match=r"body is a \w+ that looks ahead"):
        sk.CausalLM(EMBEDDING, body)


def test_bad_input_is_named():
    x = sk.pack(TEXTS)
    for options, message in [
        ({"start": 7}, r"start\[0\] is 7. The vocabulary has 7"),
        ({"start": [1, 2]}, r"start has shape \(2,\)"),
        ({"start": 1.0}, "start has dtype"),
        ({"context": batch((1, 1, 1, 1))}, "nothing in this MLP reads one"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            SIMPLE.log_probs(x, **options)
