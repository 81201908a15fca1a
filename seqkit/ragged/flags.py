"""The ``reset`` and ``done`` flags, which divide a sequence into episodes."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base.arrays import is_concrete, take
from seqkit.ragged import layout
from seqkit.ragged.alignment import flags_like
from seqkit.ragged.core import Ragged

Flags: TypeAlias = Ragged | ArrayLike | None


def read_flags(
    x: Ragged, reverse: bool, reset: Flags, done: Flags
) -> tuple[Array | None, Array | None, list[Ragged]]:
    """Checks ``reset`` and ``done``, and returns them as booleans laid out like ``x``.

    The third result lists the batches that the caller must pass to ``mark_broken``. That is what
    gives NaN, under ``jit``, to a sequence with a flag other than 0 or 1.
    """
    if not is_concrete(reverse):
        raise TypeError(
            "reverse is traced, but it decides the direction of the loop. Pass True or False."
        )
    if reset is not None and done is not None:
        raise ValueError(
            "Both reset and done were given, but they mark the same boundaries, one step apart. "
            "Pass reset to flag first steps, or done to flag last steps."
        )
    if reset is not None:
        flags = flags_like("reset", reset, x)
        return flags.values, None, [x, flags]
    if done is not None:
        flags = flags_like("done", done, x)
        return None, flags.values, [x, flags]
    return None, None, [x]


class Episodes(NamedTuple):
    """How flags divide each sequence, for a layer that looks back at its last steps.

    Attributes:
        positions: ``[rows, time]``, each step's index within its episode, in this batch.
        continuing: ``[rows, time]``, whether that episode continues from the initial state.
        tail: ``[num_segments]``, the steps since each sequence's last flag.
        unbroken: ``[num_segments]``, whether it has no flag, so its initial state still counts.
    """

    positions: Array
    continuing: Array
    tail: Array
    unbroken: Array


def episodes(x: Ragged, reset: Array | None, done: Array | None) -> Episodes:
    ids, lengths = x.segment_ids, layout.lengths(x.segment_ids, x.num_segments)
    begins = reset if done is None else jnp.roll(done, 1, axis=1) & ~layout.starts(ids)
    if begins is None:
        return Episodes(x.positions, x.mask, lengths, jnp.ones_like(x.segment_mask))
    time = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    since = time - lax.cummax(jnp.where(x.mask & begins, time, -1), axis=1)
    positions, continuing = jnp.minimum(since, x.positions), x.mask & (since > x.positions)
    ongoing = x.mask if done is None else ~done
    at_end = jnp.where(ongoing, positions + 1, 0).ravel(), (ongoing & continuing).ravel()
    tail, unbroken = take(at_end, layout.bounds(ids, x.num_segments)[1])
    return Episodes(positions, continuing, tail, unbroken | (lengths == 0))


def steps_left(positions: Array) -> Array:
    """How many steps of its episode follow each step, from ``Episodes.positions``."""
    time = lax.broadcasted_iota(jnp.int32, positions.shape, 1)
    is_last = jnp.roll(positions, -1, axis=1) != positions + 1
    return lax.cummin(jnp.where(is_last, time, jnp.iinfo(jnp.int32).max), 1, reverse=True) - time
