"""Examples from Arrow's columns, as NumPy views. Arrow itself is never imported."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqkit.packing.sequences import Example

_Reader = Callable[[int, int], Any]
"""From a range of a column's entries to an array of them, or a list if their lengths differ."""


def is_arrow(data: object) -> bool:
    return type(data).__module__.startswith("pyarrow") and hasattr(data, "__len__")


class ArrowExamples(Sequence[Example]):
    """A column's entries, or a table's rows as dicts."""

    def __init__(self, data: Any) -> None:
        self._size, self._is_table = len(data), hasattr(data, "column_names")
        columns = (
            zip(data.column_names, data.columns, strict=True) if self._is_table else [("", data)]
        )
        self._columns = {name: _Column(name, column) for name, column in columns}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, i: Any) -> Example:
        if not 0 <= i < self._size:
            raise IndexError(i)
        row = {name: column.entry(i) for name, column in self._columns.items()}
        return row if self._is_table else row[""]


class _Column:
    def __init__(self, name: str, column: Any) -> None:
        chunks = getattr(column, "chunks", [column])
        self._starts = [0, *itertools.accumulate(map(len, chunks))]
        label = f"Column {name!r}" if name else "The column"
        self._reader = functools.cache(lambda k: _reader(label, chunks[k]))

    def entry(self, i: int) -> Example:
        k = bisect.bisect_right(self._starts, i) - 1
        return self._reader(k)(i - self._starts[k], i - self._starts[k] + 1)[0]


def _reader(label: str, array: Any) -> _Reader:
    array = getattr(array, "storage", array)
    if array.null_count:
        raise ValueError(f"{label} has missing values. Fill them in, or drop those rows.")
    if not hasattr(array, "value_lengths"):
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.kind not in "biuf" and len(values):
            raise TypeError(
                f"{label} holds {array.type}. Pass numbers or lists of them, with text as token "
                "ids, and leave other columns out."
            )
        return lambda start, stop: values[start:stop]
    inner = _reader(label, array.flatten())
    offsets = np.append(0, np.cumsum(array.value_lengths().to_numpy(), dtype=np.int64))

    def read(start: int, stop: int) -> Any:
        bounds = offsets[start : stop + 1].tolist()
        flat, pairs = inner(bounds[0], bounds[-1]), list(itertools.pairwise(bounds))
        if isinstance(flat, np.ndarray) and len({end - begin for begin, end in pairs}) == 1:
            return flat.reshape(len(pairs), bounds[1] - bounds[0], *flat.shape[1:])
        return [flat[begin - bounds[0] : end - bounds[0]] for begin, end in pairs]

    return read
