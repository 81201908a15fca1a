"""A trained model's predictions, as Python values, CSV and HTML."""

import abc
import csv
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from types import UnionType
from typing import NamedTuple, TextIO, TypeVar

import seqkit as sk
from seqkit.recipes.tagging.schemes import with_letters

T = TypeVar("T")
Rows = Iterator[tuple[int, Sequence[object]]]
"""A table's rows, each with the index of the prediction that it shows."""

_SHOWN_ROWS = 200
# A spreadsheet runs a cell that starts like this as a formula. A plain negative number, such as a
# label, is harmless.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class Labelled(NamedTuple):
    text: str
    label: str
    probabilities: dict[str, float]


class Phrase(NamedTuple):
    type: str
    start: int
    stop: int
    text: str


class Tagged(NamedTuple):
    words: list[str]
    tags: list[str]

    @property
    def spans(self) -> list[Phrase]:
        """The tagged spans, each with its ``type``, ``start``, ``stop`` and ``text``."""
        found = sk.find_spans(self.tags)
        return [Phrase(*span, " ".join(self.words[span.start : span.stop])) for span in found]


class BareTagged(Tagged):
    """A sentence whose tags are span types with no prefix, as in ``--scheme io``."""

    @property
    def spans(self) -> list[Phrase]:
        return Tagged(self.words, with_letters(self.tags)).spans


class Predictions(list[T], abc.ABC):
    """A list with one prediction for each text, which a notebook shows as a table."""

    @abc.abstractmethod
    def header(self) -> list[str]: ...

    @abc.abstractmethod
    def rows(self) -> Rows: ...

    def to_csv(self, file: TextIO, *, lines: Sequence[int | None] | None = None) -> None:
        """Writes a CSV table. Text that a spreadsheet would run as a formula gets a ``'`` prefix.

        Args:
            file: An open text file.
            lines: Each text's line number in the input, to write as a first column, ``line``.
        """
        table = [self.header(), *(row for _, row in self.rows())]
        if lines is not None:
            table = [["line", *table[0]], *([lines[i], *row] for i, row in self.rows())]
        # Quoting every text also keeps it in one cell in spreadsheets that split at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for row in table:
            writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[object]) -> str:
            parts = (f'<{tag} style="text-align:left">{as_html(str(c))}</{tag}>' for c in cells)
            return f"<tr>{''.join(parts)}</tr>"

        rows = [row for _, row in self.rows()]
        body = "".join(line("td", row) for row in rows[:_SHOWN_ROWS])
        more = f"<p>{len(rows) - _SHOWN_ROWS:,} more rows</p>" if len(rows) > _SHOWN_ROWS else ""
        table = f"<table>{line('th', self.header())}{body}</table>{more}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}</div>'


class Labels(Predictions[Labelled]):
    def header(self) -> list[str]:
        classes = self[0].probabilities if self else ()
        return ["text", "label", *(f"p({name})" for name in classes)]

    def rows(self) -> Rows:
        for i, (text, label, probabilities) in enumerate(self):
            yield i, (text, label, *(round(p, 4) for p in probabilities.values()))


class Tags(Predictions[Tagged]):
    def header(self) -> list[str]:
        return ["sentence", "word", "tag"]

    def rows(self) -> Rows:
        for i, (words, tags) in enumerate(self):
            yield from ((i, (i + 1, word, tag)) for word, tag in zip(words, tags, strict=True))


class SpanTags(Tags):
    """Adds each span's type and full text to the row of its first word."""

    def header(self) -> list[str]:
        return [*super().header(), "type", "span"]

    def rows(self) -> Rows:
        for i, sentence in enumerate(self):
            starts = {span.start: (span.type, span.text) for span in sentence.spans}
            for t, (word, tag) in enumerate(zip(*sentence, strict=True)):
                yield i, (i + 1, word, tag, *starts.get(t, ("", "")))


def as_html(text: str) -> str:
    """Escapes text for HTML, and for Jupyter's MathJax, which treats dollar signs as maths."""
    return html.escape(text).replace("$", "<span>$</span>")


def checked_list(name: str, items: Iterable[T], kind: type | UnionType) -> list[T]:
    """Returns a model's inputs as a list, after checking that each is a ``kind``."""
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
    """Rounds up to a power of two, so that inputs of all sizes need only a few compilations."""
    return max(least, 1 << (size - 1).bit_length())
