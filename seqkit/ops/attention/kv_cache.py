"""The KV cache: a ring buffer in which step ``t`` of an episode lies at ``t % capacity``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import grid, select, take
from seqkit.ops.attention.cache_write import cache_write
from seqkit.ops.restructure import concatenate
from seqkit.ragged import Ragged, layout
from seqkit.ragged.flags import Episodes


class KVCache(NamedTuple):
    """The state of an ``Attention`` layer: the keys and values of earlier steps.

    It is a ring buffer. Step ``t`` of an episode lies at index ``t % capacity``.

    Attributes:
        keys: ``[..., key_heads, capacity, head_size]``, with the rotary embedding already applied,
            and zeros where unused.
        values: The same shape, and zeros where unused.
        length: int32 ``[...]``, how many steps the episode has had. With a sliding window it may
            exceed the capacity.
    """

    keys: Array
    values: Array
    length: Array


def capacity_of(cache: KVCache) -> int:
    return cache.keys.shape[-2]


def filled(cache: KVCache) -> Array:
    """How many entries are in use. They are the first ones, in some order."""
    return cache.length.clip(0, capacity_of(cache))


def entry_positions(cache: KVCache) -> Array:
    """``[..., capacity]``: each entry's position among those in use, oldest first, or negative."""
    return filled(cache)[..., None] - 1 - _ages(capacity_of(cache), cache.length)


def _ages(capacity: int, length: Array) -> Array:
    """``[..., capacity]``: how many steps ago each entry was written, after ``length`` steps."""
    entries = lax.broadcasted_iota(jnp.int32, (*length.shape, capacity), length.ndim)
    return (length[..., None] - 1 - entries) % capacity


def append_step(cache: KVCache, key: Array, value: Array) -> KVCache:
    """One example's KV cache, after one more step."""
    entry = cache.length % capacity_of(cache)
    keys, values = cache_write(cache.keys, key, entry), cache_write(cache.values, value, entry)
    return KVCache(keys, values, cache.length + 1)


def append_batch(cache: KVCache, new: Ragged, episodes: Episodes) -> KVCache:
    """A batch's KV caches, as ``append_step`` would leave them after the steps of ``new``."""
    cache = select(episodes.unbroken, cache)
    length = cache.length + episodes.tail
    ids, (count, heads, capacity, _) = new.segment_ids, cache.keys.shape
    steps, tail, end = take((layout.lengths(ids, count), episodes.tail, length), ids)
    age = steps - 1 - new.positions
    kept = new.mask & (age < tail) & (age < capacity)
    # Only the new entries are written, so a donated KV cache is updated in place.
    index = (
        jnp.where(kept, ids, -1)[..., None],
        grid(1, 1, heads)[2],
        ((end - 1 - age) % capacity)[..., None],
    )
    keys, values = (
        cached.at[index].set(fresh, mode="drop", unique_indices=True, wrap_negative_indices=False)
        for fresh, cached in zip(new.values, cache[:2], strict=True)
    )
    return KVCache(keys, values, length)


def prepend_to(cache: KVCache, new: Ragged) -> Ragged:
    """Each sequence's cached keys and values, oldest first, followed by its ``new`` ones."""
    capacity, count = capacity_of(cache), filled(cache)
    oldest = cache.length - count
    entries = (oldest[:, None] + jnp.arange(capacity, dtype=jnp.int32)[None]) % capacity
    in_order = jax.vmap(lambda cached, entries: cached[:, entries].swapaxes(0, 1))
    past = Ragged.from_padded(tuple(in_order(a, entries) for a in cache[:2]), count)
    # With a row for each id, the result would have num_segments * time slots.
    return concatenate([past.to_row(), new.to_row()])
