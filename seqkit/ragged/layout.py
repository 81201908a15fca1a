"""What segment ids say about where each sequence lies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base import checks
from seqkit._base.arrays import put


def starts(ids: Any) -> Any:
    """``[rows, time]``: true where a run of one id begins. NumPy in gives NumPy out."""
    xp = np if isinstance(ids, np.ndarray) else jnp
    previous = xp.concatenate([xp.full_like(ids[:, :1], -1), ids[:, :-1]], axis=1)
    return (ids >= 0) & (ids != previous)


def ends(ids: Array) -> Array:
    """``[rows, time]``: true at the last step of each sequence."""
    return starts(ids[:, ::-1])[:, ::-1]


@jax.jit
def positions(ids: Array) -> Array:
    """``[rows, time]``: each slot's step within its sequence, zero at padding."""
    time = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    return jnp.where(ids >= 0, time - lax.cummax(jnp.where(starts(ids), time, 0), axis=1), 0)


@functools.partial(jax.jit, static_argnums=1)
def bounds(ids: Array, num_segments: int) -> tuple[Array, Array]:
    """Each sequence's first and last slot, counted along the flattened rows.

    Both are -1 for a sequence with no steps.
    """
    slots = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    # One scatter fills in both, which spares a GPU half of the kernels.
    marked = jnp.stack([starts(ids), ends(ids)]) & (ids < num_segments)[None]
    places = jnp.where(marked, jnp.stack([ids, ids + num_segments]), -1)
    both = put(jnp.full(2 * num_segments, -1, jnp.int32), places, jnp.stack([slots, slots]))
    return both[:num_segments], both[num_segments:]


@functools.partial(jax.jit, static_argnums=1)
def lengths(ids: Array, num_segments: int) -> Array:
    first, last = bounds(ids, num_segments)
    return jnp.where(first >= 0, last - first + 1, 0)


def runs(ids: Array, num_segments: int) -> Array:
    """``[num_segments]``: how many separate runs of slots each id has. Valid is 0 or 1."""
    started = jnp.where(starts(ids), ids, -1).ravel()
    return jax.ops.segment_sum(jnp.ones_like(started), started, num_segments)


def validate(ids: np.ndarray, in_use: np.ndarray) -> None:
    """Raises unless every id is in range, in use and contiguous within one row."""
    checks.refuse(
        "segment_ids",
        ids,
        (ids < -1) | (ids >= len(in_use)),
        f"Use -1 for padding, and ids below len(segment_mask), which is {len(in_use)}. "
        "For ids that count from 1 within each row, use Ragged.from_packed.",
    )
    count = np.bincount(ids[starts(ids)], minlength=len(in_use))
    if (count > 1).any():
        raise ValueError(
            f"segment_ids has id {np.argmax(count > 1)} in several places. Keep each sequence "
            "contiguous within one row. For ids that restart in each row, use Ragged.from_packed."
        )
    checks.refuse(
        "segment_mask",
        in_use,
        (count > 0) & ~in_use,
        "That id has steps in segment_ids. Set it to True, or mark its slots with -1.",
    )
