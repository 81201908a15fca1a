"""Stores examples field by field on the host, and builds batches from a placement plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, Structure
from seqkit._base.narrowing import narrowed
from seqkit._base.summary import summary
from seqkit.packing.containers import as_array
from seqkit.packing.levels import members, per_level, read_levels
from seqkit.packing.placement import Lane, Plan, into_batches
from seqkit.packing.sequences import Example, Name, has_fields, is_sequence, split_fields
from seqkit.packing.shards import Shards
from seqkit.ragged import Ragged, assemble


class Sizes(NamedTuple):
    """The arguments of ``batches`` and ``stream`` that say how examples are read."""

    rows: PyTree
    time: PyTree
    too_long: str

    @property
    def slots(self) -> int:
        """An estimate of the number of slots in the largest array of a batch."""
        rows, time = (
            max(checks.integer(name, size) for size in jax.tree.leaves(sizes) or [sizes])
            for name, sizes in (("rows", self.rows), ("time", self.time))
        )
        return rows * time


class Fields:
    """Examples, stored field by field. Each level of each sequence field has one ``Lane``."""

    def __init__(self, name: Name, examples: Sequence[Example], sizes: Sizes) -> None:
        self._fields, self._structure = _fields(name, examples, *sizes)
        self.lanes = [lane for field in self._fields for lane in field.lanes]

    def dtypes(self) -> list[np.dtype]:
        """The dtype of each array. An empty array reports bool, which promotes to any other."""
        arrays = jax.tree.leaves([field.values for field in self._fields])
        return [array.dtype if array.size else np.dtype(bool) for array in arrays]

    def widen(self, dtypes: Sequence[np.dtype]) -> None:
        """Casts integers to floats where other examples have floats, as after a missing value."""
        wanted = iter(dtypes)

        def widened(name: str, array: np.ndarray) -> np.ndarray:
            dtype = jax.dtypes.canonicalize_dtype(next(wanted))
            if dtype.kind != "f" or array.dtype.kind not in "biu":
                return array
            return narrowed(name, array.astype(np.float64), 1).astype(dtype)

        for field in self._fields:
            field.values = jax.tree.map(functools.partial(widened, field.name), field.values)

    def batch(
        self, group: np.ndarray, ids: np.ndarray, plan: Plan, capacity: int, shards: Shards
    ) -> tuple[PyTree, np.ndarray]:
        """Gives example ``group[k]`` the id ``ids[k]``. Returns the data, and each id's example."""

        def make(shard: int) -> tuple[PyTree, np.ndarray]:
            in_shard = plan.parts[group] == shard
            share = _ShardExamples(
                group[in_shard], ids[in_shard], capacity, iter(plan.rows), shards
            )
            index = np.full(capacity, -1, np.int32)
            index[share.ids] = share.examples
            return self._structure.unflatten([field.make(share) for field in self._fields]), index

        return shards.collect(make)


class Template:
    """Gives batches that were read separately the dtypes and the shapes of the first."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: PyTree = None

    def conformed(self, data: PyTree) -> PyTree:
        if self._first is None:
            self._first = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), data)

        def is_batch(node: object) -> bool:
            return isinstance(node, Ragged)

        def node(path: jax.tree_util.KeyPath, like: PyTree, new: PyTree) -> PyTree:
            if is_batch(new) and (new.segment_ids < 0).all():  # Empty lists have no type.
                zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like.values)
                return assemble(zeros, new.segment_ids, new.segment_mask)
            return jax.tree.map(functools.partial(self._cast, path), like, new)

        try:
            jax.tree.map(lambda *_: None, self._first, data, is_leaf=is_batch)
        except ValueError:
            raise ValueError(
                f"{self._name} has other fields than at first. Give every example the same."
            ) from None
        return jax.tree.map_with_path(node, self._first, data, is_leaf=is_batch)

    def _cast(self, path: jax.tree_util.KeyPath, like: np.ndarray, new: np.ndarray) -> np.ndarray:
        if (like.shape, like.dtype) == (new.shape, new.dtype):
            return new
        with np.errstate(invalid="ignore"):
            cast = new.astype(like.dtype)
        if like.shape != new.shape or not np.array_equal(cast, new, equal_nan=True):
            raise ValueError(
                f"{self._name}[:]{jax.tree_util.keystr(path)} made batches of {summary(like)} at "
                f"first, and now of {summary(new)}. Give every example one dtype and step shape."
            )
        return cast


def plan_for(lanes: Sequence[Lane], order: np.ndarray, capacity: int, shards: Shards) -> Plan:
    """A plan in which each part is a shard, and rows are numbered within their shard."""
    if len(lanes) != 1:
        divided = [lane._replace(rows=shards.rows_each(lane.rows)) for lane in lanes]
        return into_batches(divided, order, capacity, shards.total)
    # One lane is planned whole and then cut, so a batch is the same on any number of devices.
    plan = into_batches(lanes, order, capacity)
    parts, rows = np.divmod(plan.rows[0], shards.rows_each(lanes[0].rows))
    return Plan(plan.batches, [rows], parts)


class _ShardExamples(NamedTuple):
    """The examples of one shard of one batch."""

    examples: np.ndarray
    ids: np.ndarray
    capacity: int
    rows: Iterator[np.ndarray]
    """The plan's rows, one array for each lane."""
    shards: Shards


