"""Reads examples from Arrow columns, as zero-copy NumPy views."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqkit.packing.containers import as_array, decoded
from seqkit.packing.sequences import Example

_Reader = Callable[[int, int], Any]
"""Reads a range of a column's entries as an array, or as a list if their lengths differ."""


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
    array = decoded(array)
    if not hasattr(array, "to_numpy_ndarray") or array.null_count:
        array = getattr(array, "storage", array)
    if not hasattr(array, "value_lengths"):
        values = as_array(array)
        if values.dtype.kind not in "biuf" and len(values):
            raise TypeError(
                f"{label} holds {array.type}. Pass numbers or lists of them, with text as token "
                "ids, and leave other columns out."
            )
        if array.null_count:
            # Only entries with a null become floats, however the column is cut into chunks.
            return lambda start, stop: as_array(array[start:stop])
        return lambda start, stop: values[start:stop]
    inner = _reader(label, array.flatten())
    lengths = array.value_lengths().fill_null(0).to_numpy()
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    missing = array.is_null().to_numpy(zero_copy_only=False)

    def read(start: int, stop: int) -> Any:
        bounds = offsets[start : stop + 1].tolist()
        flat, pairs = inner(bounds[0], bounds[-1]), list(itertools.pairwise(bounds))
        even = len({end - begin for begin, end in pairs}) == 1 and not missing[start:stop].any()
        if isinstance(flat, np.ndarray) and even:
            return flat.reshape(len(pairs), bounds[1] - bounds[0], *flat.shape[1:])
        found = (flat[begin - bounds[0] : end - bounds[0]] for begin, end in pairs)
        return [None if gap else each for gap, each in zip(missing[start:stop], found, strict=True)]

    return read
