"""Reads JSON records: one object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading.columns import Columns, Example, example

_START = re.compile(r"[^\s\ufeff,]")


def is_json(path: Path, lines: list[str]) -> bool:
    first = next((line.strip() for line in lines if line.strip()), "")
    named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return named or first == "[" or first.replace(" ", "").startswith(("{", "[{"))


def has_objects(lines: list[str]) -> bool:
    """Whether the lines start a JSON object. Unlike ``is_json``, a lone bracket is not enough."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', "".join(lines[:50])))


def read_records(path: Path, lines: list[str], columns: Columns) -> Iterator[Example]:
    return (_example(record, columns, path, line) for line, record in read_objects(path, lines))


def read_objects(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, object]]]:
    text, decoder = "".join(lines).rstrip(), json.JSONDecoder(strict=False)
    at, line, counted = len(text) - len(text.lstrip()), 1, 0
    if text.startswith("[", at):
        if not text.endswith("]"):
            raise InputError("opens a JSON array that it does not close. Copy it again.", path)
        text, at = text[:-1], at + 1
    while start := _START.search(text, at):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            record, at = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            problem = f"is not JSON ({getattr(error, 'msg', error)}). Write each object whole."
            raise InputError(problem, path, line) from None
        if not isinstance(record, dict):
            raise InputError("is not a JSON object. Give one for each text.", path, line)
        yield line, record


def _example(record: dict[str, object], columns: Columns, path: Path, line: int) -> Example:
    if (places := columns.find(list(record), path, line)) is None:
        raise columns.missing(list(record), path, line)
    values = list(record.values())
    texts = [values[i] for i in places.texts]
    if odd := [json.dumps(text) for text in texts if not isinstance(text, str)]:
        raise InputError(f"the text is {quoted(odd[0])}. Give a string.", path, line)
    if isinstance(label := "" if places.label is None else values[places.label], list | dict):
        raise InputError(f"the label is {quoted(label)}. Give one class.", path, line)
    name = "" if label is None else str(label)
    return example(" ".join(map(str, texts)), name if columns.labelled else None, path, line)
