"""Labelled texts, from a table, JSON Lines, or a folder or archive with a folder for each class."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading.columns import Columns, Example, example
from seqkit.recipes.reading.files import read_lines, reporting
from seqkit.recipes.reading.folders import read_class_folders
from seqkit.recipes.reading.tables import read_table


def read_labelled(
    path: Path, split: str = "train", columns: Columns | None = None, encoding: str | None = None
) -> list[Example]:
    """Reads every example, telling the format from the content.

    ``split`` picks the part of a folder or archive that is laid out like ``aclImdb``.
    """
    if is_collection(path):
        examples = read_class_folders(path, split, encoding)
    else:
        lines = read_lines(path, encoding)
        first = next((line.strip() for line in lines if line.strip()), "")
        is_json = first.startswith("{") or first == "[" or first.replace(" ", "").startswith("[{")
        examples = list((_read_json if is_json else read_table)(path, lines, columns or Columns()))
    if not examples:
        raise InputError("holds no examples. Each needs a text and a label.", path)
    if not any(item.text.strip() for item in examples):
        raise InputError("every text is empty. Name the right column with --text-column.", path)
    return examples


def is_collection(path: Path) -> bool:
    with reporting(path):
        return path.is_dir() or (path.is_file() and tarfile.is_tarfile(path))


def _read_json(path: Path, lines: list[str], columns: Columns) -> Iterator[Example]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"is not JSON ({cause}). Put one whole object on each line.", path, number
            ) from None
        if not isinstance(record, dict):
            raise InputError("is not a JSON object. Put one object on each line.", path, number)
        found = columns.find(list(record), path, number)
        if found is None:
            raise columns.missing(list(record), path, number)
        text, label = (list(record.values())[i] for i in found)
        if not isinstance(text, str):
            raise InputError(
                f"the text is {quoted(json.dumps(text))}. Give a string.", path, number
            )
        if isinstance(label, list | dict):
            raise InputError(f"the label is {quoted(label)}. Give one class.", path, number)
        yield example(text, "" if label is None else str(label), path, number)