class _ScalarField:
    """A field that is one scalar in each example."""

    lanes: Sequence[Lane] = ()

    def __init__(self, name: Name, column: Sequence[Example]) -> None:
        self.name = name.format(":")
        self.values = checks.array(self.name, as_array(column))

    def make(self, share: _ShardExamples) -> PyTree:
        result = np.zeros(share.capacity, self.values.dtype)
        result[share.ids] = self.values[share.examples]
        return result


class _SequenceField:
    """A field that is a sequence in each example, nested or not. Each level is a lane."""

    def __init__(
        self, name: Name, column: Sequence[Example], rows: PyTree, time: PyTree, too_long: str
    ):
        self.name, self._nested = name.format(":"), isinstance(time, list | tuple)
        times = [checks.integer("time", size) for size in (time if self._nested else [time])]
        counts = [checks.integer("rows", size) for size in per_level("rows", rows, len(times))]
        self._levels = [level.data for level in read_levels(name, column, times, too_long)]
        self.values = self._levels[-1].values
        self.lanes, offsets = [], np.arange(len(column) + 1)
        for level, count, width in zip(self._levels, counts, times, strict=True):
            self.lanes.append(Lane(name, count, width, level.lengths, offsets))
            offsets = np.append(0, np.cumsum(level.lengths))[offsets]

    def make(self, share: _ShardExamples) -> PyTree:
        result, chosen, ids, capacity = [], share.examples, share.ids, share.capacity
        for level, lane in zip(self._levels, self.lanes, strict=True):
            shape, rows = (share.shards.rows_each(lane.rows), lane.time), next(share.rows)[chosen]
            if level is self._levels[-1]:
                steps = level._replace(values=self.values)
                result.append(steps.lay_out(chosen, rows, shape, capacity, ids))
            else:
                local = level.renumbered(chosen)
                result.append(local.lay_out(np.arange(len(chosen)), rows, shape, capacity, ids))
                chosen, capacity = members(level, chosen), shape[0] * shape[1]
                ids = np.arange(len(chosen))
        return tuple(result) if self._nested else result[0]


def _fields(
    name: Name, examples: Sequence[Example], rows: PyTree, time: PyTree, too_long: str
) -> tuple[list[_ScalarField | _SequenceField], Structure]:
    if not examples:
        return [], None
    if not has_fields(examples):
        return [_SequenceField(name, examples, rows, time, too_long)], jax.tree.structure(0)
    names, columns, structure = split_fields(name, examples)
    fields: list[_ScalarField | _SequenceField] = []
    for field, column in zip(names, columns, strict=True):
        first = next((item for item in column if item is not None), None)
        if not is_sequence(first) and not isinstance(first, Mapping):
            fields.append(_ScalarField(field, column))
            continue
        field_rows = _size_for_field("rows", rows, field.key, len(columns))
        field_time = _size_for_field("time", time, field.key, len(columns))
        fields.append(_SequenceField(field, column, field_rows, field_time, too_long))
    return fields, structure


def _size_for_field(name: str, sizes: PyTree, key: Hashable, count: int) -> PyTree:
    """One field's entry in ``rows`` or ``time``."""
    if isinstance(sizes, Mapping) and key in sizes:
        return sizes[key]
    if isinstance(sizes, tuple) and isinstance(key, int) and len(sizes) == count:
        return sizes[key]
    if isinstance(sizes, Mapping | tuple):
        raise ValueError(
            f"{name} is {sizes}, which does not match the examples at field {key!r}. "
            "Pass one size for all fields, or a dict or tuple shaped like an example."
        )
    return sizes


def usual_capacity(lanes: Sequence[Lane], count: int | None = None) -> int:
    """The mean number of examples that fill a batch, plus four standard deviations.

    With no ``count``, the lanes are only a sample, and later examples may be shorter.
    """
    limits = [] if count is None else [count]
    for lane in lanes:
        steps = np.diff(np.append(0, np.cumsum(lane.lengths))[lane.offsets])
        slots, mean = lane.rows * lane.time, steps.mean()
        typical = slots / max(mean, 1)
        spread = math.sqrt(typical) * steps.std() / max(mean, 1)
        limits.append(math.ceil(typical + 4 * spread) + lane.rows)
        limits.append(slots // max(1 if count is None else steps.min(), 1))
    if not limits:
        raise ValueError("The examples hold no sequence. Give each a list or an array of steps.")
    return max(1, int(min(limits)))
