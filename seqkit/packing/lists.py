"""``sk.pack`` and ``sk.unpack``: from a list of sequences to one batch, and back."""

from collections.abc import Iterable

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, flatten, is_concrete
from seqkit.packing import placement
from seqkit.packing.sequences import Example, Name, Sequences
from seqkit.packing.sources import listed
from seqkit.ragged import Ragged, require_ragged


def pack(
    sequences: Iterable[Example],
    *,
    rows: int | None = None,
    time: int | None = None,
    num_segments: int | None = None,
    too_long: str = "error",
) -> Ragged:
    """Packs sequences into shared rows, on the host. Sequence ``i`` gets id ``i``.

    Args:
        sequences: Lists or arrays ``[steps, ...]``, or dicts or tuples of equally long ones.
        rows: By default, as few as best-fit packing finds. With at least one row per sequence,
            sequence ``i`` is in row ``i``.
        time: The width of a row. By default the longest length or, given ``rows``, enough to fit
            all the sequences.
        num_segments: The capacity in sequences. Spare ids keep the shape fixed across batches.
        too_long: "error", "truncate" to keep the first ``time`` steps of a longer sequence, or
            "keep_last" to keep the last.

    Examples:
        >>> x = sk.pack([[1, 2, 3], [4], [], [5, 6]])
        >>> x.values.tolist(), x.segment_ids.tolist()
        ([[1, 2, 3], [4, 5, 6]], [[0, 0, 0], [1, 3, 3]])
    """
    data = Sequences.read("sequences[{}]", listed("sequences", sequences))
    return pack_sequences("sequences[{}]", data, rows, time, num_segments, too_long)


def pack_sequences(
    name: Name,
    data: Sequences,
    rows: int | None,
    time: int | None,
    num_segments: int | None,
    too_long: str,
) -> Ragged:
    count = len(data.lengths)
    if num_segments is None:
        num_segments = count
    elif checks.integer("num_segments", num_segments, minimum=0) < count:
        raise ValueError(f"num_segments is {num_segments}. Pass {count} or more, one per sequence.")
    longest = int(data.lengths.max(initial=0))
    width = longest if time is None else checks.integer("time", time, minimum=0)
    data = data.limited(name, width, too_long)
    if rows is None:
        placed = placement.best_fit(data.lengths, width)
        rows = int(placed.max(initial=0)) + 1
    else:
        placed, width = _into_rows(data.lengths, checks.integer("rows", rows), time)
    x = data.lay_out(np.arange(count), placed, (rows, width), num_segments)
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)  # jnp.asarray would compile a program for each new shape.


def _into_rows(lengths: np.ndarray, rows: int, time: int | None) -> tuple[np.ndarray, int]:
    placed = placement.least_loaded(lengths, rows)
    needed = int(np.bincount(placed, lengths).max(initial=0))
    if time is None or needed <= time:
        return placed, needed if time is None else time
    placed = placement.best_fit(lengths, time)
    if placed.max() >= rows:
        raise ValueError(
            f"The sequences have {lengths.sum()} steps, and did not fit rows={rows} of "
            f"time={time}. Pass rows={placed.max() + 1} or time={needed}, or use sk.batches."
        )
    return placed, time


def unpack(x: Ragged) -> list[PyTree]:
    """The sequences in use, in id order, as NumPy arrays ``[steps, ...]`` or pytrees of them.

    Examples:
        >>> [s.tolist() for s in sk.unpack(sk.pack([[1, 2], [], [3]], num_segments=8))]
        [[1, 2], [], [3]]
    """
    require_ragged("x", x)
    if not is_concrete(x):
        raise TypeError("x is traced, but unpack runs on the host. Use x.to_padded() under jit.")
    flat, offsets = jax.tree.map(np.asarray, x).to_offsets()
    leaves, structure = flatten(flat)
    bounds = zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    return [structure.unflatten([leaf[start:end] for leaf in leaves]) for start, end in bounds]
