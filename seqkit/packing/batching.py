"""From a data set to an epoch of batches that all have one shape."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, Structure
from seqkit.packing.levels import members, per_level, read_levels
from seqkit.packing.placement import Lane, Plan, into_batches
from seqkit.packing.sequences import Example, Name, has_fields, is_sequence, listed, split_fields
from seqkit.packing.shards import Shards

T = TypeVar("T")


class Epoch(Iterator[T], Generic[T]):
    """What ``batches`` and ``chunks`` return: an iterator whose ``len`` is how many are left.

    It makes each batch on demand.
    """

    def __init__(self, count: int, make: Callable[[int], T]) -> None:
        self._count, self._make, self._next = count, make, 0

    def __len__(self) -> int:
        return self._count - self._next

    def __next__(self) -> T:
        if not len(self):
            raise StopIteration
        self._next += 1
        return self._make(self._next - 1)


def batches(
    sequences: Iterable[Example],
    *,
    rows: PyTree,
    time: PyTree,
    num_segments: int | None = None,
    seed: int | None = None,
    too_long: str = "error",
    num_shards: int | None = None,
    process_index: int = 0,
    process_count: int = 1,
) -> Epoch[tuple[PyTree, np.ndarray]]:
    """Packs a data set into batches of one shape, on the host, with every example exactly once.

    An example is a sequence, or a dict or tuple of fields. Fields are packed independently under
    the same ids, and a field that is one number becomes an array ``[num_segments]``.

    Args:
        sequences: The examples.
        rows: The rows of a batch. A dict or tuple gives each field its own. A list makes a field
            nested, with a size for each level, outermost first.
        time: The slots in a row, in the same form as ``rows``.
        num_segments: The most examples in a batch. The default leaves room for nearly any
            shuffled batch, and depends on the lengths but not on the seed.
        seed: Shuffles the examples. Without it they come in about their own order.
        too_long: "error", or "truncate" to keep the first ``time`` steps of a longer sequence.
        num_shards: Divides each batch's rows among this many devices, counted over all processes.
            Every array gets a leading axis over this process's shards. An example lies wholly in
            one shard, and its id is unused in the others.
        process_index: Which process this is. All must pass the same examples and seed.
        process_count: How many processes share the batches. All take the same number of steps.

    Returns:
        An iterator, with a length, of pairs ``(batch, index)``. The batch is a ``Ragged`` of NumPy
        arrays, or for nested data a tuple of them, or a dict or tuple of those like an example.
        ``index[i]`` is the example that has id ``i``, or -1 where the id is unused.

    Examples:
        >>> labels = np.array([10, 11, 12])
        >>> for x, index in sk.batches([[1, 2, 3], [4, 5], [6]], rows=1, time=4):
        ...     print(x.values, labels[index][x.segment_mask])
        [[1 2 3 6]] [10 12]
        [[4 5 0 0]] [11]
    """
    examples = listed("sequences", sequences)
    fields, structure = _fields(examples, rows, time, too_long)
    lanes = [lane for field in fields for lane in field.lanes]
    if num_segments is None:
        num_segments = _capacity(lanes, len(examples))
    capacity = checks.integer("num_segments", num_segments)
    order = np.arange(len(examples))
    if seed is not None:
        np.random.default_rng(checks.integer("seed", seed, minimum=0)).shuffle(order)
    shards = Shards.of(num_shards, process_index, process_count)
    plan = _plan(lanes, order, capacity, shards)

    def make(step: int, shard: int) -> tuple[PyTree, np.ndarray]:
        group = np.array(plan.batches[step], np.int64)
        ids = np.flatnonzero(plan.parts[group] == shard)
        share = _Share(group[ids], ids, capacity, iter(plan.rows), shards)
        index = np.full(capacity, -1, np.int32)
        index[ids] = share.examples
        return structure.unflatten([field.make(share) for field in fields]), index

    return Epoch(len(plan.batches), lambda step: shards.collect(functools.partial(make, step)))


def _plan(lanes: Sequence[Lane], order: np.ndarray, capacity: int, shards: Shards) -> Plan:
    """A plan whose parts are shards, and whose rows count within a shard."""
    if len(lanes) != 1:
        divided = [lane._replace(rows=shards.rows_each(lane.rows)) for lane in lanes]
        return into_batches(divided, order, capacity, shards.total)
    # One lane is planned whole and then cut, so a batch is the same on any number of devices.
    plan = into_batches(lanes, order, capacity)
    parts, rows = np.divmod(plan.rows[0], shards.rows_each(lanes[0].rows))
    return Plan(plan.batches, [rows], parts)


class _Share(NamedTuple):
    """The examples of one shard of one batch."""

    examples: np.ndarray
    ids: np.ndarray
    capacity: int
    rows: Iterator[np.ndarray]
    """The plan's rows, for each lane in turn."""
    shards: Shards


