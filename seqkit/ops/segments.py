"""Reductions over each sequence, from ``[rows, time, ...]`` to ``[num_segments, ...]``.

Padding is left out, whatever it holds. What an empty sequence gets is for the caller to replace.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._arrays import flatten_slots, take


def segment_sum(values: Array, ids: Array, num_segments: int) -> Array:
    return jax.ops.segment_sum(flatten_slots(values), ids.ravel(), num_segments)


def segment_argmax(values: Array, ids: Array, num_segments: int) -> Array:
    """The earliest flat slot that holds each maximum. A NaN counts as the maximum."""
    values, ids = flatten_slots(values), ids.ravel()
    largest = take(jax.ops.segment_max(values, ids, num_segments), ids)
    slots = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    candidates = jnp.where((values == largest) | (values != values), slots, len(values))
    return jax.ops.segment_min(candidates, ids, num_segments)
