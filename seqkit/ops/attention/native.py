"""``kernel="native"``: attention in C++ on a CPU. Arrays go in the order of native/attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import widen
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ops.attention import xla
from seqkit.ops.attention.call import Call, visible_keys
from seqkit.ragged import assemble

LIBRARY = Library("attention", interface=2)


def declines(call: Call) -> Refusal | None:
    if 0 in call.queries.values.shape[2:] or _value_size(call) == 0:
        return Refusal("needs heads that are not empty")
    return native.cannot_take(LIBRARY, call.options.kernel, call, call.queries.values.dtype)


def run(call: Call) -> Array:
    # The queries are float32, and so is the result. Keys and values may stay bfloat16.
    dtype = call.queries.values.dtype
    widened = call._replace(queries=widen(call.queries)) if dtype == jnp.bfloat16 else widen(call)
    return wrapper.run(xla.DEFINITION, _PASSES, call.options.kernel, widened).astype(dtype)


def _forward(keep: bool, call: Call) -> tuple[Array, Array | None]:
    each = call.queries.values.shape[:3]
    # The softmax statistics are not written at padding. Typed as integers, they cannot be NaN.
    results = Type((*each, _value_size(call)), np.float32), Type((*each, 2), np.uint32)
    y, statistics = _run("forward", call, [], [results[0], results[1] if keep else None])
    return y, statistics


def _backward(wanted: Call, call: Call, y: Array, statistics: Array, d_y: Array) -> Call:
    arrays = _floats(call)
    by_query = Type(y.shape[:3], np.float32) if wanted.scale else None
    results = [by_query, *native.types_if(_floats(wanted), arrays)]
    d_scale, *d = _run("backward", call, [y, statistics, d_y], results)
    d_q, *d = (
        g if g is None or a is None else g.astype(a.dtype) for g, a in zip(d, arrays, strict=True)
    )
    queries, keys_values, cache = call.queries, call.keys_values, call.cache
    return call._replace(
        queries=assemble(d_q, queries.segment_ids, queries.segment_mask),
        keys_values=None
        if keys_values is None
        else assemble((d[1], d[3]), *jax.tree.leaves(keys_values)[2:]),
        scale=d_scale.sum() if wanted.scale else call.scale,
        cache=cache and cache._replace(keys=d[0], values=d[2]),
    )


def _floats(call: Call) -> list[Array | None]:
    """The queries, the cached keys, the new keys, the cached values and the new values."""
    cached, fresh = call.cache or (None, None), (None, None)
    fresh = fresh if call.keys_values is None else call.keys_values.values
    return [call.queries.values, cached[0], fresh[0], cached[1], fresh[1]]


def _value_size(call: Call) -> int:
    return jax.tree.leaves(_floats(call))[-1].shape[-1]


def _run(
    direction: Direction, call: Call, more: Sequence[Array | None], results: Sequence[Type | None]
) -> list[Array]:
    queries, keys_values, cache = call.queries, call.keys_values, call.cache
    key_ids = jnp.zeros((0, 0), jnp.int32) if keys_values is None else keys_values.segment_ids
    _, _, heads, width = queries.values.shape
    keys = jax.tree.leaves(_floats(call))[1]
    key_heads, capacity = keys.shape[1:3] if cache else (keys.shape[2], 0)
    # The fields of Shape in native/attention/call.h.
    sizes = *queries.segment_ids.shape, *key_ids.shape, queries.num_segments
    sizes += heads, key_heads, width, _value_size(call), capacity
    shape = *sizes, keys.dtype == jnp.bfloat16, call.masked, native.cores()
    lengths = cache.length if cache else None
    arrays = [queries.segment_ids, key_ids, *visible_keys(call), lengths, call.scale]
    return native.run_pass(LIBRARY, direction, shape, [*arrays, *_floats(call), *more], results)


_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
