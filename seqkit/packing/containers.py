"""Converts Arrow, pandas and other containers to lists and NumPy. Missing numbers become NaN."""

import copy
import decimal
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from seqkit._base.arrays import PyTree
from seqkit._base.narrowing import unmasked

_EXACT = 2**53  # A float64 holds every integer up to this size.


def is_arrow(data: object) -> bool:
    return type(data).__module__.startswith("pyarrow") and hasattr(data, "__len__")


def is_missing(value: object) -> bool:
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")
        or (isinstance(value, float) and value != value)
    )


def decoded(column: Any) -> Any:
    """An Arrow array in plain encoding. ``to_numpy`` can lose the nulls of a dictionary array."""
    import pyarrow.compute  # The caller has an Arrow array, so pyarrow is installed.

    if isinstance(column.type, pyarrow.RunEndEncodedType):
        return decoded(pyarrow.compute.run_end_decode(column))
    if isinstance(column.type, pyarrow.DictionaryType):
        return decoded(column.dictionary.take(column.indices))
    return column


def as_array(column: Any) -> np.ndarray:
    """The column as a NumPy array. Values that are not numbers stay as they are, gaps included."""
    if is_arrow(column):
        parts = [_from_arrow(decoded(chunk)) for chunk in getattr(column, "chunks", [column])]
        column = np.concatenate([part for part in parts if len(part)] or parts or [np.zeros(0)])
    elif isinstance(column, list | tuple):
        # NumPy would turn numbers mixed with strings into strings, and round large integers.
        column = np.fromiter(column, object, len(column))
    array = np.asarray(column.to_numpy() if hasattr(column, "to_numpy") else unmasked(column))
    return as_numbers(array) if array.dtype == object else array


def as_numbers(objects: np.ndarray) -> np.ndarray:
    """Casts an array of objects to a numeric dtype if that changes no value."""
    values = objects.ravel().tolist()
    kinds = set(map(type, values))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        return objects
    if not kinds <= {int, float, bool}:
        values = [np.nan if is_missing(value) else _number(value) for value in values]
    try:
        numbers = np.array(values)
    except ValueError:
        return objects
    if numbers.dtype.kind == "f" and any(type(v) is int and abs(v) > _EXACT for v in values):
        numbers = np.array(values, np.uint64 if kinds == {int} and min(values) >= 0 else object)
    return (
        objects if numbers.dtype == object else numbers.reshape(objects.shape + numbers.shape[1:])
    )


def _number(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        return float(value)
    return as_array(value) if isinstance(value, list | np.ndarray) else value


def _from_arrow(array: Any) -> np.ndarray:
    if hasattr(array, "to_numpy_ndarray") and len(array) and not array.null_count:
        flat, kind = as_array(array.storage.flatten()), array.type
        axes = np.array(kind.permutation or range(len(kind.shape)), int)
        return flat.reshape(len(array), *kind.shape).transpose(0, *axes + 1)
    return getattr(array, "storage", array).to_numpy(zero_copy_only=False)


class ExampleCopier:
    """Copies examples out of one source, so that the source may reuse its buffers."""

    def __init__(self) -> None:
        self._columns: dict[tuple[Hashable, ...], list[Hashable]] = {}

    def __call__(self, item: Any, field: tuple[Hashable, ...] = ()) -> PyTree:
        if type(item) is np.ndarray and item.dtype != object:
            return item.copy()
        if isinstance(item, list):
            flat = not item or np.isscalar(item[0])
            return item.copy() if flat else [self(each, field) for each in item]
        if isinstance(item, tuple):
            parts = [self(each, (*field, i)) for i, each in enumerate(item)]
            return item._make(parts) if hasattr(item, "_make") else tuple(parts)
        if isinstance(item, Mapping):
            taken = copy.copy(item) if isinstance(item, dict) else {}
            taken.update({key: self(each, (*field, key)) for key, each in item.items()})
            return taken
        if is_missing(item) or np.isscalar(item):
            return item if np.isscalar(item) else None
        if hasattr(item, "columns"):
            return self._frame(item, field)
        fixed = isinstance(item, jax.Array) or (isinstance(item, np.memmap) and item.mode == "r")
        return (
            item
            if fixed or not (hasattr(item, "ndim") or hasattr(item, "to_numpy"))
            else (as_array(item).copy())
        )

    def _frame(self, frame: Any, field: tuple[Hashable, ...]) -> np.ndarray:
        """``[steps, columns]``, in the order of this field's first frame."""
        names = list(getattr(frame, "column_names", frame.columns))
        first = self._columns.setdefault(field, names)
        if names != first and (set(names) != set(first) or len(names) != len(set(first))):
            raise ValueError(
                f"A data frame has the columns {names}, but the first has {first}. "
                "Give them all the same ones."
            )
        if hasattr(frame, "iloc"):
            return as_array(frame if names == first else frame[first]).copy()
        return np.stack([as_array(frame[name]) for name in first], axis=1)
