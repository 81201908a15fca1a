"""How the definition reads a cache, in which step ``t`` lies at ``t % room``."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import wide
from seqkit.ops.attention.call import Call
from seqkit.ops.restructure import concatenate
from seqkit.ragged import Ragged


def ages(room: int, length: Array) -> Array:
    """``[..., room]``: how many steps ago each slot was written, after ``length`` steps."""
    slots = lax.broadcasted_iota(jnp.int32, (*length.shape, room), length.ndim)
    return (length[..., None] - 1 - slots) % room


def joined(cache: tuple[Array, Array, Array], new: Ragged) -> Ragged:
    """Each sequence's kept keys and values, and then its ``new`` ones."""
    *arrays, length = cache
    room = arrays[0].shape[-2]
    kept = length.clip(0, room)
    slots = ((length - kept)[:, None] + jnp.arange(room, dtype=jnp.int32)[None]) % room
    in_order = jax.vmap(lambda own, slots: own[:, slots].swapaxes(0, 1))
    past = Ragged.from_padded(tuple(in_order(a, slots) for a in arrays), kept)
    # With a row for each id, the result would have room for num_segments * time steps.
    return concatenate([past.to_row(), new.to_row()])


def attend_once(call: Call) -> Array:
    """One step of decoding, with each cache where it lies."""
    assert call.cache is not None
    q, (keys, values, length) = call.queries.values, call.cache
    rows, key_heads, room, size = keys.shape
    seen = ages(room, length) < jnp.minimum(length, call.options.window or 2**30)[:, None]
    grouped = q.reshape(rows, key_heads, q.shape[2] // key_heads, size)
    scores = jnp.matmul(grouped, keys.astype(q.dtype).mT, preferred_element_type=wide(q.dtype))
    weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores * call.scale, -jnp.inf))
    return (weights.astype(q.dtype) @ values.astype(q.dtype)).reshape(q.shape)
