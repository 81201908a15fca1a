"""Raises for a batch with a broken layout or, under ``jit``, sets its results to NaN."""

from typing import TypeVar

import jax
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import can_mark_invalid, mark_invalid
from seqkit.ragged import layout
from seqkit.ragged.base import RaggedBase, RaggedT, broken_in, has_concrete_layout

T = TypeVar("T")


def require_ragged(name: str, x: object) -> None:
    """Checks a batch's type, its shapes and, if it is concrete, its layout.

    The constructor's checks are not enough, since JAX unflattens pytrees without calling it.
    """
    if not isinstance(x, RaggedBase):
        if hasattr(x, "zero_state"):
            raise TypeError(
                f"{name} is a {type(x).__name__}, not a Ragged: a layer was called on a layer. "
                "Optax does that to labels or masks that are shaped like a layer, since they are "
                "callable. Pass `lambda _: labels` in place of `labels`."
            )
        nodes = jax.tree.leaves(x, lambda node: isinstance(node, RaggedBase))
        if any(isinstance(node, RaggedBase) for node in nodes):
            raise TypeError(
                f"{name} is a {type(x).__name__} of batches, not a Ragged. Pass one of them, or "
                "combine them step by step with sk.zip."
            )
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
    if has_concrete_layout(x):
        layout.validate(np.asarray(x.segment_ids), np.asarray(x.segment_mask))


def mark_broken(results: T, *sources: RaggedBase) -> T:
    """Sets to NaN the results of each sequence whose layout is broken in any of the sources.

    Every public operation ends with this call. Results are batches, or arrays ``[num_segments,
    ...]``.
    """
    if (broken := broken_in(*sources)) is None:
        return results

    def marked(node: RaggedBase | Array) -> RaggedBase | Array:
        if not isinstance(node, RaggedBase):
            return mark_invalid(broken, node)
        ids, in_use = node.segment_ids, node.segment_mask
        bad = layout.slots_of(broken, ids)
        if all(x.segment_ids is ids and x.segment_mask is in_use for x in sources):
            # These ids show the fault already. New ones would cost later operations a gather.
            return node._replace(values=mark_invalid(bad, node.values))
        return mark_invalid_slots(node, bad)

    return jax.tree.map(marked, results, is_leaf=lambda node: isinstance(node, RaggedBase))


def mark_invalid_slots(x: RaggedT, bad: Array) -> RaggedT:
    """Marks the ``bad`` slots as invalid: in the values, and in the ids if they have no marker."""
    ids = x.segment_ids if can_mark_invalid(x.values) else layout.with_fault(x.segment_ids, bad)
    return x._replace(values=mark_invalid(bad, x.values), segment_ids=ids)


def require_same_ids(name: str, x: RaggedBase, other_name: str, other: RaggedBase) -> None:
    require_ragged(name, x)
    require_ragged(other_name, other)
    if x.num_segments != other.num_segments:
        raise ValueError(
            f"{name} has num_segments={x.num_segments}, but {other_name} has "
            f"{other.num_segments}. Pack both with the same num_segments."
        )
