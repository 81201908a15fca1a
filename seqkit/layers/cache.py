"""The keys and values that attention keeps, and how later steps join them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import select
from seqkit.ops.attention.ring import ages
from seqkit.ragged import Ragged, layout, steps_at
from seqkit.ragged.flags import Episodes


class KVCache(NamedTuple):
    """The state of an ``Attention``. Step ``t`` of an episode lies at ``t % room``.

    Attributes:
        keys: ``[..., key_heads, room, head_size]``, already rotated, and zeros where unused.
        values: Likewise.
        length: int32 ``[...]``, how many steps the episode has had.
    """

    keys: Array
    values: Array
    length: Array


def room_of(cache: KVCache) -> int:
    return cache.keys.shape[-2]


def with_step(cache: KVCache, key: Array, value: Array) -> KVCache:
    """One example's cache, after one more step."""
    slot = cache.length % room_of(cache)
    keys, values = (
        lax.dynamic_update_index_in_dim(kept, new, slot, 1)
        for kept, new in zip(cache[:2], (key, value), strict=True)
    )
    return KVCache(keys, values, cache.length + 1)


def with_piece(cache: KVCache, new: Ragged, episode: Episodes) -> KVCache:
    """A batch's caches, as ``with_step`` would leave them after the steps of ``new``."""
    cache = select(episode.unbroken, cache)
    length = cache.length + episode.tail
    age = ages(room_of(cache), length)
    steps = layout.lengths(new.segment_ids, new.num_segments)
    latest = steps_at(new, lax.broadcasted_iota(jnp.int32, age.shape, 0), steps[:, None] - 1 - age)
    written = (age < episode.tail[:, None])[:, None, :, None]
    keys, values = (
        jnp.where(written, own.swapaxes(1, 2), kept)
        for own, kept in zip(latest, cache[:2], strict=True)
    )
    return KVCache(keys, values, length)
