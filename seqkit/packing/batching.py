"""``sk.batches``: packs a data set of known size into an epoch of batches of one shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, common_dtype
from seqkit.packing import sources
from seqkit.packing.fields import Fields, Sizes, Template, plan_for, usual_capacity
from seqkit.packing.placement import Lane, Plan
from seqkit.packing.sequences import Example, Numbered, ranges
from seqkit.packing.shards import Shards

T = TypeVar("T")


class Epoch(Iterator[T], Generic[T]):
    """An iterator whose ``len`` is the number of batches left.

    ``batches`` and ``chunks`` return one. It builds each batch on demand.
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
        sequences: The examples. For a data set from Hugging Face, Arrow, Grain or PyTorch, or for
            memory-mapped arrays, only the lengths are kept, and each batch is read on demand.
        rows: The rows of a batch. A dict or tuple gives each field its own. A list makes a field
            nested, with a size for each level, outermost first.
        time: The slots in a row, in the same form as ``rows``.
        num_segments: The most examples in a batch. The default is enough for nearly any
            shuffled batch, and depends on the lengths but not on the seed.
        seed: Shuffles the examples. Without it they keep roughly their original order.
        too_long: "error", "truncate" to keep the first ``time`` steps of a longer sequence, or
            "keep_last" to keep the last. ``stream`` can also split it across batches.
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
    sources.require_examples("sequences", sequences)
    sizes, shards = Sizes(rows, time, too_long), Shards.of(num_shards, process_index, process_count)
    source = sources.indexed(sequences) if sources.is_stored(sequences) else None
    data: _Stored | Fields
    if source is None:
        examples = sources.listed("sequences", sequences)
        data, count = Fields("sequences[{}]", examples, sizes), len(examples)
    else:
        data = _Stored(source, sizes)
        count = len(data.places)
    if num_segments is None:
        num_segments = usual_capacity(data.lanes, count)
    capacity = checks.integer("num_segments", num_segments)
    order = np.arange(count)
    if seed is not None:
        np.random.default_rng(checks.integer("seed", seed, minimum=0)).shuffle(order)
    plan = plan_for(data.lanes, order, capacity, shards)

    def make(step: int) -> tuple[PyTree, np.ndarray]:
        group = np.array(plan.batches[step], np.int64)
        return data.batch(group, np.arange(len(group)), plan, capacity, shards)

    return Epoch(len(plan.batches), make)


class _Stored:
    """Like ``Fields``, but keeps only the lengths, and reads each batch's examples again."""

    def __init__(self, source: sources.Indexed, sizes: Sizes) -> None:
        self._source, self._sizes, self._template = source, sizes, Template("sequences")
        if source.size >= 2**31:
            raise ValueError(f"sequences has {source.size:,} examples. Use sk.stream for so many.")
        places, lanes, dtypes = [np.zeros(0, np.int64)], [], []
        for start in range(0, source.size, sources.READ_SIZE):
            chosen = list(range(start, min(start + sources.READ_SIZE, source.size)))
            if found := source.take(chosen):
                places.append(np.array(list(found)))
                fields = Fields(Numbered("sequences", places[-1]), [*found.values()], sizes)
                lanes.append(fields.lanes)
                dtypes.append(fields.dtypes())
        self._dtypes = [common_dtype(*set(each)) for each in zip(*dtypes, strict=False)]
        self.places = np.concatenate(places)
        self.lanes = [_joined(parts) for parts in zip(*lanes, strict=True)]

    def batch(
        self, group: np.ndarray, ids: np.ndarray, plan: Plan, capacity: int, shards: Shards
    ) -> tuple[PyTree, np.ndarray]:
        places, rows = self.places[group], []
        examples = [*self._source.take(places.tolist()).values()]
        fields = Fields(Numbered("sequences", places), examples, self._sizes)
        fields.widen(self._dtypes)
        for lane, reread, placed in zip(self.lanes, fields.lanes, plan.rows, strict=True):
            members = ranges(lane.offsets[group], lane.offsets[group + 1] - lane.offsets[group])
            if not np.array_equal(lane.lengths[members], reread.lengths):
                raise ValueError(
                    "An example of sequences had another length when it was read again, as with a "
                    "random crop. Use sk.stream, which reads each once."
                )
            rows.append(placed[members])
        local = Plan([], rows, plan.parts[group])
        data, index = fields.batch(np.arange(len(group)), ids, local, capacity, shards)
        return self._template.conformed(data), np.where(index < 0, -1, group[index]).astype(
            np.int32
        )


def _joined(parts: Sequence[Lane]) -> Lane:
    counts = np.concatenate([np.diff(part.offsets) for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    offsets = np.append(0, np.cumsum(counts))
    return parts[0]._replace(name="sequences[{}]", lengths=lengths, offsets=offsets)
