"""What a trained model says of new text, as Python values, CSV and HTML."""

import abc
import csv
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from types import UnionType
from typing import NamedTuple, TextIO, TypeVar

T = TypeVar("T")

_SHOWN_ROWS = 200
# A spreadsheet runs a cell that starts so. A plain negative number, such as a label, is harmless.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class Labelled(NamedTuple):
    text: str
    label: str
    probabilities: dict[str, float]


class Tagged(NamedTuple):
    words: list[str]
    tags: list[str]


class Predictions(list[T], abc.ABC):
    """A list with one prediction for each text, which a notebook shows as a table."""

    @abc.abstractmethod
    def header(self) -> list[str]: ...

    @abc.abstractmethod
    def rows(self) -> Iterator[Sequence[object]]: ...

    def to_csv(self, file: TextIO) -> None:
        """Writes a table. Text that a spreadsheet would run as a formula gets a ``'`` in front."""
        # Quoting every text keeps it whole where a spreadsheet splits at semicolons, too.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for row in (self.header(), *self.rows()):
            writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[object]) -> str:
            parts = (f'<{tag} style="text-align:left">{as_html(str(c))}</{tag}>' for c in cells)
            return f"<tr>{''.join(parts)}</tr>"

        rows = list(self.rows())
        body = "".join(line("td", row) for row in rows[:_SHOWN_ROWS])
        more = f"<p>{len(rows) - _SHOWN_ROWS:,} more rows</p>" if len(rows) > _SHOWN_ROWS else ""
        table = f"<table>{line('th', self.header())}{body}</table>{more}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}</div>'


class Labels(Predictions[Labelled]):
    def header(self) -> list[str]:
        classes = self[0].probabilities if self else ()
        return ["text", "label", *(f"p({name})" for name in classes)]

    def rows(self) -> Iterator[Sequence[object]]:
        for text, label, probabilities in self:
            yield text, label, *(round(p, 4) for p in probabilities.values())


class Tags(Predictions[Tagged]):
    def header(self) -> list[str]:
        return ["sentence", "word", "tag"]

    def rows(self) -> Iterator[Sequence[object]]:
        for number, (words, tags) in enumerate(self, 1):
            yield from ((number, word, tag) for word, tag in zip(words, tags, strict=True))


def as_html(text: str) -> str:
    """Text that neither a browser nor Jupyter's MathJax, which pairs dollar signs, will act on."""
    return html.escape(text).replace("$", "<span>$</span>")


def many(name: str, items: Iterable[T], kind: type | UnionType) -> list[T]:
    """A model's input as a list, each of whose items is a ``kind``."""
    if isinstance(items, str):
        raise TypeError(f"{name} is one string. Pass a list of them.")
    items = list(items)
    for i, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(
                f"{name}[{i}] is {item!r:.40}, not text. Pass a string, or leave it out."
            )
    return items


def bucket_size(size: int, least: int = 32) -> int:
    """The next power of two, so that a few compilations serve inputs of every size."""
    return max(least, 1 << (size - 1).bit_length())
