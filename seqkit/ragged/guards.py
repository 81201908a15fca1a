"""How an operation refuses a broken batch or, under ``jit``, marks what that breaks."""

from typing import TypeVar

import jax
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import can_be_poisoned, poison
from seqkit.ragged import layout
from seqkit.ragged.base import RaggedBase, RaggedT, broken_in, is_at_hand

T = TypeVar("T")


def require_ragged(name: str, x: object) -> None:
    """Checks a batch's shapes and, if it is concrete, its layout: JAX rebuilds trees unchecked."""
    if not isinstance(x, RaggedBase):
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
    if is_at_hand(x):
        layout.validate(np.asarray(x.segment_ids), np.asarray(x.segment_mask))


def poison_broken(results: T, *sources: RaggedBase) -> T:
    """Poisons what belongs to a sequence whose layout is broken in any of the sources.

    Every operation ends with this. Results are batches, or arrays ``[num_segments, ...]``.
    """
    if (broken := broken_in(*sources)) is None:
        return results

    def poisoned(node: RaggedBase | Array) -> RaggedBase | Array:
        if not isinstance(node, RaggedBase):
            return poison(broken, node)
        return poison_slots(node, layout.slots_of(broken, node.segment_ids))

    return jax.tree.map(poisoned, results, is_leaf=lambda node: isinstance(node, RaggedBase))


def poison_slots(x: RaggedT, bad: Array) -> RaggedT:
    """Marks the ``bad`` slots, in their values or, where those have none to spare, in their ids."""
    ids = x.segment_ids if can_be_poisoned(x.values) else layout.with_fault(x.segment_ids, bad)
    return x._replace(values=poison(bad, x.values), segment_ids=ids)


def require_same_ids(name: str, x: RaggedBase, other_name: str, other: RaggedBase) -> None:
    require_ragged(name, x)
    require_ragged(other_name, other)
    if x.num_segments != other.num_segments:
        raise ValueError(
            f"{name} has num_segments={x.num_segments}, but {other_name} has "
            f"{other.num_segments}. Pack both with the same num_segments."
        )
