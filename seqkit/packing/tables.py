"""From a long table, with a row for each step, to sequences."""

import contextlib
import datetime
import decimal
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

Names = str | Sequence[str]


def from_table(
    table: Any, *, by: Names, order_by: Names | None = None
) -> tuple[list[Hashable], list[dict[str, np.ndarray]]]:
    """Groups a table's rows into sequences, ready for ``pack``, ``batches`` and ``stream``.

    Args:
        table: From pandas, Polars or Arrow, or a dict of columns. Its rows may be in any order.
        by: The column that says which sequence a row belongs to, or a list of them.
        order_by: The column, or columns, that order the steps: numbers, dates, or dates as ISO
            text. Ties, and all steps if there is none, keep the table's order.

    Returns:
        The keys, sorted, as tuples if ``by`` is a list. And for each, a dict of every column but
        ``by``. Dates in ``order_by`` become seconds since the sequence's earliest, and durations
        become seconds. A missing number becomes NaN. Any other missing value, text or date is an
        error that names its column.

    Examples:
        >>> table = {"sensor": ["b", "a", "b"], "hour": [9, 1, 2], "heat": [0.5, 1.0, 2.0]}
        >>> keys, sequences = sk.from_table(table, by="sensor", order_by="hour")
        >>> keys, sequences[1]
        (['a', 'b'], {'hour': array([2, 9]), 'heat': array([2. , 0.5])})
    """
    by_names, order_names = _listed(by), _listed(order_by)
    columns = _columns(table, by_names + order_names)
    if not by_names or not columns.keys() - by_names:
        raise ValueError(f"by is {by!r}. Name at least one column, and leave one for the steps.")
    keys = [_coded(name, columns[name]) for name in by_names]
    steps = {n: _numbers(n, a, n in order_names) for n, a in columns.items() if n not in by_names}

    order = None
    for column in reversed(
        [codes for codes, _ in keys] + [steps[n] for n in order_names if n in steps]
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


def _columns(table: Any, needed: list[str]) -> dict[str, np.ndarray]:
    if isinstance(table, Mapping):
        columns = {name: _array(column) for name, column in table.items()}
    else:
        import narwhals  # Not at the top, so that importing seqkit stays quick.

        frame = narwhals.from_native(table, eager_only=True, pass_through=True)
        if not isinstance(frame, narwhals.DataFrame):
            raise TypeError(
                f"table is a {type(table).__name__}. Pass a pandas, Polars or Arrow table, or a "
                "dict of columns. Collect a lazy one first."
            )
        columns = {column.name: column.to_numpy() for column in frame.iter_columns()}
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


def _array(column: Any) -> np.ndarray:
    """NumPy would spell out the numbers in a list that also holds text, NaN included."""
    if isinstance(column, list | tuple) and any(isinstance(v, str | list) for v in column):
        return np.fromiter(column, object, len(column))
    return np.asarray(column)


def _is_missing(value: object) -> bool:
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float) and value != value)
    )


def _require_whole(name: str, column: np.ndarray) -> None:
    missing = (
        np.fromiter(map(_is_missing, column), bool) if column.dtype == object else column != column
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
        _require_whole(name, column)
        keys, codes = np.unique(column, return_inverse=True)
        # Nanoseconds would come out of tolist as integers.
        return codes, np.fromiter(keys, object) if keys.dtype.kind in "mM" else keys
    try:
        distinct = set(column)
        if any(map(_is_missing, distinct)):
            _require_whole(name, column)
        places = {key: i for i, key in enumerate(sorted(distinct))}
    except TypeError:
        raise TypeError(
            f"Column {name!r} mixes keys that cannot be sorted. Cast them alike."
        ) from None
    return np.fromiter(map(places.__getitem__, column), np.int64), np.fromiter(places, object)


def _numbers(name: str, column: np.ndarray, orders: bool) -> np.ndarray:
    """The column as numbers or durations, or as dates if it ``orders`` the steps."""
    if orders:
        _require_whole(name, column)
    if column.dtype.kind in "OU":
        with contextlib.suppress(ValueError, TypeError):
            column = _parsed(column.tolist(), orders)
    if column.dtype.kind not in "biufcm" + "M" * orders or (orders and column.ndim != 1):
        kind = "dates" if column.dtype.kind == "M" else f"values such as {column[:1].tolist()}"
        wanted = "numbers or dates" if orders else "numbers, or leave it out"
        raise TypeError(f"Column {name!r} holds {kind}. Turn it into {wanted}.")
    if orders:
        _require_whole(name, column)
    return column


def _parsed(values: list[Any], orders: bool) -> np.ndarray:
    """What a library gave as Python objects, in a dtype of NumPy's."""
    first = next((value for value in values if not _is_missing(value)), np.nan)
    if isinstance(first, str) and not (orders and "-" in first[1:]):
        raise TypeError
    if isinstance(first, str | datetime.date):
        moments = (datetime.datetime.fromisoformat(v) if isinstance(v, str) else v for v in values)
        utc = (
            v.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(v, "tzinfo", None) else v
            for v in moments
        )
        return np.array(list(utc), "datetime64[us]")
    if isinstance(first, datetime.timedelta):
        return np.array(values, "timedelta64[us]")
    numbers = np.array([np.nan if _is_missing(value) else value for value in values])
    return numbers.astype(float) if isinstance(first, decimal.Decimal) else numbers


def _sorted_by(column: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Sorts an order of the rows again, stably."""
    values, places = column if order is None else column[order], np.arange(len(column))
    if not (values[1:] < values[:-1]).any():
        return places if order is None else order
    whole = values.view(np.int64) if values.dtype.kind in "mM" else values
    bits = len(values).bit_length()
    if whole.dtype.kind == "i" and int(whole.max()) - int(whole.min()) < 2 ** (63 - bits):
        # NumPy sorts numbers several times as fast as it finds their order.
        places = np.sort((whole.astype(np.int64) - whole.min()) << bits | places) & (2**bits - 1)
    else:
        places = np.argsort(values, kind="stable")
    return places if order is None else order[places]


def _in_seconds(column: np.ndarray, starts: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "M":
        earliest = np.minimum.reduceat(column, starts)
        column = column - np.repeat(earliest, np.diff(starts, append=len(column)))
    return column / np.timedelta64(1, "s") if column.dtype.kind == "m" else column
