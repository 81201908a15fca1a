"""Reads texts from CSV and TSV files, including the irregular ones that spreadsheets save."""

import contextlib
from pathlib import Path

from seqkit.recipes.errors import InputError, counted, warn
from seqkit.recipes.reading.columns import Columns, Example, example, normalise_label
from seqkit.recipes.reading.headers import find_layout
from seqkit.recipes.reading.rows import Layout, Row, cells, parses, width

_SPILLED = "the text spills into unnamed columns, and is joined up."
_UNQUOTED = "a quote is read as text. If it opens a field, pass --quote '\"'."
_SWALLOWED = "a quoted field takes in lines that look like rows. If they are, pass --quote none."


def read_table(path: Path, lines: list[str], columns: Columns) -> list[Example]:
    """Returns the examples. When predicting, an empty row counts too, so that outputs line up."""
    if not any(line.strip() for line in lines):
        return []
    if len((layout := find_layout(path, lines, columns)).header) == 1:
        layout = _one_column(path, lines, layout)
    rows, *others = parses(path, lines, layout)
    merged, at = [], layout.places.label
    if others and at is not None and _adds_labels(rows, others[0], at):
        rows = others.pop()
        merged = [row for row in rows if row.source[1:]]
    while rows and not width(rows[-1].cells):
        rows.pop()
    if columns.labelled:
        rows = [row for row in rows if width(row.cells)]
    elif layout.width > 1:
        rows = [row for row in rows if row.source[0].strip(" \n")]
    found = [_example(row, layout, path) for row in rows]
    labels = {item.label for item in found}
    for warning, affected in (
        (_SPILLED, [row for row in rows if width(row.cells) > layout.width]),
        (_UNQUOTED, [row for other in others for row in other if row.source[1:]]),
        (_SWALLOWED, merged or [row for row in rows if _has_rows(row, layout, labels)]),
    ):
        if affected:
            warn(f"{warning} ({counted(len(affected), 'such row')})", path, affected[0].line)
    return found


def _adds_labels(more: list[Row], fewer: list[Row], at: int) -> bool:
    """Whether parsing a TSV without quoting adds labels, a sign that it split a multi-line text."""
    extra, sure = ([row.cells[at] for row in rows if width(row.cells)] for rows in (more, fewer))
    return len(more) > len(fewer) and len(set(sure)) < len(sure) and not set(extra) <= set(sure)


def _one_column(path: Path, lines: list[str], layout: Layout) -> Layout:
    """Picks the separator for a one-column table, by finding one with which it parses.

    The file shows no separator, and a spreadsheet quotes only the texts that contain the one it
    uses.
    """
    for separator in ",;":
        header = cells([lines[layout.skip - 1]], separator, layout.quote)
        with contextlib.suppress(InputError):
            parses(path, lines, other := layout._replace(separator=separator, header=header))
            return other
    return layout


def _example(row: Row, layout: Layout, path: Path) -> Example:
    found, (texts, label) = row.cells + [""] * layout.width, layout.places
    if (filled := width(found)) > (last := layout.width - 1) + 1:
        spaced = cells(row.source, layout.separator, layout.quote, trim=False)
        parts = (spaced if len(spaced) == len(row.cells) else found)[last + 1 : filled]
        found[last] = layout.separator.join([found[last], *parts])
    text = " ".join(found[i] for i in texts if found[i])
    return example(text, None if label is None else found[label], path, row.line)


def _has_rows(row: Row, layout: Layout, labels: set[str]) -> bool:
    """Whether a quoted field seems to hold several rows, as two stray quotes would cause."""
    if not row.source[1:]:
        return False
    parts = [line.split(layout.separator) for line in row.source if line.strip()]
    if (at := layout.places.label) is None:
        return min(map(len, parts)) >= layout.width
    at -= len(row.cells) * (at > layout.places.texts[0])  # The text may hold separators.
    return sum(normalise_label(p[at]) in labels for p in parts if len(p) >= len(row.cells)) > 1
