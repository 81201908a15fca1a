"""How an operation refuses a broken batch or, under ``jit``, marks what that breaks."""

from __future__ import annotations

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import PyTree, can_be_poisoned, is_concrete, poison
from seqkit.ragged import core, layout

T = TypeVar("T")


def require_ragged(name: str, x: object) -> None:
    """Checks a batch's shapes and, if it is concrete, its layout: JAX rebuilds trees unchecked."""
    if not isinstance(x, core.Ragged):
        raise TypeError(
            f"{name} is a {type(x).__name__}, not a Ragged. "
            "Make one with sk.pack or sk.Ragged.from_padded."
        )
    if x.segment_ids.ndim != 2:
        raise ValueError(
            f"{name}.segment_ids has shape {x.segment_ids.shape}, not [rows, time]. "
            "Use jax.vmap over a stack of batches."
        )
    checks.leading(f"{name}.values", x.values, x.segment_ids.shape, "rows, time")
    if _is_at_hand(x):
        layout.validate(np.asarray(x.segment_ids), np.asarray(x.segment_mask))


def _is_at_hand(x: core.Ragged) -> bool:
    fields = x.segment_ids, x.segment_mask
    return is_concrete(fields) and all(getattr(a, "is_fully_addressable", True) for a in fields)


def broken_in(*batches: core.Ragged) -> Array | None:
    """``[num_segments]``: broken in any batch that ``require_ragged`` cannot read. None if none."""
    unread = {(id(x.segment_ids), id(x.segment_mask)): x for x in batches if not _is_at_hand(x)}
    flags = [layout.broken(x.segment_ids, x.segment_mask) for x in unread.values()]
    return functools.reduce(jnp.logical_or, flags) if flags else None


def marked(results: T, *sources: core.Ragged) -> T:
    """Poisons what belongs to a sequence whose layout is broken in any of the sources.

    Every operation ends with this. Results are batches, or arrays ``[num_segments, ...]``.
    """
    if (broken := broken_in(*sources)) is None:
        return results

    def mark(node: PyTree) -> PyTree:
        if not isinstance(node, core.Ragged):
            return poison(broken, node)
        return spoiled(node, layout.slots_of(broken, node.segment_ids))

    return jax.tree.map(mark, results, is_leaf=lambda node: isinstance(node, core.Ragged))


def spoiled(x: core.Ragged, bad: Array) -> core.Ragged:
    """Marks the ``bad`` slots, in their values or, where those have none to spare, in their ids."""
    ids = x.segment_ids if can_be_poisoned(x.values) else layout.with_fault(x.segment_ids, bad)
    return core.assemble(poison(bad, x.values), ids, x.segment_mask)


def require_same_ids(name: str, x: core.Ragged, other_name: str, other: core.Ragged) -> None:
    require_ragged(name, x)
    require_ragged(other_name, other)
    if x.num_segments != other.num_segments:
        raise ValueError(
            f"{name} has num_segments={x.num_segments}, but {other_name} has "
            f"{other.num_segments}. Pack both with the same num_segments."
        )
