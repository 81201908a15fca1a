"""``sk.from_table``: from a long-format table, with a row for each step, to sequences."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqkit.packing.categories import (
    categories_of,
    checked_categories,
    encoded,
    with_exact_integers,
)
from seqkit.packing.columns import (
    category_ranks,
    native_columns,
    numeric,
    numpy_columns,
    require_no_missing,
)
from seqkit.packing.containers import is_missing

Names = str | Sequence[str]


class _Pair(NamedTuple):
    keys: list[Hashable]
    sequences: list[dict[str, Any]]


class Grouped(_Pair):
    """What ``from_table`` returns: the pair ``(keys, sequences)``, with two more attributes.

    Attributes:
        keys: The sorted values of ``by``, as tuples if that is a list.
        sequences: For each key, a dict of an array for each column, or a scalar for a static one.
        categories: For each encoded column, the list of values that its codes index.
        first_dates: For each column of dates in ``order_by``, every sequence's earliest date, as a
            ``datetime64`` array. A date that had a time zone is in UTC.
    """

    categories: dict[str, list[Hashable]]
    first_dates: dict[str, np.ndarray]


def from_table(
    table: Any,
    *,
    by: Names,
    order_by: Names | None = None,
    static: Names | None = None,
    categories: Names | Mapping[str, Sequence[Hashable]] | None = None,
) -> Grouped:
    """Groups a table's rows into sequences, ready for ``pack``, ``batches`` and ``stream``.

    Args:
        table: From pandas, Polars, Arrow or Hugging Face, or a dict of columns. Its rows may be in
            any order.
        by: The column that says which sequence a row belongs to, or a list of them. It is left out
            of the sequences, unless ``static`` or ``categories`` names it.
        order_by: The column, or columns, that order the steps: numbers, dates, dates as ISO text,
            or ordered categories. Ties, and all steps if there is none, keep the table's order.
        static: Columns with one value in each sequence. ``batches`` and ``stream`` make an array
            ``[num_segments]`` of each.
        categories: Columns to turn into int32 codes. For training, pass their names: the sorted
            values get the codes from 1, and 0 stands for a missing or unseen one. For prediction,
            pass the ``categories`` of that result, so that the codes stay the same. In a dict of
            your own lists, a missing or unlisted value is an error unless the list has None.

    Returns:
        The pair ``(keys, sequences)``. Dates in ``order_by`` become seconds since the sequence's
        earliest date, and durations become seconds. A missing number becomes NaN. A missing key or
        order, and text or dates in any other column, are errors that name the column.

    Examples:
        >>> table = {"sensor": ["b", "a", "b"], "hour": [9, 1, 2], "heat": [0.5, 1.0, 2.0]}
        >>> keys, sequences = sk.from_table(table, by="sensor", order_by="hour")
        >>> keys, sequences[1]
        (['a', 'b'], {'hour': array([2, 9]), 'heat': array([2. , 0.5])})
        >>> sk.from_table(table, by="hour", categories="sensor").categories
        {'sensor': [None, 'a', 'b']}
    """
    by_names, order_names = _listed("by", by), _listed("order_by", order_by)
    static_names = _listed("static", static)
    coded_names = _listed(
        "categories", [*categories] if isinstance(categories, Mapping) else categories
    )
    given = native_columns(table)
    columns = numpy_columns(table, given, by_names + order_names + static_names + coded_names)
    static_names += [name for name in by_names if name in coded_names]
    if not by_names or not columns.keys() - by_names - set(static_names):
        raise ValueError(f"by is {by!r}. Name at least one column, and leave one for the steps.")
    coded = {name: with_exact_integers(given[name], columns[name]) for name in coded_names}
    known = {
        name: checked_categories(name, categories[name])
        if isinstance(categories, Mapping)
        else categories_of(name, coded[name])
        for name in coded
    }
    encodings = {name: encoded(name, coded[name], known[name]) for name in known}
    ranks = {
        n: r for n in order_names if (r := category_ranks(n, given[n], columns[n])) is not None
    }
    columns |= {
        n: r for n, r in ranks.items() if n not in by_names and columns[n].dtype.kind in "OU"
    }
    keys = [_coded(name, columns[name]) for name in by_names]
    times = {n: numeric(n, columns[n], True) for n in order_names if n not in by_names}
    order, starts = _grouped([codes for codes, _ in keys], [ranks.get(n, times[n]) for n in times])
    found = [values[codes[order[starts]]].tolist() for codes, values in keys]
    found = list(zip(*found, strict=True)) if _is_list(by) else found[0]

    result, ready = Grouped(found, [{} for _ in found]), times | encodings
    result.categories, result.first_dates = known, {}
    bounds = list(itertools.pairwise([*starts.tolist(), len(order)]))
    for name in (n for n in columns if n not in by_names or n in static_names):
        column = (ready[name] if name in ready else numeric(name, columns[name], False))[order]
        if column.dtype.kind == "M":
            result.first_dates[name] = np.minimum.reduceat(column, starts)
            column = column - np.repeat(result.first_dates[name], np.diff([*starts, len(order)]))
        if column.dtype.kind == "m":
            column = column / np.timedelta64(1, "s")
        if is_static := name in static_names:
            _require_static(name, column, starts, order)
        for sequence, (start, end) in zip(result.sequences, bounds, strict=True):
            sequence[name] = column[start] if is_static else column[start:end]
    return result


def _grouped(keys: list[np.ndarray], times: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of key and then of time, and where in that order each key starts."""
    order = None
    for column in reversed(keys + times):
        order = _sorted_by(column, order)
    assert order is not None
    changes = np.arange(len(order)) == 0
    for codes in keys:
        changes[1:] |= np.diff(codes[order]) != 0
    return order, np.flatnonzero(changes)


