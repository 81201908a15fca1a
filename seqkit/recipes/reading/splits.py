"""The train, dev and test sets of a classifier, checked against each other."""

import collections
from pathlib import Path

import numpy as np

from seqkit._base import checks
from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading.columns import Columns, Example
from seqkit.recipes.reading.files import embedded_splits
from seqkit.recipes.reading.labelled import pick, read_labelled, read_parts

_DEV_SHARE = 10


def film_reviews(split: str) -> tuple[list[str], np.ndarray]:
    """The texts and labels (1 is positive) of the embedded Sentence Polarity data (Pang and Lee).

    Args:
        split: "train", "dev" or "test". All the negative texts come first, so shuffle them.
    """
    paths = dict(zip(("train", "dev", "test"), embedded_splits(None, None), strict=True))
    checks.choice("split", split, paths)
    examples = read_labelled(paths[split])
    return [item.text for item in examples], np.array([item.label for item in examples], np.int32)


def read_splits(
    train: Path | None,
    dev: Path | None,
    test: Path | None,
    columns: Columns,
    encoding: str | None,
    seed: int,
) -> tuple[dict[str, list[Example]], list[str]]:
    """Returns the examples of "train", "dev" and "test", and the classes in sorted order."""
    if train is None:
        train, dev, test = embedded_splits(dev, test)
    splits = read_parts(train, columns, encoding)
    splits["train"] = pick(splits, "train", train)
    for name, path in (("test", test), ("dev", dev)):
        if path is not None:
            splits[name] = read_labelled(path, name, columns, encoding)
    if "test" not in splits:
        raise InputError("--train needs --test. Pass a file of texts to score the model on.")
    classes = _classes(splits["train"], train)
    if "dev" not in splits:
        splits["train"], splits["dev"] = _hold_out(splits["train"], train, seed)
    for item in (*splits["dev"], *splits["test"]):
        if item.label not in classes:
            known = ", ".join(map(quoted, classes[:10]))
            problem = (
                f"the label {quoted(item.label)} is not in the training set, which has {known}."
            )
            raise InputError(f"{problem} Spell labels alike in all files.", item.path, item.line)
    return {name: splits[name] for name in ("train", "dev", "test")}, classes


def _classes(examples: list[Example], path: Path) -> list[str]:
    classes = sorted({item.label for item in examples})
    if len(classes) == 1:
        raise InputError(f"every label is {quoted(classes[0])}. Give two classes or more.", path)
    if len(classes) > max(20, len(examples) // 2):
        raise InputError(
            f"{len(examples)} examples have {len(classes)} different labels, such as "
            f"{quoted(classes[0])}. Name a column of classes with --label-column.",
            path,
        )
    return classes


def _hold_out(
    examples: list[Example], path: Path, seed: int
) -> tuple[list[Example], list[Example]]:
    """Sets aside a random tenth of each class, leaving at least one of it to train on."""
    seen: collections.Counter[str] = collections.Counter()
    train: list[Example] = []
    dev: list[Example] = []
    for i in np.random.default_rng(seed).permutation(len(examples)):
        seen[examples[i].label] += 1
        (dev if seen[examples[i].label] % _DEV_SHARE == 2 else train).append(examples[i])
    if not dev:
        raise InputError("has too few examples to hold any out. Add more, or pass --dev.", path)
    return train, dev
