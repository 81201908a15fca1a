"""Naive Bayes n-gram features, as an extra input to a classifier's recurrent layers.

The features are the log-count ratios of NBSVM (Wang and Manning, 2012). Here the recurrent layers
weigh them in context. Throughout, ``longest`` is the largest n-gram length.
"""

from collections.abc import Sequence

import numpy as np

from seqkit.recipes.errors import InputError

Example = tuple[np.ndarray, int]
_COUNTS, _FOLDS, _MAX_GB = 2**24, 10, 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def require_memory(words: int, classes: int, longest: int) -> None:
    """Raises if ``log_ratios`` for this much data would take too much memory."""
    if (size := 2 * words * classes * longest / 1e9) > _MAX_GB:
        raise InputError(
            f"--ngrams {longest} needs {size:.0f} GB for {words:,} words and {classes:,} classes, "
            f"and the limit is {_MAX_GB}. Lower --ngrams, or leave it out."
        )


def empty(classes: int) -> np.ndarray:
    """Returns a table of zero counts ``[buckets, classes]``, of a fixed total size."""
    return np.zeros((_COUNTS // classes, classes), np.int32)


def count(examples: Sequence[Example], classes: int, longest: int) -> np.ndarray:
    """Counts, for each hash bucket and class, the texts that have an n-gram in that bucket."""
    counts = empty(classes)
    for ids, label in examples:
        # A repeated index is counted only once.
        counts[_hashed(ids, longest, len(counts)), label] += 1
    return counts


def log_ratios(ids: np.ndarray, counts: np.ndarray, longest: int) -> np.ndarray:
    """Returns the log-count ratios of the n-grams ending at each word.

    The shape is ``[words, longest * classes]``.
    """
    logs = np.log1p(counts[_hashed(ids, longest, len(counts))], dtype=np.float32)
    logs -= logs.mean(axis=-1, keepdims=True)
    return logs.reshape(len(ids), longest * counts.shape[1]).astype(np.float16)


def held_out(examples: Sequence[Example], counts: np.ndarray, longest: int) -> list[np.ndarray]:
    """Returns ``log_ratios`` for the training texts, each computed without that text's fold.

    Leave-one-out counts would leak the label, as a small dip in counts that the model has
    memorised. A fold is a contiguous run within each class, since neighbouring texts often share a
    subject.
    """
    labels, found = np.array([label for _, label in examples]), dict[int, np.ndarray]()
    runs = (np.array_split(np.flatnonzero(labels == k), _FOLDS) for k in range(counts.shape[1]))
    for fold in map(np.concatenate, zip(*runs, strict=True)):
        others = counts - count([examples[i] for i in fold], counts.shape[1], longest)
        found |= {i: log_ratios(examples[i][0], others, longest) for i in fold}
    return [found[i] for i in range(len(examples))]


def _hashed(ids: np.ndarray, longest: int, buckets: int) -> np.ndarray:
    """Returns the bucket of each n-gram that ends at each word, as ``[words, longest]``."""
    padded = np.concatenate([np.zeros(longest, np.uint64), ids.astype(np.uint64) + 1])
    found, state = np.empty((len(ids), longest), np.int32), np.zeros(len(ids), np.uint64)
    for back in range(longest):
        state = (state + padded[longest - back : len(padded) - back]) * _MIXER
        state ^= state >> np.uint64(29)
        found[:, back] = state % np.uint64(buckets)
    return found
