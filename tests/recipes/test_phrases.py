"""The phrase counts behind ``--ngrams``, against plain loops."""

from collections import Counter

import numpy as np
import pytest

import seqkit as sk
from seqkit.recipes import phrases

CLASSES, LONGEST = 3, 3


@pytest.fixture
def examples():
    rng = np.random.default_rng(0)
    return [(rng.integers(5, size=rng.integers(9)), i % CLASSES) for i in range(60)]


def ending_at(ids, end, length):
    return tuple([None] * LONGEST + ids[: end + 1].tolist())[-length:]


def plain_ratios(ids, counted):
    counts = Counter(
        (phrase, label)
        for text, label in counted
        for phrase in {ending_at(text, i, n + 1) for i in range(len(text)) for n in range(LONGEST)}
    )
    logs = np.zeros((len(ids), LONGEST, CLASSES))
    for i, n, label in np.ndindex(logs.shape):
        logs[i, n, label] = np.log(1 + counts[ending_at(ids, i, n + 1), label])
    return (logs - logs.mean(axis=-1, keepdims=True)).reshape(len(ids), LONGEST * CLASSES)


@pytest.mark.parametrize("ids", [[], [0], [4, 4, 4, 4], [1, 9, 2, 3, 0, 1]])
def test_a_text_gets_the_ratios_of_its_counted_phrases(examples, ids):
    ids = np.array(ids, np.int32)
    found = phrases.log_ratios(ids, phrases.count(examples, CLASSES, LONGEST), LONGEST)
    np.testing.assert_allclose(found, plain_ratios(ids, examples), atol=1e-3)


def test_a_training_text_gets_its_ratios_without_its_own_tenth(examples):
    found = phrases.held_out(examples, phrases.count(examples, CLASSES, LONGEST), LONGEST)
    for i, (ids, _) in enumerate(examples):
        others = [example for j, example in enumerate(examples) if j // 6 != i // 6]
        np.testing.assert_allclose(found[i], plain_ratios(ids, others), atol=1e-3)


def test_more_evidence_than_fits_in_memory_is_refused(save, with_optax):
    data = save("text,label\n" + "".join(f"{'a ' * 1000},c{i % 500}\n" for i in range(1500)))
    with pytest.raises(sk.recipes.InputError, match=r"--ngrams 8 needs .* GB .* 500 classes"):
        sk.recipes.train("sentiment", train=data, dev=data, test=data, ngrams=8)
