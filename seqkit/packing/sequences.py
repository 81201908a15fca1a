"""Stores many sequences end to end on the host, and lays them out as a ``Ragged``."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, Structure, is_concrete
from seqkit._base.narrowing import narrowed
from seqkit.packing.containers import as_numbers
from seqkit.ragged import Ragged, assemble

Example: TypeAlias = PyTree
"""A list or an array of steps, a number, or a dict or tuple of those."""

TOO_LONG = ("error", "truncate", "keep_last")


class Name(Protocol):
    """Formats a sequence's name for error messages, as the string ``"sequences[{}]"`` does."""

    def format(self, i: int | str, /) -> str: ...


@dataclasses.dataclass(frozen=True)
class Field:
    """The name of one field of every example."""

    parent: Name
    key: Hashable

    def format(self, i: int | str) -> str:
        return f"{self.parent.format(i)}[{self.key!r}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Numbered:
    """Names a subset of the examples by their indices in the whole data set."""

    name: str
    places: np.ndarray

    def format(self, i: int | str, /) -> str:
        return f"{self.name}[{i if isinstance(i, str) else self.places[i]}]"


class Sequences(NamedTuple):
    """Sequence ``i`` is ``values[starts[i] : starts[i] + lengths[i]]``, in every leaf."""

    values: PyTree
    starts: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def end_to_end(values: PyTree, lengths: np.ndarray) -> Sequences:
        return Sequences(values, np.cumsum(lengths) - lengths, lengths)

    @staticmethod
    def read(name: Name, sequences: Sequence[Example]) -> Sequences:
        """Joins lists or arrays ``[steps, ...]``, or dicts or tuples of equally long ones."""
        if not has_fields(sequences):
            lengths = lengths_of(name, sequences)
            return Sequences.end_to_end(_joined(name, sequences, lengths), lengths)
        labels, columns, structure = split_fields(name, sequences)
        fields = list(map(Sequences.read, labels, columns))
        for label, field in zip(labels, fields, strict=True):
            if (uneven := field.lengths != fields[0].lengths).any():
                i = int(np.argmax(uneven))
                raise ValueError(
                    f"{label.format(i)} has {field.lengths[i]} steps, but {labels[0].format(i)} "
                    f"has {fields[0].lengths[i]}. Pack fields of different lengths separately."
                )
        return fields[0]._replace(values=structure.unflatten([f.values for f in fields]))

    def limited(self, name: Name, time: int | None, too_long: str) -> Sequences:
        """Refuses sequences longer than ``time``, or crops them if asked to."""
        checks.choice("too_long", too_long, TOO_LONG)
        if time is None:
            return self
        if too_long == "error" and (self.lengths > time).any():
            i = int(np.argmax(self.lengths > time))
            raise ValueError(
                f"{name.format(i)} has {self.lengths[i]} steps, but a row holds time={time}. "
                f'Pass time={self.lengths.max()} or more, or crop it with too_long="truncate" or '
                '"keep_last". sk.stream also has too_long="split".'
            )
        kept = np.minimum(self.lengths, time)
        skipped = self.lengths - kept if too_long == "keep_last" else 0
        return self._replace(starts=self.starts + skipped, lengths=kept)

    def renumbered(self, chosen: np.ndarray) -> Sequences:
        """An outer level: the chosen sequences' lengths, with the values 0, 1, 2 and so on."""
        lengths = self.lengths[chosen]
        return Sequences.end_to_end(np.arange(lengths.sum(), dtype=np.int32), lengths)

    def lay_out(
        self,
        chosen: np.ndarray,
        rows: np.ndarray,
        shape: tuple[int, int],
        num_segments: int,
        ids: np.ndarray | None = None,
    ) -> Ragged:
        """A batch of NumPy arrays with sequence ``chosen[k]`` in row ``rows[k]``.

        Its id is ``ids[k]``, or by default ``k``.
        """
        ids = np.arange(len(chosen)) if ids is None else ids
        order = np.argsort(rows, kind="stable")
        lengths, rows = self.lengths[chosen][order], rows[order]
        before = np.cumsum(lengths) - lengths
        first_slots = rows * shape[1] + before - before[np.searchsorted(rows, rows)]
        slots, steps = ranges(first_slots, lengths), ranges(self.starts[chosen][order], lengths)

        def spread(source: np.ndarray, fill: int) -> np.ndarray:
            result = np.full((shape[0] * shape[1], *source.shape[1:]), fill, source.dtype)
            result[slots] = source
            return result.reshape(*shape, *source.shape[1:])

        return assemble(
            jax.tree.map(lambda leaf: spread(leaf[steps], 0), self.values),
            spread(np.repeat(ids[order], lengths).astype(np.int32), -1),
            np.bincount(ids, minlength=num_segments) > 0,
        )


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of ``range(start, start + length)``, joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def has_fields(examples: Sequence[Example]) -> bool:
    """Whether the examples are dicts, or tuples that hold sequences rather than numbers."""
    first = examples[0] if len(examples) else None
    if isinstance(first, tuple):
        return any(map(is_sequence, first))
    return isinstance(first, Mapping)