def _require_static(name: str, column: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> None:
    if column.ndim != 1:
        raise TypeError(f"Column {name!r} is static, but holds arrays. Give each entry a column.")
    missing = column != column
    changes = (column[1:] != column[:-1]) & ~(missing[1:] & missing[:-1])
    changes[starts[1:] - 1] = False
    if changes.any():
        first, second = rows[changes.argmax() :][:2]
        raise ValueError(
            f"Column {name!r} is static, but differs between rows {first} and {second} of one "
            "sequence. Give all of a sequence's rows one value, or leave it out of static."
        )


def _is_list(names: object) -> bool:
    return isinstance(names, list | tuple) or getattr(names, "ndim", 0) == 1


def _listed(argument: str, names: Any) -> list[str]:
    if not (_is_list(names) or isinstance(names, Hashable)):
        raise TypeError(f"{argument} is a {type(names).__name__}. Pass a name or a list of names.")
    return [] if names is None else list(names) if _is_list(names) else [names]


def _coded(name: str, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes that sort as the keys do, and the key that each code stands for."""
    if column.ndim != 1:
        raise TypeError(f"Column {name!r} holds arrays. Pass one that holds a key in each row.")
    if (
        column.dtype.kind in "iu"
        and len(column)
        and int(column.max()) - int(column.min()) < len(column)
    ):
        low = column.min()
        codes = (column - low).astype(f"u{column.itemsize}").astype(np.int64)
        return codes, np.arange(codes.max() + 1).astype(column.dtype) + low
    if column.dtype != object:
        require_no_missing(name, column)
        keys, codes = np.unique(column, return_inverse=True)
        # Nanoseconds would come out of tolist as integers.
        return codes, np.fromiter(keys, object) if keys.dtype.kind in "mM" else keys
    try:
        distinct = set(column)
        if any(map(is_missing, distinct)):
            require_no_missing(name, column)
        places = {key: i for i, key in enumerate(sorted(distinct))}
    except TypeError:
        raise TypeError(
            f"Column {name!r} mixes keys that cannot be sorted. Cast them alike."
        ) from None
    return np.fromiter(map(places.__getitem__, column), np.int64), np.fromiter(places, object)


def _sorted_by(column: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Stably sorts an existing order of the rows by this column."""
    values, places = column if order is None else column[order], np.arange(len(column))
    if not (values[1:] < values[:-1]).any():
        return places if order is None else order
    whole = values.view(np.int64) if values.dtype.kind in "mM" else values
    bits = len(values).bit_length()
    if whole.dtype.kind == "i" and int(whole.max()) - int(whole.min()) < 2 ** (63 - bits):
        # NumPy sorts numbers several times as fast as it computes an argsort.
        places = np.sort((whole.astype(np.int64) - whole.min()) << bits | places) & (2**bits - 1)
    else:
        places = np.argsort(values, kind="stable")
    return places if order is None else order[places]
