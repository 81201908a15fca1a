"""``sk.from_table``: from a long-format table, with a row for each step, to sequences."""

import contextlib
import datetime
import itertools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from seqkit.packing.containers import as_array, is_arrow, is_missing
from seqkit.packing.sources import comes_from

Names = str | Sequence[str]
_KINDS: list[tuple[Any, str]] = [
    (datetime.date | np.datetime64, "datetime64[us]"),
    (datetime.timedelta | np.timedelta64, "timedelta64[us]"),
    (numbers.Number, "object"),
]


def from_table(
    table: Any, *, by: Names, order_by: Names | None = None
) -> tuple[list[Hashable], list[dict[str, np.ndarray]]]:
    """Groups a table's rows into sequences, ready for ``pack``, ``batches`` and ``stream``.

    Args:
        table: From pandas, Polars, Arrow or Hugging Face, or a dict of columns. Its rows may be in
            any order.
        by: The column that says which sequence a row belongs to, or a list of them.
        order_by: The column, or columns, that order the steps: numbers, dates, dates as ISO text,
            or ordered categories. Ties, and all steps if there is none, keep the table's order.

    Returns:
        The sorted keys, as tuples if ``by`` is a list, and for each key a dict of every column
        except ``by``. Dates in ``order_by`` become seconds since the sequence's earliest date, and
        durations become seconds. A missing number becomes NaN. A missing key or order, and text
        or dates in any other column, are errors that name the column.

    Examples:
        >>> table = {"sensor": ["b", "a", "b"], "hour": [9, 1, 2], "heat": [0.5, 1.0, 2.0]}
        >>> keys, sequences = sk.from_table(table, by="sensor", order_by="hour")
        >>> keys, sequences[1]
        (['a', 'b'], {'hour': array([2, 9]), 'heat': array([2. , 0.5])})
    """
    by_names, order_names = _listed(by), _listed(order_by)
    given = _given(table)
    columns = _columns(table, given, by_names + order_names)
    ranks = {n: r for n in order_names if (r := _ranks(n, given[n], columns[n])) is not None}
    columns |= {
        n: r for n, r in ranks.items() if n not in by_names and columns[n].dtype.kind in "OU"
    }
    if not by_names or not columns.keys() - by_names:
        raise ValueError(f"by is {by!r}. Name at least one column, and leave one for the steps.")
    keys = [_coded(name, columns[name]) for name in by_names]
    steps = {n: _numbers(n, a, n in order_names) for n, a in columns.items() if n not in by_names}

    order = None
    for column in reversed(
        [codes for codes, _ in keys] + [ranks.get(n, steps[n]) for n in order_names if n in steps]
    ):
        order = _sorted_by(column, order)
    assert order is not None
    changes = np.arange(len(order)) == 0
    for codes, _ in keys:
        changes[1:] |= np.diff(codes[order]) != 0
    starts = np.flatnonzero(changes)

    steps = {name: _in_seconds(column[order], starts) for name, column in steps.items()}
    found = [values[codes[order[starts]]].tolist() for codes, values in keys]
    bounds = itertools.pairwise([*starts.tolist(), len(order)])
    sequences = [{name: column[a:b] for name, column in steps.items()} for a, b in bounds]
    return list(zip(*found, strict=True)) if isinstance(by, list | tuple) else found[0], sequences


def _listed(names: Names | None) -> list[str]:
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]  # type: ignore[list-item]


def _given(table: Any) -> Mapping[str, Any]:
    """The table's columns by name, each in the type of the table's library."""
    if comes_from(table, "datasets") and hasattr(table, "num_columns") and hasattr(table, "format"):
        table = table.with_format("arrow", columns=table.format["columns"])[:]
    if isinstance(table, Mapping):
        return table
    if is_arrow(table) and hasattr(table, "column_names"):
        return dict(zip(table.column_names, table.columns, strict=True))
    import narwhals  # Not at the top, so that importing seqkit stays quick.

    frame = narwhals.from_native(table, eager_only=True, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame):
        raise TypeError(
            f"table is a {type(table).__name__}. Pass a pandas, Polars or Arrow table, or a "
            "dict of columns. Collect a lazy one first."
        )
    return {column.name: column.to_native() for column in frame.iter_columns()}


