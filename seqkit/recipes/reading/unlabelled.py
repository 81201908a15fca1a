"""New texts, for a saved model to predict on."""

import re
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.archives import one_file
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.conllu import parse_conllu
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.records import is_json, read_records, require_text
from seqkit.recipes.reading.tables import read_column

_STRUCTURED = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}


def read_texts(
    path: Path, column: str | None, trained_column: str | None, encoding: str | None
) -> list[str]:
    """The text column of a table or of JSON, or else each line that is not blank.

    Any line of prose could pass for a header, so here the file's suffix or a ``column`` decides.
    """
    path = one_file(path)
    lines = read_lines(path, encoding)
    if column is None and not _STRUCTURED & {suffix.lower() for suffix in path.suffixes}:
        return _required([line.strip() for line in lines if line.strip()], path)
    columns = Columns(column, labelled=False, likely_text=trained_column)
    if not is_json(path, lines):
        return _required(read_column(path, lines, columns), path)
    texts = []
    for line, record in read_records(path, lines):
        if (found := columns.find(list(record), path, line)) is None:
            raise columns.missing(list(record), path, line)
        texts.append(require_text(list(record.values())[found[0]], path, line))
    return _required(texts, path)


def read_sentences(path: Path, encoding: str | None) -> list[str] | list[list[str]]:
    """The words of a CoNLL-U file, whose tags may be blank, or else a sentence for each line."""
    path = one_file(path)
    lines = read_lines(path, encoding)
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if ".conllu" in path.suffixes or re.match(r"\s*1(-\d+)?(\t[^\t]*){9}", first):
        return [sentence.words for sentence in parse_conllu(path, lines, None)]
    return _required([line.strip() for line in lines if line.strip()], path)


def _required(texts: list[str], path: Path) -> list[str]:
    if not any(text.strip() for text in texts):
        raise InputError("holds no text. Check the path, and any --text-column.", path)
    return texts
