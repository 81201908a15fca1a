"""Reads labelled texts from a file, or from a folder or archive with a folder for each class."""

from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.columns import Columns, Example
from seqkit.recipes.reading.folders import UNSPLIT, read_class_folders
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.prefixed import is_fasttext, read_prefixed
from seqkit.recipes.reading.records import is_json, read_records
from seqkit.recipes.reading.tables import read_table

Parts = dict[str, list[Example]]


def read_labelled(
    path: Path, split: str = "train", columns: Columns | None = None, encoding: str | None = None
) -> list[Example]:
    """Reads every example in a file, or those of ``split`` in a folder of splits."""
    return pick(read_parts(path, columns or Columns(), encoding), split, path)


def read_parts(path: Path, columns: Columns, encoding: str | None) -> Parts:
    """Reads the examples of each split, detecting the format from the content."""
    if not (parts := read_class_folders(path, encoding)):
        path, lines = read_lines(path, encoding, " Or keep a folder of .txt files for each class.")
        parts = {UNSPLIT: _read_file(path, lines, columns)}
    if not any(parts.values()):
        raise InputError("holds no examples. Each needs a text and a label.", path)
    if not any(item.text.strip() for examples in parts.values() for item in examples):
        raise InputError("every text is empty. Name the right column with --text-column.", path)
    return parts


def pick(parts: Parts, split: str, path: Path) -> list[Example]:
    if found := parts.get(split) or parts.get(UNSPLIT):
        return found
    raise InputError(f"has no {split} folder, only {' and '.join(parts)}. Check the path.", path)


def _read_file(path: Path, lines: list[str], columns: Columns) -> list[Example]:
    if is_json(path, lines):
        return list(read_records(path, lines, columns))
    if is_fasttext(lines) and (found := read_prefixed(path, lines, columns)):
        return found
    try:
        return read_table(path, lines, columns)
    except InputError:
        if found := read_prefixed(path, lines, columns):
            return found
        raise
