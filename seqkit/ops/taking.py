"""``sk.take``: picks sequences by id, and lays them out anew on the device."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import arrays, checks, compiling
from seqkit.ragged import Ragged, assemble, layout, mark_invalid_slots, require_ragged
from seqkit.ragged.sharding import on_every_device


@on_every_device
def take(
    x: Ragged, ids: ArrayLike | Sequence[int], *, rows: int | None = None, time: int | None = None
) -> Ragged:
    """Picks or shuffles sequences: sequence ``i`` of the result is sequence ``ids[i]`` of ``x``.

    The result therefore pairs with ``states[ids]``, for any array ``[num_segments, ...]``.

    Args:
        x: The sequences.
        ids: ``[count]``, which may repeat. An unused id stays unused. One that is negative or too
            large is an error, or under ``jit`` gives NaN.
        rows: By default each sequence has its own row. Fewer rows are filled by best-fit packing.
            If the sequences do not fit, that is an error, or under ``jit`` they all become NaN.
        time: The width of the result, by default that of ``x``. A longer sequence is an error,
            or under ``jit`` becomes NaN.

    Examples:
        >>> sk.take(sk.pack([[1, 2], [3], [4]]), [2, 0]).values.tolist()
        [[4, 0], [1, 2]]
    """
    require_ragged("x", x)
    ids = checks.integers("ids", ids, remedy="Pass integers, such as jnp.flatnonzero(mask).")
    if ids.ndim != 1:
        raise ValueError(f"ids has shape {ids.shape}. Pass [count], one id for each sequence.")
    if not arrays.is_symbolic(x.num_segments):
        remedy = f"x has num_segments={x.num_segments}. Pass ids from 0 to one less than that."
        checks.in_range("ids", ids, x.num_segments, remedy)
    rows = ids.shape[0] if rows is None else checks.integer("rows", rows)
    time = x.segment_ids.shape[1] if time is None else checks.integer("time", time, minimum=0)
    taken, lengths, fits = _take(x, ids, rows, time)
    checks.in_range("x.lengths[ids]", lengths, time + 1, f"That is over time={time}. Raise time.")
    if arrays.is_concrete(fits) and not fits:
        raise ValueError(
            f"The sequences have {lengths.sum()} steps, and did not fit rows={rows} of "
            f"time={time}. Raise rows or time."
        )
    return taken


@functools.partial(compiling.jit, static_argnames=("rows", "time"))
def _take(x: Ragged, ids: Array, rows: int, time: int) -> tuple[Ragged, Array, Array]:
    ids, unknown = arrays.as_index(arrays.as_int32(ids), x.num_segments)
    sources = layout.bounds(x.segment_ids, x.num_segments)[0], x.lengths, x.segment_mask
    first, lengths, in_use = arrays.take(sources, ids)
    bad = unknown | (lengths < 0) | (lengths > time)
    sizes = jnp.where(bad, 1, lengths)  # An invalid sequence keeps one slot, to hold its NaN.
    if arrays.at_most(ids.shape[0] - rows, 0):
        spare = rows - ids.shape[0]
        placed, fits = layout.one_row_each(jnp.pad(sizes, (0, spare)), time), jnp.array(True)
    else:
        slots, fits = _best_fit(sizes, rows, time)
        slots = jnp.where(fits, slots, jnp.arange(ids.shape[0], dtype=jnp.int32))
        placed = layout.starting_at(slots, jnp.where(fits, sizes, 1), rows, time)
        # With more sequences than slots, some cannot hold a NaN. An id out of range breaks all.
        placed = jnp.where(~fits & (slots >= placed.size).any(), ids.shape[0], placed)
        bad |= ~fits
    index = jnp.where(placed >= 0, arrays.take(first, placed) + layout.positions(placed), -1)
    at_bad = layout.slots_of(bad, placed)
    values = arrays.take_with_repeats(arrays.flatten_slots(x.values), jnp.where(at_bad, -1, index))
    return mark_invalid_slots(assemble(values, placed, in_use | bad), at_bad), lengths, fits


def _best_fit(lengths: Array, rows: int, time: int) -> tuple[Array, Array]:
    """Each sequence's first slot under best-fit decreasing, and whether they all fit."""

    def place(free: Array, length: Array) -> tuple[Array, Array]:
        row = lax.argmin(jnp.where(free >= length, free, time + 1), 0, jnp.int32)
        return free.at[row].subtract(length), (row + 1) * time - free[row]

    order = jnp.argsort(lengths, descending=True)
    empty = arrays.varying_as(jnp.full(rows, time, jnp.int32), lengths)
    free, slots = lax.scan(place, empty, lengths[order])
    return arrays.put(slots, order, slots), (free >= 0).all()
