"""Labelled texts, from a table, JSON, or a folder or archive with a folder for each class."""

from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading.columns import Columns, Example, example
from seqkit.recipes.reading.files import is_tar, read_lines, reporting
from seqkit.recipes.reading.folders import read_class_folders
from seqkit.recipes.reading.records import is_json, read_records, require_text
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
        read = _read_json if is_json(path, lines) else read_table
        examples = list(read(path, lines, columns or Columns()))
    if not examples:
        raise InputError("holds no examples. Each needs a text and a label.", path)
    if not any(item.text.strip() for item in examples):
        raise InputError("every text is empty. Name the right column with --text-column.", path)
    return examples


def is_collection(path: Path) -> bool:
    with reporting(path):
        return path.is_dir() or (path.is_file() and is_tar(path))


def _read_json(path: Path, lines: list[str], columns: Columns) -> Iterator[Example]:
    for number, record in read_records(path, lines):
        found = columns.find(list(record), path, number)
        if found is None:
            raise columns.missing(list(record), path, number)
        text, label = (list(record.values())[i] for i in found)
        text = require_text(text, path, number)
        if isinstance(label, list | dict):
            raise InputError(f"the label is {quoted(label)}. Give one class.", path, number)
        yield example(text, "" if label is None else str(label), path, number)
