"""Keeps some steps of each sequence."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import compiling
from seqkit._base.arrays import flatten_slots, put, take
from seqkit.ragged import Ragged, assemble, flags_like, layout, mark_broken, require_ragged
from seqkit.ragged.base import broken_in
from seqkit.ragged.sharding import by_rows


@by_rows(flags=("keep",))
def filter(x: Ragged, keep: Ragged | ArrayLike) -> Ragged:
    """Keeps the flagged steps of each sequence, and closes the gaps. The shape stays the same.

    Args:
        x: The sequences.
        keep: Booleans or 0/1, as a ``Ragged`` in any layout or as ``[rows, time]``. Any other
            value is an error, or under ``jit`` makes that sequence NaN.

    Examples:
        >>> x = sk.pack([[1, 2, 3], [4]])
        >>> [s.tolist() for s in sk.unpack(sk.filter(x, x.values % 2))]
        [[1, 3], []]
    """
    require_ragged("x", x)
    keep = flags_like("keep", keep, x)
    kept = keep.values
    if (broken := broken_in(x, keep)) is not None:
        kept |= layout.slots_of(broken, x.segment_ids)  # Keep slots to set to NaN.
    return mark_broken(keep_steps(x, kept), x, keep)


@compiling.jit
def keep_steps(x: Ragged, keep: Array) -> Ragged:
    """``filter`` without its checks, for booleans ``[rows, time]``."""
    ids, keep = x.segment_ids, keep & (x.segment_ids != -1)
    slots = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    before = jnp.cumsum(keep, axis=1, dtype=jnp.int32) - keep.astype(jnp.int32)
    start = slots - x.positions
    targets = jnp.where(keep, start + before - take(before.ravel(), start), -1)
    sources = put(jnp.full_like(slots, -1).ravel(), targets, slots).reshape(ids.shape)
    values, ids = take(flatten_slots((x.values, ids)), sources, distinct=True)
    return assemble(values, jnp.where(sources < 0, -1, ids), x.segment_mask)
