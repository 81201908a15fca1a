"""Detects a table's separator, header and columns."""

import collections
import itertools
from pathlib import Path

from seqkit.recipes.errors import InputError, counted, warn
from seqkit.recipes.reading.columns import (
    ColumnIndices,
    Columns,
    is_numbering,
    is_usual,
    normalise_label,
)
from seqkit.recipes.reading.rows import Layout, cells, parses, quote_hint, width

_SEPARATORS, _MAX_TITLE_LINES = "\t,;|", 20


def find_layout(path: Path, lines: list[str], columns: Columns) -> Layout:
    filled = (n for n, line in enumerate(lines, 1) if line.strip(_SEPARATORS + ' \n"'))
    top = list(itertools.islice(filled, _MAX_TITLE_LINES)) or [1]
    separators = _by_regularity([lines[n - 1] for n in top], columns.quote)
    if found := _with_header(path, lines, top, columns):
        return found
    if found := _without_header(path, lines, top[0], columns, separators):
        return found
    cut = [(n, cells([lines[n - 1]], mark, columns.quote)) for n in top for mark in separators]
    line, names = min(cut, key=lambda pair: (width(pair[1]) < 2, pair[0]))
    more = "" if columns.labelled else " For a text on each line, name the file .txt."
    raise columns.missing(names, path, line, more + quote_hint(lines[line - 1], columns.quote))


def _by_regularity(sample: list[str], quote: str | None) -> list[str]:
    """Sorts the separators by how many lines each splits into the same number of fields.

    The real separator splits most lines alike, while punctuation inside the texts does not.
    """

    def regularity(separator: str) -> tuple[int, int]:
        widths = collections.Counter(len(cells([line], separator, quote)) for line in sample)
        return max(((count, size) for size, count in widths.items() if size > 1), default=(0, 0))

    return sorted(_SEPARATORS, key=regularity, reverse=True)


def _with_header(path: Path, lines: list[str], top: list[int], columns: Columns) -> Layout | None:
    """Finds the first line with the wanted column names that cannot be a row of data."""
    sought = columns.header != "no" and not columns.by_position
    for (k, n), separator in itertools.product(enumerate(top * sought), _SEPARATORS):
        names, *above = (cells([lines[i - 1]], separator, columns.quote) for i in (n, *top[:k]))
        plain = all(columns.given) or (width(names) > 1 and all(map(is_usual, filter(None, names))))
        set_apart = k and top[k - 1] < n - 1 and n + 1 in top
        clear = plain or set_apart or all(width(row) < width(names) for row in above)
        if clear and (places := columns.find(names, path, n)):
            if k:
                warn(f"is taken as the header, below {counted(k, 'line')} of title.", path, n)
            return Layout(separator, columns.quote, n, names, places.reach(width(names)), places)
    return None


def _without_header(
    path: Path, lines: list[str], first: int, columns: Columns, separators: list[str]
) -> Layout | None:
    """Uses the given column positions, or else expects two columns, one with repeating labels.

    ``separators`` has the likeliest first. Only that one's errors are raised, since an error from
    splitting at any other would give advice about a separator that the file does not use.
    """
    errors, found = {}, []
    for separator in _SEPARATORS if columns.by_position or columns.given == [None, None] else "":
        row = cells(lines[first - 1 :], separator, columns.quote)
        if separator == "\t" and "\n" in "".join(row):  # That quote may be text.
            row = max(row, cells([lines[first - 1]], separator, "none"), key=len)
        places = columns.find(row, path, first) if columns.by_position else ColumnIndices([1], 0)
        if not places or not (columns.by_position or width(row) == 2):
            continue
        skip = first - (columns.header != "yes")
        layout = Layout(separator, columns.quote, skip, [], places.reach(width(row)), places)
        try:
            rows = [other.cells for other in parses(path, lines, layout)[0] if width(other.cells)]
        except InputError as error:
            errors[separator] = error
            continue
        values = [[normalise_label(other[k]) for other in rows] for k in range(layout.width)]
        if columns.by_position:
            found.append((layout, row, [] if places.label is None else values[places.label]))
        elif (at := _label_column(values)) is not None:
            return layout._replace(places=ColumnIndices([1 - at], at))
    if found:  # Take the fewest distinct labels: a wrong separator joins text to the labels.
        layout, row, labels = min(found, key=lambda option: len(set(option[2])))
        headed = columns.header == "yes" if columns.header else _is_header(row, labels, path, first)
        return layout._replace(skip=first, header=row) if headed else layout
    if separators[0] in errors:
        raise errors[separators[0]]
    return None


def _label_column(values: list[list[str]]) -> int | None:
    """Returns which of two columns clearly holds labels, provided the first row is an example."""
    few, many = sorted(values, key=lambda column: len(set(column)))
    clear = few and 2 * len(set(few)) <= len(set(many)) and few[0] in few[1:]
    return values.index(few) if clear else None


def _is_header(row: list[str], labels: list[str], path: Path, line: int) -> bool:
    if is_numbering(row):
        return True
    if any(normalise_label(cell).isdecimal() for cell in row) or (
        labels and labels[0] in labels[1:]
    ):
        return False
    if any(map(is_usual, labels[:1] or row)):
        return True
    raise InputError("could be a header or an example. Pass --header yes or no.", path, line)
