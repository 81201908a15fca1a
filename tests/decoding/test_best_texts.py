"""The best texts of CTC's beam search, against a sum over every path."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists

RNG = np.random.default_rng(0)
LOGITS = [2 * RNG.normal(size=(n, 3)).astype(np.float32) for n in (4, 0, 1, 3)]
BIGRAMS = np.log(RNG.dirichlet(np.ones(4), (5, 4))).astype(np.float32)  # One for each sequence.
BEST, START, END = 4, 0, 3


def ranked(logits, bigrams=None):
    probs, totals = np.float64(jax.nn.softmax(logits)), collections.Counter()
    for path in itertools.product(range(3), repeat=len(logits)):
        text = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[text] += probs[range(len(path)), path].prod()

    def prior(text):
        pairs = itertools.pairwise([START, *text, END])
        return 0 if bigrams is None else sum(bigrams[pair] for pair in pairs)

    return sorted(
        ((np.log(p) + prior(text), list(text)) for text, p in totals.items()), reverse=True
    )


@jax.jit
def search(x, bigrams=None):
    def step(state, token, table):
        return state, table[token]

    model = {"step": step, "state": (), "start": START, "end": END, "context": bigrams}
    return sk.ctc_beam_search(x, beam_size=16, num_best=BEST, **({} if bigrams is None else model))


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_beam_that_holds_every_prefix_finds_the_likeliest_texts(fused):
    found = search(sk.pack(LOGITS, rows=2, time=5, num_segments=5), BIGRAMS if fused else None)
    want = [ranked(each, BIGRAMS[i] if fused else None)[:BEST] for i, each in enumerate(LOGITS)]
    in_use = [k < len(texts) for texts in [*want, []] for k in range(BEST)]
    assert found.tokens.segment_mask.tolist() == found.finished.tolist() == in_use
    scores, texts = zip(*itertools.chain(*want), strict=True)
    assert lists(found.tokens) == list(texts)
    assert_close(found.scores[np.array(in_use)], np.array(scores))


def test_a_nan_reaches_every_text_of_its_sequence_and_no_other():
    x = sk.pack(LOGITS, rows=2, time=5, num_segments=5)
    bad = x.with_values(jnp.where(x.segment_ids[..., None] == 2, jnp.nan, x.values))
    got, want = (search(each, None).scores.reshape(5, BEST) for each in (bad, x))
    assert np.isnan(got[2]).all()
    np.testing.assert_array_equal(np.delete(got, 2, 0), np.delete(want, 2, 0))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"num_best is 3\. Pass at most beam_size=2"):
        sk.ctc_beam_search(sk.pack(LOGITS), beam_size=2, num_best=3)
    with pytest.raises(ValueError, match="context are for a language model"):
        sk.ctc_beam_search(sk.pack(LOGITS), beam_size=2, context=BIGRAMS)
