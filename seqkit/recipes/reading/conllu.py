"""Tagged sentences from CoNLL-U files, the format of Universal Dependencies."""

import re
from pathlib import Path
from typing import NamedTuple

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading.lines import read_lines

COLUMNS = {"upos": 3, "xpos": 4}


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def read_conllu(path: Path, column: str, encoding: str | None = None) -> list[Sentence]:
    return parse_conllu(path, read_lines(path, encoding), column)


def parse_conllu(path: Path, lines: list[str], column: str | None) -> list[Sentence]:
    """The words, skipping comments, multi-word ranges (``3-4``) and empty nodes (``8.1``).

    With no ``column``, tags are not read.
    """
    sentences: list[Sentence] = []
    expected = 1
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff ").rstrip()
        if not line or line.startswith("#"):
            continue
        fields = [field.strip() for field in line.split("\t")]
        if len(fields) != 10:
            raise InputError(
                f"has {len(fields)} fields. CoNLL-U has 10, with tabs between.", path, number
            )
        if re.fullmatch(r"\d+[-.]\d+", fields[0]):
            continue
        if fields[0] == "1":
            sentences.append(Sentence([], []))
        elif fields[0] != str(expected):
            problem = f"the word's number is {quoted(fields[0])}, not {expected}. Number from 1 up."
            raise InputError(problem, path, number)
        if column and fields[COLUMNS[column]] in ("_", ""):
            raise InputError(f"has no {column.upper()} tag. Tag it, or see --column.", path, number)
        sentences[-1].words.append(fields[1])
        if column:
            sentences[-1].tags.append(fields[COLUMNS[column]])
        expected = int(fields[0]) + 1
    if not sentences:
        raise InputError("holds no sentences. Pass a CoNLL-U file.", path)
    return sentences
