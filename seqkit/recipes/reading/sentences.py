"""Reads tagged sentences from JSON, one object each, as Hugging Face data sets are saved."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqkit.recipes.errors import InputError, quoted, warn
from seqkit.recipes.reading.columns import require_value
from seqkit.recipes.reading.records import read_objects
from seqkit.recipes.reading.tagged import Sentence

_WORDS, _TAGS = ("tokens", "words"), ("tags", "ner_tags", "labels", "upos")


def read_json_sentences(
    path: Path, lines: list[str], field: str | None = None, names: str | None = None
) -> list[Sentence]:
    """Reads the sentences and their tags.

    ``field`` is the key of the tags: None detects it, and "" reads no tags. ``names`` is a
    comma-separated list of names for numeric tags.
    """
    found = [
        s for s in _sentences(path, lines, field, names.split(",") if names else []) if s.words
    ]
    if not found:
        raise InputError("holds no sentences. Give each object its tokens.", path)
    if field != "" and all(tag.isdecimal() for sentence in found for tag in sentence.tags):
        warn("its tags are numbers, which mark no spans. To name them, pass --tag-names.", path)
    return found


def _sentences(
    path: Path, lines: list[str], field: str | None, names: list[str]
) -> Iterator[Sentence]:
    for line, record in read_objects(path, lines):
        lists: dict[str, Any] = {name: v for name, v in record.items() if isinstance(v, list)}
        words = lists.pop(next((name for name in _WORDS if name in lists), ""), None)
        if words is None or not all(isinstance(word, str) and word for word in words):
            raise InputError('needs "tokens": a list of words, with none empty.', path, line)
        usual = [name for name in _TAGS if name in lists] or list(lists)
        field = usual[0] if field is None and len(usual) == 1 else field
        if field != "" and len(lists.get(field or "", [None, *words])) != len(words):
            problem = f"needs a list with a tag for each word, and has the lists {list(lists)}."
            raise InputError(f"{problem} Name the right one with --tag-field.", path, line)
        tags = [_tag_name(tag, names, path, line) for tag in lists.get(field or "", [])]
        yield Sentence(words, tags, [line] * len(words))


def _tag_name(tag: object, names: list[str], path: Path, line: int) -> str:
    if isinstance(tag, str) or (type(tag) is int and 0 <= tag < (len(names) or tag + 1)):
        return require_value(names[tag] if names and isinstance(tag, int) else str(tag), path, line)
    raise InputError(
        f"a tag is {quoted(tag)}. Give a name, or an index into --tag-names.", path, line
    )
