"""Reads a table's columns as NumPy arrays of numbers, dates or durations, for ``sk.from_table``."""

import contextlib
import datetime
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqkit.packing.containers import as_array, is_arrow, is_missing
from seqkit.packing.sources import comes_from

_ENCODING = (
    " For integer codes, pass categories=[{!r}] when training, and that result's categories when "
    "predicting."
)
_KINDS: list[tuple[Any, str]] = [
    (datetime.date | np.datetime64, "datetime64[us]"),
    (datetime.timedelta | np.timedelta64, "timedelta64[us]"),
    (numbers.Number, "object"),
]


def native_columns(table: Any) -> Mapping[str, Any]:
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


def numpy_columns(table: Any, given: Mapping[str, Any], needed: list[str]) -> dict[str, np.ndarray]:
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


def category_ranks(name: str, column: Any, values: np.ndarray) -> np.ndarray | None:
    """Each row's category rank if the column has ordered categories, and otherwise None."""
    kind = column.type if is_arrow(column) else getattr(column, "dtype", None)
    if not (getattr(kind, "ordered", False) or type(kind).__name__ == "Enum"):
        return None
    require_no_missing(name, values)
    if is_arrow(column):
        codes = (column.combine_chunks() if hasattr(column, "chunks") else column).indices
    else:
        codes = (
            column.to_physical()
            if comes_from(column, "polars")
            else getattr(column, "cat", column).codes
        )
    return np.asarray(codes, np.int64)


def require_no_missing(name: str, column: np.ndarray) -> None:
    missing = (
        np.fromiter(map(is_missing, column), bool) if column.dtype == object else column != column
    )
    if missing.any():
        raise ValueError(
            f"Column {name!r} has no value in row {missing.argmax()}. Fill it in, or drop the row."
        )


def numeric(name: str, column: np.ndarray, orders: bool) -> np.ndarray:
    """The column as numbers or durations, or as dates if it ``orders`` the steps."""
    if orders:
        require_no_missing(name, column)
    if column.dtype.kind in "OU" and column.ndim == 1:
        column = _times(name, column.tolist(), orders)
    if column.dtype.kind not in "biufcm" + "M" * orders or (orders and column.ndim != 1):
        kind = "dates" if column.dtype.kind == "M" else f"values such as {column[:1].tolist()}"
        raise TypeError(f"Column {name!r} holds {kind}. Turn it into {_wanted(orders)}.")
    if orders:
        require_no_missing(name, column)
    if column.dtype.kind == "M":  # Months and years have no fixed number of seconds.
        return column.astype(np.promote_types(column.dtype, "datetime64[D]"), copy=False)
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
                + _ENCODING.format(name)
                * (isinstance(value, str) and not orders)
            )
    return np.array(found, dtype)
