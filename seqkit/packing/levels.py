"""Nested sequences on the host: one ``Sequences`` a level, outermost first."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqkit._base.arrays import PyTree
from seqkit.packing.sequences import Example, Name, Sequences, lengths_of, ranges


class Level(NamedTuple):
    """The sequences at one depth. An outer level's values index the next level's sequences."""

    name: Name
    data: Sequences


@dataclasses.dataclass(frozen=True)
class _Within:
    """Names a member by its place in its parent: ``sequences[2][0]``."""

    parent: Name
    counts: np.ndarray

    def format(self, i: int | str, /) -> str:
        if isinstance(i, str):
            return f"{self.parent.format(i)}[{i}]"
        ends = np.cumsum(self.counts)
        owner = int(np.searchsorted(ends, i, side="right"))
        return f"{self.parent.format(owner)}[{i - ends[owner] + self.counts[owner]}]"


def read_levels(
    name: Name, sequences: Sequence[Example], times: Sequence[int | None], too_long: str
) -> list[Level]:
    """Reads one level for each entry of ``times``, which limits its lengths unless it is None."""
    levels = []
    for time in times[:-1]:
        counts = Sequences.end_to_end(None, lengths_of(name, sequences))
        level = counts.limited(name, time, too_long).renumbered(np.arange(len(sequences)))
        levels.append(Level(name, level))
        kept = map(itertools.islice, sequences, level.lengths.tolist())
        name, sequences = _Within(name, level.lengths), list(itertools.chain.from_iterable(kept))
    return [
        *levels,
        Level(name, Sequences.read(name, sequences).limited(name, times[-1], too_long)),
    ]


def members(level: Sequences, chosen: np.ndarray) -> np.ndarray:
    """The indices, one level down, of the sequences that belong to the chosen ones, in order."""
    return ranges(level.starts[chosen], level.lengths[chosen])


def per_level(name: str, sizes: PyTree, depth: int) -> list[PyTree]:
    """A size for each level, from a list of them or from None."""
    if sizes is None:
        return [None] * depth
    sizes = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    if len(sizes) != depth:
        raise ValueError(
            f"{name} is {sizes}, but there are {depth} levels. "
            "Pass a list with a size for each, outermost first."
        )
    return sizes
