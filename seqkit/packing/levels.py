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
    skipped: np.ndarray

    def format(self, i: int | str, /) -> str:
        if isinstance(i, str):
            return f"{self.parent.format(i)}[{i}]"
        ends = np.cumsum(self.counts)
        owner = int(np.searchsorted(ends, i, side="right"))
        place = i - ends[owner] + self.counts[owner] + self.skipped[owner]
        return f"{self.parent.format(owner)}[{place}]"


def read_levels(
    name: Name, sequences: Sequence[Example], times: Sequence[int | None], too_long: str
) -> list[Level]:
    """Reads one level for each entry of ``times``, which limits its lengths unless it is None."""
    levels = []
    for time in times[:-1]:
        counts = Sequences.end_to_end(None, lengths_of(name, sequences))
        kept = counts.limited(name, time, too_long)
        levels.append(Level(name, kept.renumbered(np.arange(len(sequences)))))
        skipped = kept.starts - counts.starts
        parts = map(
            itertools.islice, sequences, skipped.tolist(), (skipped + kept.lengths).tolist()
        )
        name, sequences = _Within(name, kept.lengths, skipped), [*itertools.chain(*parts)]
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
