"""``--infer-only``: runs a saved model on new text from the command line."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from seqkit.recipes import catalogue
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import flag
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.unlabelled import read_sentences, read_texts
from seqkit.recipes.writing import atomic_write

_INFERENCE_FLAGS = ("text", "input", "predictions", "line_numbers")
_TRAINING_FLAGS = ("train", "dev", "test", "data", "resume", "save_every", "profile")


def add_flags(parser: argparse.ArgumentParser, recipe: str) -> None:
    add = parser.add_argument_group("predicting").add_argument
    add("--infer-only", "--infer_only", action="store_true", help="use the model saved in --out")
    if recipe != "lm":
        add("--text", nargs="+", action="extend", help="texts to predict on")
        add("--input", type=Path, metavar="PATH", help="a file of texts, or - for standard input")
        add("--predictions", type=Path, metavar="PATH", help="a CSV file (default: print them)")
        add("--line-numbers", action="store_true", help="start each row with its line in --input")


def refuse_flags(given: dict[str, Any]) -> None:
    """Refuses inference flags in a training run, which would otherwise ignore them."""
    for name in given.keys() & set(_INFERENCE_FLAGS):
        raise InputError(f"{flag(name)} is for a saved model. Pass --infer-only too.")


def run(recipe: str, given: dict[str, Any]) -> None:
    texts, source, target, numbered = (given.pop(name, None) for name in _INFERENCE_FLAGS)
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
    if numbered and source is None:
        raise InputError("--line-numbers counts the lines of a file. Pass it as --input.")
    if target is not None and target.is_file():
        read = [source, Path(given["out"], "checkpoint"), Path(given["out"], "metrics.json")]
        if any(_is_or_contains(path, target) for path in read if path is not None):
            raise InputError("is an input of this run. Pass another --predictions.", target)
        if not given.get("overwrite"):
            raise InputError("exists. Pass --overwrite, or another --predictions.", target)
    model = catalogue.load_as(recipe, given["out"], given)
    lines = None
    if source is not None:
        lines, texts = zip(*_read(source, recipe, model, given), strict=True)
    predictions = model.predict(texts)
    with _opened(target) as file:
        predictions.to_csv(file, lines=lines if numbered else None)


def _is_or_contains(path: Path, file: Path) -> bool:
    """Whether ``path`` is ``file`` under any name, or a folder that contains it."""
    path = Path("/dev/stdin") if str(path) == "-" else path
    return path.exists() and (path.samefile(file) or path.resolve() in file.resolve().parents)


def _read(
    source: Path, recipe: str, model: Any, given: dict[str, Any]
) -> list[tuple[int | None, str | list[str]]]:
    """Returns each text with its line number. The training files' format options do not apply."""
    path, lines = read_lines(source, given.get("encoding"))
    if recipe == "tag":
        return read_sentences(path, lines, given.get("word_column"), model.tags)
    text, quote, header = (given.get(name) for name in ("text_column", "quote", "header"))
    columns = Columns(text, None, quote, header, False, model.options.text_column)
    return [(item.line, item.text) for item in read_texts(path, lines, columns)]


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        with (
            atomic_write(path) as draft,
            draft.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            yield file
    except OSError as error:
        problem = f"cannot be written ({error.strerror}). Check the path, and the free space."
        raise InputError(problem, path) from None