def _columns(table: Any, given: Mapping[str, Any], needed: list[str]) -> dict[str, np.ndarray]:
    columns = {name: as_array(column) for name, column in given.items()}
    for name in needed:
        if name not in columns:
            hint = " If it is the index, call reset_index." * hasattr(table, "reset_index")
            raise ValueError(f"table has no column {name!r}. Pass one of {list(columns)}.{hint}")
    if len({column.shape[:1] for column in columns.values()}) > 1 or any(
        not a.ndim for a in columns.values()
    ):
        shapes = {name: column.shape for name, column in columns.items()}
        raise ValueError(f"table has columns of shapes {shapes}. Give them all one length.")
    return columns


def _ranks(name: str, column: Any, values: np.ndarray) -> np.ndarray | None:
    """Each row's category rank if the column has ordered categories, and otherwise None."""
    kind = column.type if is_arrow(column) else getattr(column, "dtype", None)
    if not (getattr(kind, "ordered", False) or type(kind).__name__ == "Enum"):
        return None
    _require_no_missing(name, values)
    if is_arrow(column):
        codes = (column.combine_chunks() if hasattr(column, "chunks") else column).indices
    else:
        codes = (
            column.to_physical()
            if comes_from(column, "polars")
            else getattr(column, "cat", column).codes
        )
    return np.asarray(codes, np.int64)


def _require_no_missing(name: str, column: np.ndarray) -> None:
    missing = (
        np.fromiter(map(is_missing, column), bool) if column.dtype == object else column != column
    )
    if missing.any():
        raise ValueError(
            f"Column {name!r} has no value in row {missing.argmax()}. Fill it in, or drop the row."
        )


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
        _require_no_missing(name, column)
        keys, codes = np.unique(column, return_inverse=True)
        # Nanoseconds would come out of tolist as integers.
        return codes, np.fromiter(keys, object) if keys.dtype.kind in "mM" else keys
    try:
        distinct = set(column)
        if any(map(is_missing, distinct)):
            _require_no_missing(name, column)
        places = {key: i for i, key in enumerate(sorted(distinct))}
    except TypeError:
        raise TypeError(
            f"Column {name!r} mixes keys that cannot be sorted. Cast them alike."
        ) from None
    return np.fromiter(map(places.__getitem__, column), np.int64), np.fromiter(places, object)


def _numbers(name: str, column: np.ndarray, orders: bool) -> np.ndarray:
    """The column as numbers or durations, or as dates if it ``orders`` the steps."""
    if orders:
        _require_no_missing(name, column)
    if column.dtype.kind in "OU" and column.ndim == 1:
        column = _times(name, column.tolist(), orders)
    if column.dtype.kind not in "biufcm" + "M" * orders or (orders and column.ndim != 1):
        kind = "dates" if column.dtype.kind == "M" else f"values such as {column[:1].tolist()}"
        raise TypeError(f"Column {name!r} holds {kind}. Turn it into {_wanted(orders)}.")
    if orders:
        _require_no_missing(name, column)
    return column


def _wanted(orders: bool) -> str:
    return "numbers or dates" if orders else "numbers, or leave it out"


def _times(name: str, values: list[Any], orders: bool) -> np.ndarray:
    """Python objects as dates or durations. All must be of the same kind as the first."""

    def parsed(value: Any) -> Any:
        if isinstance(value, str) and orders and "-" in value[1:]:
            with contextlib.suppress(ValueError):
                value = datetime.datetime.fromisoformat(value)
        if getattr(value, "tzinfo", None):
            return value.astimezone(datetime.UTC).replace(tzinfo=None)
        return None if is_missing(value) else value

    found = list(map(parsed, values))
    first = next((value for value in found if value is not None), None)
    kinds, dtype = next((k for k in _KINDS if isinstance(first, k[0])), _KINDS[-1])
    for row, value in enumerate(found):
        if value is not None and not isinstance(value, kinds):
            raise TypeError(
                f"Column {name!r} holds values such as {[values[row]]}, in row {row}. "
                f"Turn it into {_wanted(orders)}, all of one kind."
            )
    return np.array(found, dtype)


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


def _in_seconds(column: np.ndarray, starts: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "M":
        earliest = np.minimum.reduceat(column, starts)
        column = column - np.repeat(earliest, np.diff(starts, append=len(column)))
    return column / np.timedelta64(1, "s") if column.dtype.kind == "m" else column
