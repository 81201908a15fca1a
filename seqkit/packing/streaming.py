"""``sk.stream``: packs many examples from any iterable into batches, in bounded memory.

For one long sequence, such as a whole corpus of tokens, see ``chunking``.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree
from seqkit.packing import sources, splitting
from seqkit.packing.fields import Fields, Sizes, Template, plan_for, usual_capacity
from seqkit.packing.placement import Lane, Plan
from seqkit.packing.sequences import TOO_LONG, Example, Numbered, count_steps
from seqkit.packing.shards import Shards

_Items = list[tuple[int, Example]]


class Batch(NamedTuple):
    """What ``stream`` yields. Every field except ``data`` has the shape ``[num_segments]``.

    Attributes:
        data: The batch, in the form that ``batches`` yields.
        index: For each id, its example's index in the data set, or -1 if the id is unused.
        offset: How many of the example's steps were in earlier batches.
        last: Whether the example ends in this batch. False for an unused id.
    """

    data: PyTree
    index: np.ndarray  # type: ignore[assignment]  # The name shadows tuple.index.
    offset: np.ndarray
    last: np.ndarray


def stream(
    examples: Iterable[Example],
    *,
    rows: PyTree,
    time: PyTree,
    num_segments: int | None = None,
    seed: int | None = None,
    too_long: str = "error",
    buffer: int = 64,
    skip: int = 0,
    num_shards: int | None = None,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[Batch]:
    """Packs examples as they come, into batches of one shape, with every example exactly once.

    Arguments that are not listed are as in ``batches``.

    Args:
        examples: Any iterable, an endless one too, or a data set that has ``__getitem__``.
        num_segments: The default is estimated from the examples of the first buffer.
        seed: Shuffles a list or a data set globally, and an iterator within each buffer. The same
            seed gives the same batches.
        too_long: "error", "truncate", "keep_last", or "split" to continue a longer sequence in the
            next batch, under the same id and in the same shard. Its fields must then have one
            length, and scalar fields are repeated with every piece.
        buffer: How many batches' worth of examples to hold at once.
        skip: Skips this many batches, to resume a run. Their examples are still read.

    Examples:
        >>> shape = {"rows": 1, "time": 3, "num_segments": 2}
        >>> for batch in sk.stream([[1, 2, 3, 4, 5], [6]], **shape, too_long="split"):
        ...     print(batch.data.values, batch.index, batch.offset, batch.last)
        [[1 2 3]] [ 0 -1] [0 0] [False False]
        [[4 5 6]] [0 1] [3 0] [ True  True]
    """
    sources.require_examples("examples", examples)
    checks.choice("too_long", too_long, (*TOO_LONG, "split"))
    seed = None if seed is None else checks.integer("seed", seed, minimum=0)
    capacity = None if num_segments is None else checks.integer("num_segments", num_segments)
    shards = Shards.of(num_shards, process_index, process_count)
    sizes, skip = Sizes(rows, time, too_long), checks.integer("skip", skip, minimum=0)
    if too_long == "split":
        splitting.require_one_size(rows, time)
    limit = checks.integer("buffer", buffer) * sizes.slots
    planner = _plan_split_examples if too_long == "split" else _plan_whole_examples
    return _build_batches(planner(_buffers(examples, limit, seed), sizes, capacity, shards), skip)


def _build_batches(planned: Iterator[Callable[[], Batch]], skip: int) -> Iterator[Batch]:
    template = Template("examples")
    for number, make in enumerate(planned):
        if number == 0 or number >= skip:  # The first batch fixes the dtypes.
            batch = make()
            batch = batch._replace(data=template.conformed(batch.data))
            yield from [batch] * (number >= skip)


def _buffers(examples: Iterable[Example], limit: int, seed: int | None) -> Iterator[_Items]:
    """Groups of numbered examples, each of about ``limit`` steps."""
    items, rng = sources.numbered(examples, seed), np.random.default_rng(seed)
    while True:
        group, steps = [], 0
        for item in items:
            group.append(item)
            if (steps := steps + max(count_steps(item[1]), 1)) >= limit:
                break
        if not group:
            return
        yield group if seed is None else [group[i] for i in rng.permutation(len(group))]


def _plan_whole_examples(
    buffers: Iterator[_Items], sizes: Sizes, capacity: int | None, shards: Shards
) -> Iterator[Callable[[], Batch]]:
    """Plans each buffer like an epoch. Its last, partial batch is carried into the next buffer."""

    def make(fields: Fields, plan: Plan, group: list[int], index: np.ndarray, size: int) -> Batch:
        data, local = fields.batch(np.array(group), np.arange(len(group)), plan, size, shards)
        return Batch(
            data, np.where(local < 0, -1, index[local]), np.zeros(local.shape, np.int64), local >= 0
        )

    left: _Items = []
    for buffer in itertools.chain(buffers, [[]]):
        if not (items := left + buffer):
            return
        index = np.array([i for i, _ in items], np.int64)
        fields = Fields(Numbered("examples", index), [example for _, example in items], sizes)
        capacity = capacity or usual_capacity(fields.lanes)
        plan = plan_for(fields.lanes, np.arange(len(items)), capacity, shards)
        left = [items[i] for i in plan.batches.pop()] if buffer else []
        for group in plan.batches:
            yield functools.partial(make, fields, plan, group, index, capacity)


def _plan_split_examples(
    buffers: Iterator[_Items], sizes: Sizes, capacity: int | None, shards: Shards
) -> Iterator[Callable[[], Batch]]:
    """Plans batches in which a sequence that is longer than a row is split across batches."""

    def make(pieces: list[splitting.Piece], size: int) -> Batch:
        ids, rows, index, offset, last = (
            np.array([getattr(piece, name) for piece in pieces])
            for name in ("id", "row", "index", "offset", "last")
        )
        fields = Fields(
            Numbered("examples", index),
            [p.steps() for p in pieces],
            sizes._replace(too_long="error"),
        )
        parts, rows = np.divmod(rows, shards.rows_each(sizes.rows))
        plan = Plan([], [rows] * len(fields.lanes), parts)
        data, local = fields.batch(np.arange(len(pieces)), ids, plan, size, shards)
        used = local >= 0
        return Batch(
            data, np.where(used, index[local], -1), used * offset[local], used & last[local]
        )

    if (first := next(buffers, None)) is None:
        return
    if capacity is None:
        lengths = np.array([splitting.length_of(*item) for item in first]).clip(max=sizes.time)
        capacity = usual_capacity(
            [Lane("", sizes.rows, sizes.time, lengths, np.arange(len(first) + 1))]
        )
    items = itertools.chain(first, itertools.chain.from_iterable(buffers))
    del first
    for pieces in splitting.into_batches(items, sizes.rows, sizes.time, capacity):
        yield functools.partial(make, pieces, capacity)
