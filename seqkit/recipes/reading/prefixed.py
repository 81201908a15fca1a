"""Reads lines of a label, a space and a text: ``__label__pos good film`` or ``1 good film``."""

import re
from pathlib import Path

from seqkit.recipes.errors import InputError, counted, warn
from seqkit.recipes.reading.columns import Columns, Example, example

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)")


def is_fasttext(lines: list[str]) -> bool:
    """Whether every line starts with a fastText label, even if the texts contain separators."""
    starts = (re.match(r"\s*__label__[^\s,;|]+ ", line) for line in lines if line.strip())
    return bool(next(starts, None)) and all(starts)


def read_prefixed(path: Path, lines: list[str], columns: Columns) -> list[Example] | None:
    """Returns the examples, or None if the lines are not in this format."""
    filled = [(n, line.strip()) for n, line in enumerate(lines, 1) if line.strip()]
    if columns.given not in ([None, None], ["2", "1"]):
        return None
    if _FASTTEXT.search(filled[0][1]):
        return [_fasttext(line, path, n) for n, line in filled]
    skip = columns.header == "yes" or filled[0][1].lower().split() == ["label", "text"]
    rows = [(n, *line.partition(" ")) for n, line in filled[skip:]]
    labels = [label.casefold() for _, label, _, _ in rows]
    if re.search(r"[\t,;|]", "".join(labels)) or not any(text for *_, text in rows):
        return None
    if not (skip or columns.label or all(re.fullmatch(r"[-+]?\d+", label) for label in labels)):
        kinds = len(set(labels))  # The first words of unlabelled prose vary more than labels do.
        if max(2 * kinds, kinds**2 / 8) > len(rows) or labels[0] not in labels[1:]:
            return None
        warn(f"each line's first word is taken as its label ({counted(kinds, 'kind')}).", path)
    return [example(text.strip(), label, path, n) for n, label, _, text in rows]


def _fasttext(line: str, path: Path, number: int) -> Example:
    if len(labels := _FASTTEXT.findall(line)) != 1:
        raise InputError(f"has {len(labels)} words with __label__. Give it one.", path, number)
    return example(_FASTTEXT.sub("", line).strip(), labels[0], path, number)
