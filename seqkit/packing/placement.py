"""Bin packing: decides from the lengths which row each sequence goes into."""

import bisect
import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seqkit.packing.sequences import Name


class Rows:
    """Rows being filled by best fit: each sequence goes where it leaves the fewest free slots."""

    def __init__(self, rows: int, time: int) -> None:
        # Rows are grouped by their free slots, so the cost of placing does not grow with rows.
        self._free_sizes = [time] if rows else []
        self._rows_with = collections.defaultdict(list, {time: list(range(rows))[::-1]})
        self._moves: list[tuple[int, int]] = []

    def place(self, lengths: Iterable[int]) -> list[int] | None:
        """Returns a row for each sequence. If any does not fit, places none and returns None."""
        self._moves, rows = [], []
        for length in lengths:
            if length == 0:
                rows.append(0)
                continue
            at = bisect.bisect_left(self._free_sizes, length)
            if at == len(self._free_sizes):
                self.undo()
                return None
            move = self._free_sizes[at], self._free_sizes[at] - length
            self._moves.append(move)
            rows.append(self._move(*move))
        return rows

    @property
    def most_free(self) -> int:
        return self._free_sizes[-1]

    def open(self, row: int, length: int) -> None:
        """Puts a sequence at the start of a certain row, which must be empty."""
        empty = self._rows_with[self.most_free]
        empty.append(empty.pop(empty.index(row)))
        self._move(self.most_free, self.most_free - length)

    def undo(self) -> None:
        """Takes back the last ``place``."""
        while self._moves:
            before, after = self._moves.pop()
            self._move(after, before)

    def _move(self, before: int, after: int) -> int:
        source, target = self._rows_with[before], self._rows_with[after]
        if not target:
            bisect.insort(self._free_sizes, after)
        target.append(source.pop())
        if not source:
            del self._free_sizes[bisect.bisect_left(self._free_sizes, before)]
        return target[-1]


def best_fit(lengths: np.ndarray, time: int) -> np.ndarray:
    """A row for each sequence: best fit in input order or longest first, if that saves rows."""
    attempts = []
    for order in (np.arange(len(lengths)), np.argsort(-lengths, kind="stable")):
        rows = np.zeros(len(lengths), np.int64)
        rows[order] = Rows(len(lengths), time).place(lengths[order].tolist()) or []
        attempts.append(rows)
    return min(attempts, key=lambda rows: rows.max(initial=0))


def least_loaded(lengths: np.ndarray, count: int) -> np.ndarray:
    """``count`` rows, with each sequence, longest first, going to the emptiest."""
    if len(lengths) <= count:
        return np.arange(len(lengths))
    rows = np.zeros(len(lengths), np.int64)
    heap = [(0, row) for row in range(count)]
    for i in np.argsort(-lengths, kind="stable").tolist():
        used, rows[i] = heap[0]
        heapq.heapreplace(heap, (used + int(lengths[i]), heap[0][1]))
    return rows


class Lane(NamedTuple):
    """One ``[rows, time]`` array of a batch, and the lengths that each example puts into it.

    A batch has one lane for each level of each field that is a sequence.
    """

    name: Name
    rows: int
    time: int
    lengths: np.ndarray
    """The length of every sequence, example after example."""
    offsets: np.ndarray
    """Example ``i`` owns the sequences from ``offsets[i]`` up to ``offsets[i + 1]``."""


MOST_DEFERRED = 32


class Plan(NamedTuple):
    batches: list[list[int]]
    """The examples of each batch."""
    rows: list[np.ndarray]
    """For each lane, the row of every sequence."""
    parts: np.ndarray
    """For each example, the part of its batch that holds it."""


def into_batches(lanes: Sequence[Lane], order: np.ndarray, capacity: int, parts: int = 1) -> Plan:
    """Groups examples into batches that fit every lane, in roughly the order given.

    An example that does not fit is deferred, and starts the next batch. A batch is closed once
    ``MOST_DEFERRED`` examples have been deferred, which fills its gaps with short examples and
    still takes linear time. A batch has ``parts`` copies of every lane, and an example lies wholly
    within one copy.
    """
    tables = [(k.lengths.tolist(), k.offsets.tolist(), [0] * len(k.lengths)) for k in lanes]
    part_of = np.zeros(len(order), np.int64)

    def fits(example: int, state: list[Rows], first: bool) -> bool:
        for k, (lengths, offsets, placed) in enumerate(tables):
            start, end = offsets[example], offsets[example + 1]
            if (rows := state[k].place(lengths[start:end])) is None:
                if first:
                    raise _too_large(lanes[k], example, lengths[start:end], parts)
                for earlier in state[:k]:
                    earlier.undo()
                return False
            placed[start:end] = rows
        return True

    waiting, batches = collections.deque(order.tolist()), []
    while waiting:
        states = [[Rows(lane.rows, lane.time) for lane in lanes] for _ in range(parts)]
        batch: list[int] = []
        deferred: list[int] = []
        while waiting and len(batch) < capacity and len(deferred) < MOST_DEFERRED:
            example = waiting.popleft()
            for part, state in enumerate(states):
                if fits(example, state, first=not batch):
                    batch.append(example)
                    part_of[example] = part
                    break
            else:
                deferred.append(example)
        waiting.extendleft(reversed(deferred))
        batches.append(batch)
    return Plan(batches, [np.array(placed, np.int64) for _, _, placed in tables], part_of)


def _too_large(lane: Lane, example: int, lengths: list[int], parts: int) -> ValueError:
    needed = max(Rows(len(lengths), lane.time).place(lengths) or [0]) + 1
    return ValueError(
        f"{lane.name.format(example)} holds {len(lengths)} sequences of {sum(lengths)} steps in "
        f"all, which do not fit {lane.rows} rows of time={lane.time} at that level. "
        f"Pass {needed * parts} rows or more for it."
    )
