"""Token sequences with the lengths of IMDB's training reviews."""

from pathlib import Path

import numpy as np

import seqkit as sk
from benchmarks.setting import size
from seqkit.recipes.reading.labelled import read_labelled

Reviews = list[np.ndarray]
WORDS = 10_000
LONGEST = size(1024, 16)


def reviews(imdb: Path | None) -> list[np.ndarray]:
    """25,000 sequences of Zipf-distributed ids, cropped at ``LONGEST``.

    Lengths count words between spaces. They are read from ``imdb``, or drawn from a log-normal
    fit that has the real mean (231) and 95th percentile (593) to within a few percent.
    """
    rng = np.random.default_rng(0)
    if imdb is None:
        lengths = rng.lognormal(size(5.19, 1.5), 0.71, size(25_000, 1000)).astype(int)
    else:
        texts = (item.text.replace("<br />", " ") for item in read_labelled(imdb))
        lengths = np.array([len(text.split()) for text in texts])
    return [tokens(rng, length) for length in lengths.clip(1, LONGEST)]


def tokens(rng: np.random.Generator, length: int) -> np.ndarray:
    return (WORDS ** rng.random(length)).astype(np.int32) - 1


def padded(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Ids ``[batch, longest]`` and lengths."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    return np.stack([np.pad(s, (0, lengths.max() - len(s))) for s in sequences]), lengths


def some(reviews: Reviews, count: int) -> Reviews:
    return [reviews[i] for i in np.random.default_rng(0).permutation(len(reviews))[:count]]


def packed(reviews: Reviews) -> sk.Ragged:
    """In rows of about ``LONGEST`` steps, which are as full as they can be."""
    return sk.pack(reviews, rows=-(-sum(map(len, reviews)) // LONGEST))
