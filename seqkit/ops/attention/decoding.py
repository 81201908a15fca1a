"""One decoding step in plain JAX, which reads each KV cache in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic, wide
from seqkit.ops.attention import kv_cache
from seqkit.ops.attention.call import Call, between, visible_keys

# A GPU chooses a branch on the host, which a small KV cache would not repay. This is the size for
# one example, since vmap hides the size of the batch.
_BRANCH_BYTES = 2**20
_SMALLEST_BUCKET = 128


def attend_to_cache(call: Call) -> Array:
    """An accelerator reads only the smallest bucket of entries that holds the filled ones."""
    assert call.cache is not None
    visible = between(*visible_keys(call), kv_cache.entry_positions(call.cache))
    arguments = call.queries.values, call.cache.keys, call.cache.values, visible, call.scale
    buckets = _buckets(call.cache)
    branches = [functools.partial(_attend_to_first, size) for size in buckets]
    if len(buckets) == 1:
        return branches[0](*arguments)
    longest = _batch_maximum(kv_cache.filled(call.cache).max())
    too_small = sum((longest > size).astype(jnp.int32) for size in buckets[:-1])
    return lax.switch(too_small, branches, *arguments)


def _attend_to_first(
    size: int, q: Array, keys: Array, values: Array, visible: Array, scale: Array
) -> Array:
    keys, values = (lax.slice_in_dim(a, 0, size, axis=2).astype(q.dtype) for a in (keys, values))
    visible = lax.slice_in_dim(visible, 0, size, axis=2)[:, None]
    rows, key_heads, _, width = keys.shape
    grouped = q.reshape(rows, key_heads, q.shape[2] // key_heads, width)
    scores = jnp.matmul(grouped, keys.mT, preferred_element_type=wide(q.dtype))
    weights = jax.nn.softmax(jnp.where(visible, scores * scale, -jnp.inf))
    return (weights.astype(q.dtype) @ values).reshape(q.shape)


def _buckets(cache: kv_cache.KVCache) -> list[int]:
    """The capacity and its successive halves, smallest first."""
    sizes = [kv_cache.capacity_of(cache)]
    if hardware.on_cpu() or is_symbolic(*cache.keys.shape):
        return sizes
    if cache.keys.nbytes + cache.values.nbytes >= _BRANCH_BYTES:
        while sizes[0] >= 2 * _SMALLEST_BUCKET:
            sizes.insert(0, -(-sizes[0] // 2))
    return sizes


@jax.custom_batching.custom_vmap
def _batch_maximum(number: Array) -> Array:
    """The largest value over any enclosing ``vmap``. A mapped index would run every branch."""
    return number


@_batch_maximum.def_vmap
def _(size: int, batched: Sequence[bool], numbers: Array) -> tuple[Array, bool]:
    return _batch_maximum(numbers.max(initial=0)), False
