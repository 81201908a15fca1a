"""Naive Bayes evidence from short phrases, as an input to a classifier's recurrent layers.

The ratios are those of NBSVM (Wang and Manning, 2012). Here the layers weigh them in context.
"""

from collections.abc import Sequence

import numpy as np

from seqkit.recipes.errors import InputError

Example = tuple[np.ndarray, int]
_COUNTS, _FOLDS, _MAX_GB = 2**24, 10, 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def require_room(words: int, classes: int, longest: int) -> None:
    """Refuses data whose ``log_ratios`` would take too much memory, before any is counted."""
    if (size := 2 * words * classes * longest / 1e9) > _MAX_GB:
        raise InputError(
            f"--ngrams {longest} needs {size:.0f} GB for {words:,} words and {classes:,} classes, "
            f"and the limit is {_MAX_GB}. Lower --ngrams, or leave it out."
        )


def empty(classes: int) -> np.ndarray:
    """A table ``[buckets, classes]``, which is as large for any number of classes."""
    return np.zeros((_COUNTS // classes, classes), np.int32)


def count(examples: Sequence[Example], classes: int, longest: int) -> np.ndarray:
    """How many texts of each class have a phrase in each bucket."""
    counts = empty(classes)
    for ids, label in examples:
        counts[_hashed(ids, longest, len(counts)), label] += 1  # Once, if an index repeats.
    return counts


def log_ratios(ids: np.ndarray, counts: np.ndarray, longest: int) -> np.ndarray:
    """``[words, longest * classes]``: how far the phrases that end at a word favour each class."""
    logs = np.log1p(counts[_hashed(ids, longest, len(counts))], dtype=np.float32)
    logs -= logs.mean(axis=-1, keepdims=True)
    return logs.reshape(len(ids), longest * counts.shape[1]).astype(np.float16)


def held_out(examples: Sequence[Example], counts: np.ndarray, longest: int) -> list[np.ndarray]:
    """``log_ratios`` for the texts that were counted, each by the counts without its tenth of them.

    Leaving out only the text itself would show its label, as a dip in counts that the model knows.
    A tenth is a run of neighbours within each class, since they often share a subject.
    """
    labels, found = np.array([label for _, label in examples]), dict[int, np.ndarray]()
    runs = (np.array_split(np.flatnonzero(labels == k), _FOLDS) for k in range(counts.shape[1]))
    for fold in map(np.concatenate, zip(*runs, strict=True)):
        others = counts - count([examples[i] for i in fold], counts.shape[1], longest)
        found |= {i: log_ratios(examples[i][0], others, longest) for i in fold}
    return [found[i] for i in range(len(examples))]


def _hashed(ids: np.ndarray, longest: int, buckets: int) -> np.ndarray:
    """``[words, longest]``: the bucket of the phrase of each length that ends at each word."""
    padded = np.concatenate([np.zeros(longest, np.uint64), ids.astype(np.uint64) + 1])
    found, state = np.empty((len(ids), longest), np.int32), np.zeros(len(ids), np.uint64)
    for back in range(longest):
        state = (state + padded[longest - back : len(padded) - back]) * _MIXER
        state ^= state >> np.uint64(29)
        found[:, back] = state % np.uint64(buckets)
    return found
