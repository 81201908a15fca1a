import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, compilations, lists, randomised, temp_bytes
from tests.layers.models import KEY, MLP, RNN, WIDTH, attention, block

BODY = sk.Sequential([block(attention()), RNN])
MODEL = sk.CausalLM(randomised(jnp.zeros((7, WIDTH)), scale=3), BODY)
PROMPTS = [[1, 2, 3, 4], [5], [6, 0]]


@jax.jit
def all_log_probs(x):
    return jax.nn.log_softmax(MODEL(x)[1].values)


def log_probs(tokens):
    """From the whole form, on one sequence alone."""
    return np.asarray(all_log_probs(sk.pack([tokens], time=12)))[0, : len(tokens)]


def score(prompt, new):
    return log_probs(prompt + new)[np.arange(len(new)) + len(prompt) - 1, new].sum()


def test_the_loss_is_that_of_the_logits_on_the_tokens_that_count():
    x, answers = sk.pack([*PROMPTS, []], rows=1), sk.pack([[1, 0, 1, 1], [1], [0, 0], []])
    whole, some = jax.jit(lambda x: (MODEL.loss(x), MODEL.loss(x, where=answers)))(x)
    assert_close(whole, -np.array([score([1], [2, 3, 4]), 0, score([6], [0]), 0]))
    assert_close(some, -np.array([score([1, 2], [3, 4]), 0, 0, 0]))


def test_the_loss_never_holds_every_slots_logits():
    model = sk.CausalLM(jax.ShapeDtypeStruct((100_000, WIDTH), jnp.float32), MLP)
    x = sk.Ragged.from_padded(np.zeros((4, 512), np.int32))
    assert temp_bytes(jax.grad(lambda m: m.loss(x).sum()), model) < 2048 * 100_000 * 4 / 10


def test_greedy_generation_follows_the_whole_form_and_compiles_once():
    found = sk.generate(MODEL, sk.pack(PROMPTS, rows=1, time=8, num_segments=4), max_length=5)
    assert found.tokens.segment_mask.tolist() == [True, True, True, False]
    for prompt, new, total in zip(PROMPTS, lists(found.tokens), found.scores[:3], strict=True):
        assert log_probs(prompt + new)[len(prompt) - 1 : -1].argmax(1).tolist() == new
        assert_close(total, score(prompt, new))
    others = sk.pack([[3] * 7, [2]], rows=1, time=8, num_segments=4)
    model = jax.tree.map(lambda a: a + 1, MODEL)
    with compilations() as seen:
        sk.generate(model, others, max_length=5)
    assert seen == []


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    "options",
    [{"beam_size": 3}, {"key": KEY, "temperature": [0, 1, 5], "top_p": [1, 0.9, 1]}],
    ids=["beam", "sampling"],
)
def test_other_searches_score_what_they_return(options):
    found = sk.generate(MODEL, PROMPTS, max_length=4, **options)
    want = [score(*pair) for pair in zip(PROMPTS, lists(found.tokens), strict=True)]
    assert_close(found.scores, np.array(want))
    with compilations() as seen:
        assert_close(sk.generate(MODEL, PROMPTS, max_length=4, **options), found, 0)
    assert seen == []


def test_under_jit_an_empty_prompt_or_a_bad_token_is_nan_alone():
    run = jax.jit(lambda x: sk.generate(MODEL, x, max_length=2, end=[0, 1]).scores)
    scores = run(sk.pack([[1, 2], [], [7, 1], [1, 7], [-1]]))
    assert np.isnan(scores).tolist() == [False, True, True, True, True]


def test_a_head_of_its_own_or_with_a_bias():
    x, bias = sk.pack([[1, 2]]), jnp.arange(7.0)
    tied = sk.OutputHead.init(KEY, WIDTH, 7, weights="tied", bias=bias)
    own = sk.OutputHead((2 * MODEL.embedding,))
    plain, biased, doubled = (
        sk.CausalLM(MODEL.embedding, MLP, head)(x)[1] for head in (None, tied, own)
    )
    assert_close((biased, doubled), (plain + bias, 2 * plain))


def test_bad_input_is_named():
    for options, message in [
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[7]]}, "vocabulary has 7"),
        ({"top_k": 2}, "Pass a key"),
        ({"temperature": 0.5}, "Pass a key"),
        ({"key": KEY, "beam_size": 2}, "Pass one"),
        ({"model": BODY}, "sk.CausalLM"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sk.generate(**{"model": MODEL, "prompts": PROMPTS, "max_length": 4, **options})
