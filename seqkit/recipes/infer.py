"""``--infer-only``: a saved model, run on new text from the command line."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from seqkit.recipes import catalogue
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import flag
from seqkit.recipes.reading.unlabelled import read_sentences, read_texts

_OWN_FLAGS = ("text", "input", "predictions")
_TRAINING_FLAGS = ("train", "dev", "test", "data", "resume", "save_every", "profile")


def add_flags(parser: argparse.ArgumentParser, recipe: str) -> None:
    add = parser.add_argument_group("predicting").add_argument
    add("--infer-only", "--infer_only", action="store_true", help="use the model saved in --out")
    if recipe != "lm":
        add("--text", nargs="+", action="extend", help="texts to predict on")
        add("--input", type=Path, metavar="PATH", help="a file of them, or - for standard input")
        add("--predictions", type=Path, metavar="PATH", help="a CSV file (default: print them)")


def refuse_flags(given: dict[str, Any]) -> None:
    """For a training run, which would otherwise ignore them."""
    for name in given.keys() & set(_OWN_FLAGS):
        raise InputError(f"{flag(name)} is for a saved model. Pass --infer-only too.")


def run(recipe: str, given: dict[str, Any]) -> None:
    texts, source, target = (given.pop(name, None) for name in _OWN_FLAGS)
    if "out" not in given:
        raise InputError("--infer-only needs a saved model. Pass its folder as --out.")
    for name in given.keys() & set(_TRAINING_FLAGS):
        remedy = "Pass new text as " + ("--prompt." if recipe == "lm" else "--text or --input.")
        raise InputError(f"{flag(name)} is for training, not --infer-only. {remedy}")
    if recipe == "lm":
        print(catalogue.load_as(recipe, given["out"], given).complete(given.get("prompt", "")))
        return
    if (texts is None) == (source is None):
        raise InputError("--infer-only needs new text. Pass either --text or --input.")
    if target is not None and target.is_file() and not given.get("overwrite"):
        raise InputError("exists. Pass --overwrite, or another --predictions.", target)
    model = catalogue.load_as(recipe, given["out"], given)
    if source is not None and recipe == "tag":
        texts = read_sentences(source, given.get("encoding"))
    elif source is not None:
        columns = given.get("text_column"), model.options.text_column
        texts = read_texts(source, *columns, given.get("encoding"))
    predictions = model.predict(texts)
    with _opened(target) as file:
        predictions.to_csv(file)


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot be written ({error.strerror}). Check the path.", path) from None
