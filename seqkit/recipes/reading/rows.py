"""Splits a table's lines into rows, once its layout is known."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from seqkit.recipes.errors import InputError, counted
from seqkit.recipes.reading import limits
from seqkit.recipes.reading.columns import ColumnIndices


class Layout(NamedTuple):
    separator: str
    quote: str | None
    skip: int  # The number of lines before the data: any title, and the header.
    header: list[str]
    width: int
    places: ColumnIndices


class Row(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]


def width(cells: list[str]) -> int:
    """Counts the cells up to the last non-empty one, since spreadsheets append empty cells."""
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def cells(lines: Iterable[str], separator: str, quote: str | None, trim: bool = True) -> list[str]:
    return next(_reader(lines, separator, quote, skipinitialspace=trim), [])


def quote_hint(line: str, quote: str | None) -> str:
    marked = quote is None and any(f"{mark}'" in f",{line}" for mark in ("\t", *",;|", ", ", "; "))
    return " If ' is the quote, pass --quote \"'\"." * marked


def parses(path: Path, lines: list[str], layout: Layout) -> list[list[Row]]:
    """Returns each valid parse of the file, with the most rows first.

    A TSV file can have two, since it may or may not use quoting.
    """
    found, errors = [], []
    for quote in [None, "none"] if layout[:2] == ("\t", None) else [layout.quote]:
        try:
            found.append(list(_split(lines, layout._replace(quote=quote))))
        except csv.Error as error:
            errors.append(error.args)
    if not found:
        line, problem = max(errors, key=lambda error: error[0])
        raise InputError(problem + quote_hint(lines[line - 1], layout.quote), path, line)
    return sorted(found, key=lambda rows: -sum(bool(width(row.cells)) for row in rows))


def _reader(lines: Iterable[str], separator: str, quote: str | None, **more: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_BYTES))
    more |= {"quoting": csv.QUOTE_NONE} if quote == "none" else {"quotechar": quote or '"'}
    return csv.reader(lines, delimiter=separator, **more)


def _split(lines: list[str], layout: Layout) -> Iterator[Row]:
    """Yields the rows. Raises ``csv.Error(line, problem)`` at a malformed one."""
    separator, quote, skip, header, needed, places = layout
    data = [line.lstrip("\ufeff") for line in lines[skip:]]
    reader = _reader(data, separator, quote, skipinitialspace=True, strict=True)
    # If the text is in the last column, a spreadsheet may have split it into unnamed columns.
    max_width = max(len(header), needed) if needed - 1 in places.texts else needed
    while (start := reader.line_num) < len(data):
        try:
            found = next(reader)
        except csv.Error:
            problem = "a quoted field does not end properly. Close it, and double any quote inside."
            raise csv.Error(skip + start + 1, f"{problem} Or pass --quote none.") from None
        if (filled := width(found)) and (len(found) < needed or filled > max_width):
            problem = f"has {counted(max(filled, min(len(found), needed)), 'field')}, not {needed}."
            remedy = f"Quote a text that holds {separator!r} or a line break."
            raise csv.Error(skip + start + 1, f"{problem} {remedy}")
        if found != header or needed == 1:  # Concatenated files repeat their header.
            yield Row(skip + start + 1, found, data[start : reader.line_num])
