"""Turns a table's text and categorical columns into integer codes, for ``sk.from_table``."""

import itertools
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from seqkit.packing.containers import is_missing


def with_exact_integers(native: Any, column: np.ndarray) -> np.ndarray:
    """``column``, with the integers of ``native`` where a gap has made them floats.

    Floats would merge large ids, such as hashes.
    """
    if column.dtype.kind != "f" or column.ndim != 1 or not np.isnan(column).any():
        return column
    pairs = zip(_python_values(native), column.tolist(), strict=True)
    return np.array([exact if isinstance(exact, int) else value for exact, value in pairs], object)


def categories_of(name: str, column: np.ndarray) -> list[Hashable]:
    """None, and then the column's distinct values in sorted order.

    A categorical dtype's own codes are ignored, since they differ from table to table.
    """
    return [None, *sorted(_distinct(f"Column {name!r}", _values(name, column)))]


def checked_categories(name: str, given: Any) -> list[Hashable]:
    """A user's categories as a list of Python values, with None for a missing one."""
    label = f"categories[{name!r}]"
    if isinstance(given, str | set | frozenset | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{label} is a {type(given).__name__}. Pass a list, in the codes' order.")
    known = [None if is_missing(value) else value for value in _python_values(given)]
    if len(_distinct(label, known)) + (None in known) != len(known):
        raise ValueError(f"{label} has a value more than once. List each category once.")
    return known


def encoded(name: str, column: np.ndarray, known: list[Hashable]) -> np.ndarray:
    """Each value's index in ``known``. A missing or unlisted value gets the index of None."""
    values, places = _values(name, column), {value: i for i, value in enumerate(known)}
    _distinct(f"Column {name!r}, with categories[{name!r}],", itertools.chain(values, known))
    other = itertools.repeat(places.get(None, -1))
    codes = np.fromiter(map(places.get, values, other), np.int32, len(values))
    if (codes < 0).any():
        row = int(codes.argmin())
        raise ValueError(
            f"Column {name!r} holds {values[row]!r} in row {row}, which is not in its categories. "
            "Add it, or add None to stand for every missing or unlisted value."
        )
    return codes


def _values(name: str, column: np.ndarray) -> list[Any]:
    if column.ndim != 1 or column.dtype.kind in "mM":
        raise TypeError(f"Column {name!r} holds arrays or times. Categories are text or numbers.")
    return column.tolist()


def _python_values(values: Any) -> Iterable[Any]:
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    return map(_plain, values.astype(object) if hasattr(values, "isna") else values)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _distinct(label: str, values: Iterable[Any]) -> set[Any]:
    """The values that are not missing. They must be all text or all numbers."""
    try:
        found = {value for value in map(_plain, set(values)) if not is_missing(value)}
    except TypeError:
        raise TypeError(f"{label} holds lists. Categories are text or numbers.") from None
    if not any(all(isinstance(v, kind) for v in found) for kind in (str, bytes, numbers.Real)):
        kinds = " and ".join(sorted({type(value).__name__ for value in found}))
        raise TypeError(f"{label} holds {kinds}. Make the categories all text or all numbers.")
    return found
