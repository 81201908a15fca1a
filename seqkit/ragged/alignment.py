"""Moves the steps of one batch into another batch's layout."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, flatten_slots, is_concrete, take
from seqkit.ragged import guards, layout, sharding
from seqkit.ragged.base import RaggedBase, RaggedT


def laid_out_like(name: str, x: RaggedT, other_name: str, other: RaggedT) -> RaggedT:
    """Moves the steps of ``x`` into the layout of ``other``, which must have the same lengths.

    A sequence whose lengths differ is an error. Under ``jit`` that sequence is marked as broken in
    the result, which the caller must therefore pass to ``mark_broken``.
    """
    guards.require_same_ids(name, x, other_name, other)
    if x.segment_ids is other.segment_ids:
        return x
    differ = x.lengths != other.lengths
    if is_concrete(differ):
        remedy = f"{other_name} has another length there. Give both the same sequences."
        checks.refuse(f"{name}.lengths", np.asarray(x.lengths), np.asarray(differ), remedy)
    moved = _moved_to(other, x)
    if is_concrete(differ):
        return moved
    ids = layout.with_fault(other.segment_ids, take(differ, other.segment_ids))
    return other._replace(values=moved.values, segment_ids=ids)


@sharding.by_rows()
def _moved_to(other: RaggedT, x: RaggedT) -> RaggedT:
    return other.with_values(steps_at(x, other.segment_ids, other.positions))


def flags_like(name: str, flags: RaggedT | ArrayLike, x: RaggedT) -> RaggedT:
    """Booleans laid out like ``x``, from a batch in any layout or an array ``[rows, time]``.

    A flag other than 0 or 1 is an error, except at padding. Under ``jit``, its sequence is marked
    as broken in the result, which the caller must therefore pass to ``mark_broken``.
    """
    batch = laid_out_like(name, flags, "x", x) if isinstance(flags, RaggedBase) else x
    values = checks.array(name, batch.values if isinstance(flags, RaggedBase) else flags)
    checks.shape(name, values, x.segment_ids.shape, "one flag a step, [rows, time]")
    if values.dtype == bool:
        return batch.with_values(values)
    if is_concrete((values, x.segment_ids)):
        at_steps = np.where(np.asarray(x.segment_ids) >= 0, values, 0)
        return batch.with_values(checks.flags(name, at_steps))
    ids = layout.with_fault(batch.segment_ids, (values != 0) & (values != 1))
    return batch.with_values(values == 1)._replace(segment_ids=ids)


@compiling.jit
def steps_at(x: RaggedBase, ids: Array, positions: Array) -> PyTree:
    """Step ``positions`` of sequence ``ids``, elementwise, and zeros where there is none."""
    first, last = take(layout.bounds(x.segment_ids, x.num_segments), ids)
    known = (ids >= 0) & (ids < x.num_segments) & (first >= 0)
    exists = known & (positions >= 0) & (first + positions <= last)
    return take(flatten_slots(x.values), jnp.where(exists, first + positions, -1))