def is_sequence(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def map_fields(function: Callable[[Example], Example], example: Example) -> Example:
    """Applies a function to each sequence or number of one example, and keeps its form."""
    return jax.tree.map(function, example, is_leaf=lambda node: not has_fields([node]))


def count_steps(example: Example) -> int:
    """The length of the example's longest field."""
    if has_fields([example]):
        return max(
            map(count_steps, example.values() if isinstance(example, Mapping) else example),
            default=0,
        )
    return len(example) if is_sequence(example) else 0


def split_fields(
    name: Name, examples: Sequence[Example]
) -> tuple[list[Field], list[Sequence[Example]], Structure]:
    """Each field's name and its column of values, and the examples' tree structure."""
    first = examples[0]
    structure: Structure
    paths, structure = jax.tree.flatten_with_path(first, is_leaf=lambda node: node is not first)
    flat = []
    for i, example in enumerate(examples):
        try:
            flat.append(structure.flatten_up_to(example))
        except ValueError:
            raise ValueError(
                f"{name.format(i)} does not have the fields of {name.format(0)}, {structure}. "
                "Give every example the same fields."
            ) from None
    names = [Field(name, getattr(path[0], "key", i)) for i, (path, _) in enumerate(paths)]
    return names, list(zip(*flat, strict=True)), structure


def lengths_of(name: Name, sequences: Sequence[Example]) -> np.ndarray:
    for i, sequence in enumerate(sequences):
        if not is_sequence(sequence):
            is_static = isinstance(name, Field) and isinstance(sequence, numbers.Number | np.bool_)
            raise TypeError(
                f"{name.format(i)} is a {type(sequence).__name__}, not a sequence. "
                "Pass a list or array of steps, with text as token ids."
                + " For a field that is one number in every example, use sk.batches."
                * is_static
            )
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def _joined(name: Name, sequences: Sequence[Example], lengths: np.ndarray) -> np.ndarray:
    """One array of all steps. Empty sequences affect its dtype only if all are empty."""
    full = list(itertools.compress(sequences, lengths.tolist()))
    if not full:
        typed = (np.asarray(s) for s in sequences if hasattr(s, "dtype"))
        return checks.array(name.format(":"), max(typed, key=np.ndim, default=np.zeros(0)))
    try:
        if all(isinstance(sequence, list) for sequence in full):
            values = np.array(list(itertools.chain.from_iterable(full)))
        else:
            values = np.concatenate(full)
    except (ValueError, TypeError):
        values = np.array(None)
    values = as_numbers(values) if values.dtype == object and values.ndim else values
    if values.dtype.kind in "OSU":
        raise _fault(name, sequences)
    return narrowed(name.format(":"), values, 1)


def _fault(name: Name, sequences: Sequence[Example]) -> Exception:
    """The error for the first sequence that cannot be joined to the others."""
    step = None
    for i, sequence in enumerate(sequences):
        if not is_concrete(sequence):
            return TypeError(
                f"{name.format(i)} is traced, but packing runs on the host. Pack before jit, "
                "or use Ragged.from_padded, Ragged.from_offsets or with_values."
            )
        try:
            values = np.asarray(sequence)
            values = as_numbers(values) if values.dtype == object else values
        except ValueError:
            return _uneven(name, i)
        if values.dtype == object and any(map(is_sequence, values.ravel())):
            return _uneven(name, i)
        if values.dtype.kind in "OSU":
            return TypeError(f"{name.format(i)} holds {values.dtype}. Pass numbers or token ids.")
        if len(values) and values.shape[1:] != (step := values.shape[1:] if step is None else step):
            return ValueError(
                f"{name.format(i)} has steps of shape {values.shape[1:]}, but those before it "
                f"have {step}. Give every step the same shape."
            )
    return TypeError(f"{name.format(':')} mixes dtypes that have no common one. Cast them alike.")


def _uneven(name: Name, i: int) -> ValueError:
    return ValueError(
        f"{name.format(i)} has steps of different shapes. For sequences of sequences, "
        "use sk.pack_nested, or give sk.batches a rows and a time for each level."
    )
