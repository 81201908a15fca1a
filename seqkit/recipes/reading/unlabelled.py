"""Reads unlabelled texts for a saved model to predict on."""

import re
from collections.abc import Collection
from pathlib import Path

from seqkit.recipes.errors import InputError, counted, warn
from seqkit.recipes.reading.columns import Columns, Example
from seqkit.recipes.reading.records import has_objects, is_json, read_records
from seqkit.recipes.reading.sentences import read_json_sentences
from seqkit.recipes.reading.tables import read_table
from seqkit.recipes.reading.tagged import is_conllu, read_tagged

_STRUCTURED = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}


def read_texts(path: Path, lines: list[str], columns: Columns | None) -> list[Example]:
    """Reads a table or JSON if the suffix or ``--text-column`` says so, or else a text a line.

    The content cannot decide this, since any line of prose could be mistaken for a header.
    """
    if columns and (columns.text or _STRUCTURED & {suffix.lower() for suffix in path.suffixes}):
        found = list((read_records if is_json(path, lines) else read_table)(path, lines, columns))
    else:
        found = [Example(t, "", path, n) for n, t in enumerate(map(str.strip, lines), 1) if t]
        if found and (blank := (found[-1].line or 0) - len(found)):
            problem = f"has {counted(blank, 'blank line')} with no prediction."
            warn(f"{problem} To match the others to their lines, pass --line-numbers.", path)
    if not any(item.text.strip() for item in found):
        raise InputError("holds no text. Check the path, and any --text-column.", path)
    return found


def read_sentences(
    path: Path, lines: list[str], word: int | None, tags: Collection[str]
) -> list[tuple[int | None, str | list[str]]]:
    """Returns each sentence's line number, with its words or its raw text.

    The model's ``tags`` are used to distinguish a column file from prose.
    """
    if has_objects(lines):
        return [(found.lines[0], found.words) for found in read_json_sentences(path, lines, "")]
    rows = [line.split() for line in lines if line.strip()]
    tagged = sum(len(row) > 1 and (row[-1] in tags or row[-1][1:2] == "-") for row in rows)
    listed = all(len(row) == 1 for row in rows) and re.search(r"\S\s*\n\s*\n\S", "".join(lines))
    if word or listed or 2 * tagged > len(rows) or is_conllu(path, lines):
        return [(found.lines[0], found.words) for found in read_tagged(path, lines, word, 0)]
    return [(item.line, item.text) for item in read_texts(path, lines, None)]
