"""Reads a classifier's train, dev and test sets, and checks that they agree."""

import collections
import gzip
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqkit._base import checks
from seqkit.recipes.errors import InputError, quoted, warn
from seqkit.recipes.reading.columns import Columns, Example
from seqkit.recipes.reading.labelled import Parts, pick, read_labelled, read_parts

_SPLITS, _HOLD_OUT_ONE_IN = ("train", "dev", "test"), 10


def film_reviews(split: str) -> tuple[list[str], np.ndarray]:
    """Returns texts and labels from the bundled Sentence Polarity data (Pang and Lee).

    Args:
        split: "train", "dev" or "test".

    Returns:
        The texts, and an int32 label for each, where 1 is positive. All the negative texts come
        first, so shuffle them before training.
    """
    checks.choice("split", split, _SPLITS)
    examples = bundled_splits(None, None)[split]
    return [item.text for item in examples], np.array([item.label for item in examples], np.int32)


def bundled_splits(dev: Path | None, test: Path | None) -> Parts:
    """Returns the bundled splits, which are used when no data files are given."""
    if dev or test:
        raise InputError("--dev and --test need --train. Pass it too, or leave all three out.")
    parts = {}
    for name in _SPLITS:
        path = Path(__file__).parents[1] / "data" / "sentence_polarity" / f"{name}.tsv.gz"
        rows = gzip.decompress(path.read_bytes()).decode().split("\n")[1:-1]
        parts[name] = [Example(row[2:], row[0], path, None) for row in rows]
    return parts


def read_splits(
    files: Sequence[Path | None], columns: Columns, encoding: str | None, seed: int
) -> tuple[Parts, list[str]]:
    """Returns the examples of "train", "dev" and "test", and the classes in sorted order."""
    train, dev, test = files
    if train is None:
        return bundled_splits(dev, test), ["0", "1"]
    splits = read_parts(train, columns, encoding)
    splits["train"] = pick(splits, "train", train)
    for name, path in (("test", test), ("dev", dev)):
        if path is not None:
            splits[name] = read_labelled(path, name, columns, encoding)
    if "test" not in splits:
        raise InputError("--train needs --test. Pass a file of texts to score the model on.")
    classes = _classes(splits["train"], train)
    if "dev" not in splits:
        splits |= _hold_out(splits["train"], train, seed)
    for item in (*splits["dev"], *splits["test"]):
        if item.label not in classes:
            label, known = quoted(item.label), ", ".join(map(quoted, classes[:10]))
            problem = f"the label {label} is not in the training set, which has {known}."
            raise InputError(f"{problem} Spell labels alike in all files.", item.path, item.line)
    return {name: splits[name] for name in _SPLITS}, classes


def _classes(examples: list[Example], path: Path) -> list[str]:
    classes = sorted({item.label for item in examples})
    if len(classes) == 1:
        raise InputError(f"every label is {quoted(classes[0])}. Give two classes or more.", path)
    if len(classes) > max(20, len(examples) // 2):
        problem = f"has {len(classes)} different labels, such as {quoted(classes[0])}."
        raise InputError(f"{problem} Name a column of classes with --label-column.", path)
    counts = collections.Counter(item.label for item in examples)
    for label, item in {item.label: item for item in reversed(examples)}.items():
        parts = {part.strip() for part in re.split("[,;|]", label)}
        if len(parts) > 1 and parts <= counts.keys():
            problem = f"the label {quoted(label)} seems to be several labels"
            warn(f"{problem}, but is taken as one more class.", item.path, item.line)
        elif counts[label] == 1 and len(examples) > 2 * len(classes):
            warn(f"is the only example of the class {quoted(label)}.", item.path, item.line)
    return classes


def _hold_out(examples: list[Example], path: Path, seed: int) -> Parts:
    """Holds out a random tenth of each class, leaving at least one example of it to train on."""
    seen: collections.Counter[str] = collections.Counter()
    parts: Parts = {"train": [], "dev": []}
    for item in (examples[i] for i in np.random.default_rng(seed).permutation(len(examples))):
        seen[item.label] += 1
        parts["dev" if seen[item.label] % _HOLD_OUT_ONE_IN == 2 else "train"].append(item)
    if not parts["dev"]:
        raise InputError("has too few examples to hold any out. Add more, or pass --dev.", path)
    return parts
