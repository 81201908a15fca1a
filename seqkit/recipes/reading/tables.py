"""Labelled texts from CSV and TSV files, as people and spreadsheets save them."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import files
from seqkit.recipes.reading.columns import Columns, Example, example, plain_label

_SEPARATORS = "\t,;|"
_MOST_TITLE_LINES = 20


class _Layout(NamedTuple):
    separator: str
    skip: int
    """The lines before the data: any title, and the header."""
    header: list[str]
    text: int
    label: int


class _Row(NamedTuple):
    line: int
    fields: list[str]


def read_table(path: Path, lines: list[str], columns: Columns) -> list[Example]:
    if not any(line.strip() for line in lines):
        return []
    _allow_long_fields()
    layout = _from_header(path, lines, columns) or _from_content(path, lines, columns)
    rows = _rows(path, lines, layout)
    examples = [example(row[layout.text], row[layout.label], path, line) for line, row in rows]
    _refuse_swallowed_rows(examples, layout)
    return examples


def read_column(path: Path, lines: list[str], columns: Columns) -> list[str]:
    """The texts of a table that need have no labels."""
    if not any(line.strip() for line in lines):
        return []
    _allow_long_fields()
    layout = _from_header(path, lines, columns)
    if layout is None:
        number, first = next(_top(lines), (1, ""))
        error = columns.missing(_widest(first), path, number)
        raise InputError(f"{error} For a text on each line, name the file .txt.")
    if len(layout.header) == 1:
        # One column does not show its separator, and a spreadsheet quotes only the one it uses.
        for separator in ",;":
            header = _cells(lines[layout.skip - 1], separator)
            with contextlib.suppress(InputError):
                rows = _rows(path, lines, layout._replace(separator=separator, header=header))
                return [fields[layout.text] for _, fields in rows]
    return [fields[layout.text] for _, fields in _rows(path, lines, layout)]


def _allow_long_fields() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE))


def _widest(line: str) -> list[str]:
    return max((_cells(line, separator) for separator in _SEPARATORS), key=len)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _top(lines: list[str]) -> Iterator[tuple[int, str]]:
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(_SEPARATORS + ' \n"'))
    return itertools.islice(filled, _MOST_TITLE_LINES)


def _from_header(path: Path, lines: list[str], columns: Columns) -> _Layout | None:
    for (number, line), separator in itertools.product(_top(lines), _SEPARATORS):
        names = _cells(line, separator)
        if found := columns.find(names, path, number):
            return _Layout(separator, number, names, *found)
    return None


def _from_content(path: Path, lines: list[str], columns: Columns) -> _Layout:
    """A file with no header has two columns, and the label is the one whose values repeat."""
    number, first = next(_top(lines), (1, ""))
    faults = []
    for separator in _SEPARATORS if columns == Columns() else "":
        if len(_cells(first, separator)) != 2:
            continue
        layout = _Layout(separator, number - 1, ["", ""], 0, 1)
        try:
            rows = [row.fields for row in _rows(path, lines, layout)]
        except InputError as fault:
            faults.append(fault)
            continue
        values = [[plain_label(row[k]) for row in rows] for k in (0, 1)]
        label = min((0, 1), key=lambda k: len(set(values[k])))
        clear = 2 * len(set(values[label])) <= len(set(values[1 - label]))
        if clear and values[label].count(values[label][0]) > 1:
            return layout._replace(text=1 - label, label=label)
    raise faults[0] if faults else columns.missing(_widest(first), path, number)


def _rows(path: Path, lines: list[str], layout: _Layout) -> list[_Row]:
    """Splits the data into fields, deciding for the whole file whether quotes are special.

    They are in CSV. Some programs quote TSV and others do not, so there a quote is taken as
    text if every line is a whole row without it, and it would otherwise break or join lines.
    """
    readings: list[list[_Row]] = []
    faults: list[tuple[int, str]] = []
    for quoting in [True, False] if layout.separator == "\t" else [True]:
        try:
            readings.append(list(_split(lines, layout, quoting)))
        except csv.Error as fault:
            faults.append(fault.args)
    if not readings:
        line, problem = max(faults, key=lambda fault: fault[0])
        raise InputError(problem, path, line)
    return max(readings, key=len)


def _split(lines: list[str], layout: _Layout, quoting: bool) -> Iterator[_Row]:
    """Yields the rows that hold data. Raises ``csv.Error(line, problem)`` at a broken one."""
    reader = csv.reader(
        (line.lstrip("\ufeff") for line in lines[layout.skip :]),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    width = len(layout.header)
    needed = max(layout.text, layout.label, *(i for i, n in enumerate(layout.header) if n)) + 1
    while True:
        line = layout.skip + reader.line_num + 1
        try:
            fields = next(reader, None)
        except csv.Error:
            problem = "a quoted field does not end properly. Close it, and double any quote inside."
            raise csv.Error(line, problem) from None
        if fields is None:
            return
        if not "".join(fields).strip() or fields == layout.header:
            continue
        if len(fields) < needed or "".join(fields[needed:]).strip():
            remedy = f"Quote a text that holds {layout.separator!r} or a line break."
            raise csv.Error(line, f"has {len(fields)} fields, not {width}. {remedy}")
        yield _Row(line, fields)


def _refuse_swallowed_rows(examples: list[Example], layout: _Layout) -> None:
    """Two stray quotes make one valid field of all the rows between them."""
    labels = {item.label for item in examples}
    for item in examples:
        # The line that holds the row's own label is not whole within the text.
        parts = item.text.split("\n")
        for part in parts[1:] if layout.label < layout.text else parts[:-1]:
            fields = part.split(layout.separator)
            at = layout.label if layout.label < layout.text else layout.label - len(layout.header)
            if len(fields) > max(1, at, -at - 1) and plain_label(fields[at]) in labels:
                raise InputError(
                    f"a quote opens here and takes in the row {quoted(part)}. Close or double it.",
                    item.path,
                    item.line,
                )
