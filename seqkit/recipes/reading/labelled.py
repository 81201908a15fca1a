"""Labelled texts, from a table, JSON, or a folder or archive with a folder for each class."""

from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import archives
from seqkit.recipes.reading.columns import Columns, Example, example
from seqkit.recipes.reading.folders import UNSPLIT, read_class_folders
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.records import is_json, read_records, require_text
from seqkit.recipes.reading.tables import read_table

Parts = dict[str, list[Example]]


def read_labelled(
    path: Path, split: str = "train", columns: Columns | None = None, encoding: str | None = None
) -> list[Example]:
    """Every example in a file, or those of ``split`` in a folder that is laid out in splits."""
    return pick(read_parts(path, columns or Columns(), encoding), split, path)


def read_parts(path: Path, columns: Columns, encoding: str | None) -> Parts:
    """The examples by split, telling the format from the content."""
    parts = read_class_folders(path, encoding) if archives.is_collection(path) else {}
    if not parts:
        path = archives.one_file(path, otherwise=" Or keep a folder of .txt files for each class.")
        lines = read_lines(path, encoding)
        read = _read_json if is_json(path, lines) else read_table
        parts = {UNSPLIT: list(read(path, lines, columns))}
    if not any(parts.values()):
        raise InputError("holds no examples. Each needs a text and a label.", path)
    if not any(item.text.strip() for examples in parts.values() for item in examples):
        raise InputError("every text is empty. Name the right column with --text-column.", path)
    return parts


def pick(parts: Parts, split: str, path: Path) -> list[Example]:
    if found := parts.get(split) or parts.get(UNSPLIT):
        return found
    raise InputError(f"has no {split} folder, only {' and '.join(parts)}. Check the path.", path)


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
