"""Records from JSON: one object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted

_BETWEEN = re.compile(r"[\s\ufeff,]*")


def is_json(path: Path, lines: list[str]) -> bool:
    first = next((line.strip() for line in lines if line.strip()), "")
    named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return named or first == "[" or first.replace(" ", "").startswith(("{", "[{"))


def read_records(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, object]]]:
    """Each object, with the line on which it starts."""
    text, decoder = "".join(lines).rstrip(), json.JSONDecoder(strict=False)
    at, line, counted = len(text) - len(text.lstrip()), 1, 0
    if text.startswith("[", at):
        if not text.endswith("]"):
            raise InputError("opens a JSON array that it does not close. Copy it again.", path)
        text, at = text[:-1], at + 1
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            problem = f"is not JSON ({getattr(error, 'msg', error)}). Write each object whole."
            raise InputError(problem, path, line) from None
        if not isinstance(record, dict):
            raise InputError("is not a JSON object. Give one for each text.", path, line)
        yield line, record


def require_text(value: object, path: Path, line: int) -> str:
    if not isinstance(value, str):
        raise InputError(f"the text is {quoted(json.dumps(value))}. Give a string.", path, line)
    return value


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    return gap.end() if gap else at