class _Numbers:
    """A field that is one number in each example."""

    lanes: Sequence[Lane] = ()

    def __init__(self, name: Name, column: Sequence[Example]) -> None:
        self._values = checks.array(name.format(":"), column)

    def make(self, share: _Share) -> PyTree:
        result = np.zeros(share.capacity, self._values.dtype)
        result[share.ids] = self._values[share.examples]
        return result


class _Levels:
    """A field that is a sequence in each example, nested or not. Each level is a lane."""

    def __init__(
        self, name: Name, column: Sequence[Example], rows: PyTree, time: PyTree, too_long: str
    ):
        self._nested = isinstance(time, list | tuple)
        times = [checks.integer("time", size) for size in (time if self._nested else [time])]
        counts = [checks.integer("rows", size) for size in per_level("rows", rows, len(times))]
        self._levels = [level.data for level in read_levels(name, column, times, too_long)]
        self.lanes, offsets = [], np.arange(len(column) + 1)
        for level, count, width in zip(self._levels, counts, times, strict=True):
            self.lanes.append(Lane(name, count, width, level.lengths, offsets))
            offsets = np.append(0, np.cumsum(level.lengths))[offsets]

    def make(self, share: _Share) -> PyTree:
        result, chosen, ids, capacity = [], share.examples, share.ids, share.capacity
        for level, lane in zip(self._levels, self.lanes, strict=True):
            shape, rows = (share.shards.rows_each(lane.rows), lane.time), next(share.rows)[chosen]
            if level is self._levels[-1]:
                result.append(level.lay_out(chosen, rows, shape, capacity, ids))
            else:
                local = level.renumbered(chosen)
                result.append(local.lay_out(np.arange(len(chosen)), rows, shape, capacity, ids))
                chosen, capacity = members(level, chosen), shape[0] * shape[1]
                ids = np.arange(len(chosen))
        return tuple(result) if self._nested else result[0]


def _fields(
    examples: Sequence[Example], rows: PyTree, time: PyTree, too_long: str
) -> tuple[list[_Numbers | _Levels], Structure]:
    if not examples:
        return [], None
    if not has_fields(examples):
        return [_Levels("sequences[{}]", examples, rows, time, too_long)], jax.tree.structure(0)
    names, columns, structure = split_fields("sequences[{}]", examples)
    fields: list[_Numbers | _Levels] = []
    for name, column in zip(names, columns, strict=True):
        if not is_sequence(column[0]) and not isinstance(column[0], Mapping):
            fields.append(_Numbers(name, column))
            continue
        own_rows = _own("rows", rows, name.key, len(columns))
        own_time = _own("time", time, name.key, len(columns))
        fields.append(_Levels(name, column, own_rows, own_time, too_long))
    return fields, structure


def _own(name: str, sizes: PyTree, key: Hashable, count: int) -> PyTree:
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


def _capacity(lanes: Sequence[Lane], count: int) -> int:
    """The mean number of examples that fill a batch, plus four standard deviations."""
    limits = [count]
    for lane in lanes:
        steps = np.diff(np.append(0, np.cumsum(lane.lengths))[lane.offsets])
        slots, mean = lane.rows * lane.time, steps.mean()
        typical = slots / max(mean, 1)
        spread = math.sqrt(typical) * steps.std() / max(mean, 1)
        limits += [math.ceil(typical + 4 * spread) + lane.rows, slots // max(steps.min(), 1)]
    return max(1, int(min(limits)))
