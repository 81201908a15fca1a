"""Plans the batches of ``sk.stream(too_long="split")``, where long sequences span batches."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from seqkit._base.arrays import PyTree
from seqkit.packing.placement import MOST_DEFERRED, Rows
from seqkit.packing.sequences import Example, is_sequence, map_fields


class Piece(NamedTuple):
    """The part of an example that one batch holds: ``length`` steps from ``offset``."""

    index: int  # type: ignore[assignment]  # The name shadows tuple.index.
    example: Example
    total: int
    id: int
    row: int
    offset: int
    length: int

    @property
    def last(self) -> bool:
        return self.offset + self.length == self.total

    def steps(self) -> Example:
        cut = slice(self.offset, self.offset + self.length)
        return map_fields(lambda field: field[cut] if is_sequence(field) else field, self.example)


def require_one_size(rows: PyTree, time: PyTree) -> None:
    if isinstance(rows, Mapping | list | tuple) or isinstance(time, Mapping | list | tuple):
        raise ValueError(
            'too_long="split" cuts all fields at the same steps, and takes no nested ones. '
            "Pass one number for rows, and one for time."
        )


def length_of(index: int, example: Example) -> int:
    lengths: set[int] = set()
    map_fields(lambda field: lengths.add(len(field)) if is_sequence(field) else None, example)
    if len(lengths) != 1:
        problem = f"fields of lengths {sorted(lengths)}" if lengths else "no sequence"
        raise ValueError(
            f'examples[{index}] has {problem}, but too_long="split" cuts all fields at the same '
            "steps. Give them one length, with text as token ids."
        )
    return lengths.pop()


def into_batches(
    items: Iterator[tuple[int, Example]], rows: int, time: int, capacity: int
) -> Iterator[list[Piece]]:
    """Like ``placement.into_batches``, but a long sequence takes the rest of the emptiest row.

    Each row therefore has at most one unfinished sequence, which starts that row in the next batch.
    """
    waiting: collections.deque[tuple[int, Example, int]] = collections.deque()
    measured = ((i, example, length_of(i, example)) for i, example in items)
    pieces: list[Piece] = []
    while True:
        pieces = [_next(piece, time) for piece in pieces if not piece.last]
        state, deferred = Rows(rows, time), list[tuple[int, Example, int]]()
        for piece in pieces:
            state.open(piece.row, piece.length)
        for free in sorted(set(range(capacity)) - {piece.id for piece in pieces}):
            while len(deferred) < MOST_DEFERRED and (
                item := waiting.popleft() if waiting else next(measured, None)
            ):
                length = item[2] if item[2] <= time else state.most_free or time
                if placed := state.place([length]):
                    pieces.append(Piece(*item, free, placed[0], 0, length))
                    break
                deferred.append(item)
            else:
                break
        waiting.extendleft(reversed(deferred))
        if not pieces:
            return
        yield pieces


def _next(piece: Piece, time: int) -> Piece:
    offset = piece.offset + piece.length
    return piece._replace(offset=offset, length=min(piece.total - offset, time))
