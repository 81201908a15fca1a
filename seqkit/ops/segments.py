"""Reductions over each sequence, from ``[rows, time, ...]`` to ``[num_segments, ...]``.

Padding is left out, whatever it holds. An empty sequence sums to zero, and has no valid argmax.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, flatten_slots, select, take
from seqkit.ragged import layout


def segment_sum(values: Array, ids: Array, num_segments: int) -> Array:
    if not hardware.on_cpu():
        return _scanned(jnp.add, values, ids, num_segments)
    return jax.ops.segment_sum(flatten_slots(values), ids.ravel(), num_segments)


def segment_argmax(values: Array, ids: Array, num_segments: int) -> Array:
    """The earliest flat slot that holds each maximum. A NaN counts as the maximum."""
    slots = lax.broadcasted_iota(jnp.int32, flatten_slots(values).shape, 0)
    if not hardware.on_cpu():
        return _scanned(_larger, (values, slots.reshape(values.shape)), ids, num_segments)[1]
    values, ids = flatten_slots(values), ids.ravel()
    largest = take(jax.ops.segment_max(values, ids, num_segments), ids)
    candidates = jnp.where((values == largest) | (values != values), slots, len(values))
    return jax.ops.segment_min(candidates, ids, num_segments)


def _larger(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> PyTree:
    return select((earlier[0] >= later[0]) | (earlier[0] != earlier[0]), earlier, later)


def _scanned(
    combine: Callable[..., PyTree], values: PyTree, ids: Array, num_segments: int
) -> PyTree:
    """Scans along each row, starting afresh at each sequence, and reads off the last steps.

    On an accelerator, a scatter whose indices collide is slow and not reproducible.
    """

    def join(earlier: PyTree, later: PyTree) -> PyTree:
        return earlier[0] | later[0], select(later[0], later[1], combine(earlier[1], later[1]))

    _, running = lax.associative_scan(join, (layout.starts(ids), select(ids >= 0, values)), axis=1)
    return take(flatten_slots(running), layout.bounds(ids, num_segments)[1])
