"""Batches of sentences, as words and characters, whose cost is proportional to the words."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import seqkit as sk
from seqkit.recipes.predictions import bucket_size
from seqkit.recipes.text import Vocabulary
from seqkit.recipes.training import PyTree

Example = dict[str, PyTree]
Shape = dict[str, PyTree]
_LONGEST_USUAL = 256


def encode(sentence: list[str], words: Vocabulary, letters: Vocabulary, word_len: int) -> Example:
    head = word_len // 2

    def ends(word: str) -> str:
        return word if len(word) <= word_len else word[:head] + word[head - word_len :]

    return {
        "characters": [letters.encode(ends(word)) for word in sentence],
        "words": words.encode([word.lower() for word in sentence]),
    }


def shape_for(examples: list[Example], batch_size: int, word_len: int) -> Shape:
    """Returns a batch shape for about ``batch_size`` examples. The longest fits on any device."""
    lengths = [len(example["words"]) for example in examples]
    spelled = [sum(map(len, example["characters"])) for example in examples]
    time, letters = max(lengths), 2 * word_len
    rows = max(1, round(batch_size * np.mean(lengths) / time))
    letter_rows = int(1.05 * rows * time * sum(spelled) / sum(lengths) / letters) + 1
    # Best-fit packing leaves at most one row less than half full.
    letter_rows = max(letter_rows, jax.device_count() * (2 * max(spelled) // letters + 1))
    return {
        "rows": dict.fromkeys(examples[0], rows) | {"characters": [rows, letter_rows]},
        "time": dict.fromkeys(examples[0], time) | {"characters": [time, letters]},
        "num_segments": 3 * batch_size,
    }


def for_predicting(examples: list[Example], word_len: int) -> Shape:
    """Returns one of a few fixed batch shapes, so that repeated small calls seldom recompile."""
    lengths = [len(example["words"]) for example in examples]
    time = bucket_size(max((n for n in lengths if n <= _LONGEST_USUAL), default=0))
    rows = min(bucket_size(len(examples), 1), 512 // time)
    # A row of characters holds at least two words.
    return {
        "rows": {"characters": [rows, max(time, rows * time // 4)], "words": rows},
        "time": {"characters": [time, 2 * word_len], "words": time},
        "num_segments": 64,
    }


def batches(examples: list[Example], shape: Shape, **more: Any) -> sk.Epoch[PyTree]:
    """Like ``sk.batches``, but sentences too long for ``shape`` come last, in larger shapes."""
    groups, (time, letters) = collections.defaultdict(list), shape["time"]["characters"]
    for i, example in enumerate(examples):
        groups[bucket_size(n) if (n := len(example["words"])) > time else 0].append(i)
    epochs, places = [], []
    for size, members in sorted(groups.items()):
        group = [examples[i] for i in members]
        epochs.append(
            sk.batches(group, **shape_for(group, 1, letters // 2) if size else shape, **more)
        )
        places.append(np.array([*members, -1], np.int32))  # An unused id stays -1.

    def renumbered(epoch: sk.Epoch[PyTree], place: np.ndarray) -> Iterator[PyTree]:
        return ((batch, place[index]) for batch, index in epoch)

    chain = itertools.chain.from_iterable(map(renumbered, epochs, places))
    return sk.Epoch(sum(map(len, epochs)), lambda _: next(chain))
