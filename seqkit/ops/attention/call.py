"""What a back end of attention is given, and which keys each query sees."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import grid, take
from seqkit.ops.attention.kv_cache import KVCache, filled
from seqkit.ragged import Ragged, layout

FAR = 2**30
"""A distance beyond any position in a batch. Adding such a position to it still fits in int32."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    kernel: str
    causal: bool
    window: int | None


class Call(NamedTuple):
    """Steps are ``[heads, width]``, all of one dtype. The result is laid out like the queries.

    Attributes:
        keys_values: Each step's key and value. It is None for a decoding step: row ``i`` then
            holds the one query of sequence ``i``, which belongs to the last step of the KV cache.
        scale: A scalar that multiplies the scores.
        offset: ``[num_segments]``, the position of each sequence's first query among its keys.
            None means 0.
        lookback: ``[rows, time]``, how far behind each query a key may lie, such as the distance
            to the start of the query's episode. None means no limit.
        cache: Keys and values that come before those of ``keys_values``.
        lookahead: ``[rows, time]``, how far ahead of each query a key may lie. None means no limit.
    """

    queries: Ragged
    keys_values: Ragged | None
    scale: Array
    options: Options
    offset: Array | None = None
    lookback: Array | None = None
    cache: KVCache | None = None
    lookahead: Array | None = None

    @property
    def masked(self) -> bool:
        """Whether a query may be kept from some keys of its own sequence."""
        limits = self.options.window, self.lookback, self.lookahead
        return self.options.causal or any(limit is not None for limit in limits)


def visible_keys(call: Call) -> tuple[Array, Array]:
    """The positions of the first and the last key that each query sees, both ``[rows, time]``.

    A query sees every key between the two. Positions count from the oldest key of the query's
    sequence, in the KV cache if there is one. Neither bound decreases along a sequence. Where a
    query sees no key, as at padding, ``last < first``.
    """
    ids, segments, options = call.queries.segment_ids, call.queries.num_segments, call.options
    key_count = jnp.zeros(segments, jnp.int32) if call.cache is None else filled(call.cache)
    step = jnp.zeros_like(ids)
    if call.keys_values is not None:
        key_count += layout.lengths(call.keys_values.segment_ids, segments)
        row, time = grid(*ids.shape)
        step = (row * ids.shape[1] + time - take(layout.bounds(ids, segments)[0], ids)).clip(0)

    offset = jnp.zeros_like(ids) if call.offset is None else take(call.offset.clip(0), ids)
    first, last = jnp.zeros_like(ids), take(key_count, ids) - 1
    # Offsets and windows may be as large as int32 allows, so each sum is capped before it is made.
    if options.window is not None:
        span = min(options.window, 2**31) - 1
        first = jnp.maximum(first, step + jnp.minimum(offset - span, FAR))
        ahead = min(span, FAR)
        last = jnp.minimum(last, step + jnp.minimum(offset, FAR - ahead) + ahead)
    position = step + jnp.minimum(offset, FAR)
    if options.causal:
        last = jnp.minimum(last, position)
    if call.lookback is not None:
        first = jnp.maximum(first, position - call.lookback.clip(0))
    if call.lookahead is not None:
        last = jnp.minimum(last - position, call.lookahead.clip(0)) + position
    return first, last


def between(first: Array, last: Array, key_positions: Array) -> Array:
    """The mask ``[..., queries, keys]``, for bounds ``[..., queries]`` and ``[..., keys]``."""
    positions = key_positions[..., None, :]
    return (first[..., None] <= positions) & (positions <= last[..., None])
