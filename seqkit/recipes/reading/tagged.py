"""Reads tagged sentences: CoNLL-U, and column files with one word a line, as in CoNLL-2003."""

import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from seqkit.recipes.errors import InputError, counted, quoted
from seqkit.recipes.reading.columns import require_value

CONLLU_COLUMNS = {"upos": 4, "xpos": 5}
_CONLLU_FIELDS = 10
Row = tuple[int, list[str]]  # A line's number and fields. A row with no fields ends a sentence.


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    lines: list[int]


def is_conllu(path: Path, lines: list[str]) -> bool:
    """Whether to read the file as CoNLL-U.

    The suffix alone is not enough, since data sets such as WikiNEuRal use it for column files. It
    counts only if most lines are wide enough, so that damaged CoNLL-U is still reported as such.
    """
    words = [line for line in lines if line.strip() and line.lstrip()[0] != "#"]
    if words and re.match(r"\s*[01]([-.]\d+)?(\t[^\t]*){9}", words[0]):
        return True
    wide = (len(line.split()) >= _CONLLU_FIELDS for line in words)
    return ".conllu" in path.suffixes and 2 * sum(wide) > len(words)


def read_tagged(
    path: Path, lines: list[str], word: int | None, tag: int | None, name: str = "upos"
) -> list[Sentence]:
    """Reads the sentences.

    ``word`` and ``tag`` are column positions from 1, and ``tag=0`` reads no tags. ``name`` picks
    the tag column of a CoNLL-U file.
    """
    if is_conllu(path, lines):
        return _sentences(
            path, _conllu(path, lines), 2, CONLLU_COLUMNS[name] if tag is None else tag
        )
    rows = list(_columns(path, lines))
    tag = max((len(row) for _, row in rows), default=2) if tag is None else tag
    if (word or 1) == tag or name != "upos":
        raise InputError("is not CoNLL-U. Give each line a word and a tag: see --tag-column.", path)
    found = _sentences(path, rows, word or 1, tag)
    words, tags = {w for s in found for w in s.words}, {t for s in found for t in s.tags}
    if not word and (all(map(str.isdecimal, words)) or len(tags) > max(len(words), 20)):
        problem = "seems not to have its words first and its tags last."
        raise InputError(f"{problem} Give their positions: --word-column, --tag-column.", path)
    return found


def _sentences(path: Path, rows: Iterable[Row], word: int, tag: int) -> list[Sentence]:
    found = [Sentence([], [], [])]
    for number, row in rows:
        if not row:
            found.append(Sentence([], [], []))
        elif max(word, tag) > len(row) or (tag and row[tag - 1] in ("_", "")):
            problem = f"has nothing in column {max(word, tag)}. Fill it, or see --tag-column."
            raise InputError(problem, path, number)
        else:
            found[-1].words.append(row[word - 1])
            found[-1].tags.extend([require_value(row[tag - 1], path, number)] if tag else [])
            found[-1].lines.append(number)
    if not (found := [sentence for sentence in found if sentence.words]):
        raise InputError("holds no sentences. Pass CoNLL-U, or a word and a tag a line.", path)
    return found


def _conllu(path: Path, lines: list[str]) -> Iterator[Row]:
    """Skips comments, multi-word ranges (``3-4``) and empty nodes (``8.1``)."""
    expected = 1
    for number, line in enumerate(lines, 1):
        row = [field.strip() for field in line.lstrip("\ufeff ").rstrip().split("\t")]
        if row == [""] or re.fullmatch(r"#.*|\d+[-.]\d+", row[0]):
            continue
        if len(row) != _CONLLU_FIELDS:
            problem = f"has {counted(len(row), 'field')}. CoNLL-U has 10, with tabs between."
            raise InputError(problem, path, number)
        if row[0] not in ("1", str(expected)):
            problem = f"the word's number is {quoted(row[0])}, not {expected}. Number from 1 up."
            raise InputError(problem, path, number)
        yield from [(number, []), (number, row)] if row[0] == "1" else [(number, row)]
        expected = int(row[0]) + 1


def _columns(path: Path, lines: list[str]) -> Iterator[Row]:
    """Skips comments and ``-DOCSTART-``. In a tab-separated file, a word may contain spaces."""
    given, lines = lines, [line.strip("\ufeff \t\n") if line.strip() else "" for line in lines]
    rows = [re.findall(r"[^ \t]+", line) for line in lines]
    width = statistics.mode([len(row) for row in rows if row and row[0] != "#"] or [2])
    for number, (line, row) in enumerate(zip(lines, rows, strict=True), 1):
        if not row or row[0] == "-DOCSTART-":
            yield number, []
        elif not (row[0] == "#" and (len(row) != width or "=" in line)):
            if len(row) != width and len(row := re.split(r" *\t[ \t]*", line)) != width:
                problem = f"does not have the {counted(width, 'column')} that most lines have."
                raise InputError(f"{problem} {_remedy(given[number - 1])}", path, number)
            yield number, row


def _remedy(line: str) -> str:
    words, _, tags = (part.split() for part in line.partition("\t"))
    if len(words) == len(tags) > 1:
        return "It seems to hold a whole sentence. Give each word a line, or save it as JSON."
    return "Give each word all of its tags." if words else "Its word is missing: fill it in."
