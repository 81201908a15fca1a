"""Softmax attention: the entry points, and the list of back ends.

``attend`` goes from each sequence of one batch to the sequence with the same id in another.
``self_attend`` and ``decode_step`` serve the ``Attention`` layer, and also update its KV cache.
``attend_both_ways`` is that layer's form for encoders, and ``cross_step`` is a decoding step of the
``CrossAttention`` layer.
"""

import functools
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    as_int32,
    common_dtype,
    is_concrete,
    mark_invalid,
    select,
    take,
    wide,
)
from seqkit.kernels.choice import Backends
from seqkit.ops.attention import kv_cache
from seqkit.ops.attention.call import FAR, Call, Options, between, visible_keys
from seqkit.ops.attention.kv_cache import KVCache, capacity_of
from seqkit.ops.attention.shared import SharedKeys
from seqkit.ragged import Ragged, assemble, laid_out_like, layout, mark_broken, require_same_ids
from seqkit.ragged.flags import Episodes, steps_left
from seqkit.ragged.sharding import by_rows, on_every_device

__all__ = [
    "KERNELS",
    "KVCache",
    "Kernel",
    "attend",
    "attend_both_ways",
    "attention_mask",
    "capacity_of",
    "cross_step",
    "decode_step",
    "self_attend",
]

Kernel = Literal["auto", "native", "cudnn", "xla"]
KERNELS: tuple[str, ...] = get_args(Kernel)
BACKENDS = Backends("attend", __name__, KERNELS[1:])


@on_every_device
def attention_mask(
    queries: Ragged, keys: Ragged, *, causal: bool = False, by_row: bool = False
) -> Array:
    """The ``mask`` for ``jax.nn.dot_product_attention``: true where a query may see a key.

    Two batches that were packed independently may keep a sequence in different rows. So the mask
    is for the rows joined into one: pass ``queries.to_row().values`` to the attention, and the
    same for the keys and values.

    JAX's function gives a query with no key the mean of all values, and lets a NaN through a mask.
    ``attend`` does neither.

    Args:
        queries: The batch of queries. Only its layout is used.
        keys: A batch with the same ids, or ``queries`` again.
        causal: Step ``t`` of a query sees only steps up to ``t`` of its keys.
        by_row: Keeps the rows apart, which is ``rows`` times less work. It is right only if both
            batches keep each sequence in the same row, as padded batches and self-attention do.
            This is checked, except under ``jit``.

    Returns:
        bool ``[1, 1, query_slots, key_slots]``, or by row ``[rows, 1, query_time, key_time]``.

    Examples:
        >>> sk.attention_mask(sk.pack([[0], [0]]), sk.pack([[0], [0, 0]], rows=1))[0, 0].tolist()
        [[True, False, False], [False, True, True]]
    """
    require_same_ids("queries", queries, "keys", keys)
    if by_row:
        _require_same_rows(queries, keys)
    else:
        queries, keys = queries.to_row(), keys.to_row()
    same_sequence = queries.segment_ids[:, :, None] == keys.segment_ids[:, None]
    call = Call(queries, keys, jnp.ones(()), Options("xla", bool(causal), None))
    return (same_sequence & between(*visible_keys(call), keys.positions))[:, None]


def _require_same_rows(queries: Ragged, keys: Ragged) -> None:
    layouts = queries.segment_ids, keys.segment_ids
    if len(layouts[0]) != len(layouts[1]):
        raise ValueError(
            f"queries has {len(layouts[0])} rows and keys {len(layouts[1])}. Leave by_row off."
        )
    firsts = [layout.bounds(ids, keys.num_segments)[0] for ids in layouts]
    if is_concrete(firsts):
        q, k = (np.asarray(f) // max(i.shape[1], 1) for f, i in zip(firsts, layouts, strict=True))
        if (apart := (q != k) & (q >= 0) & (k >= 0)).any():
            i = apart.argmax()
            raise ValueError(
                f"Sequence {i} is in row {q[i]} of queries, but row {k[i]} of keys. "
                "Leave by_row off."
            )


@by_rows()
def attend(
    queries: Ragged,
    keys: Ragged,
    values: Ragged | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    offset: ArrayLike | None = None,
    kernel: Kernel = "auto",
) -> Ragged:
    """Scaled dot-product attention from each sequence's queries to the same sequence's keys.

    The batches may have different layouts. The work is done in blocks, and blocks that are fully
    masked are skipped. So time grows with the query-key pairs that attend, and memory grows
    linearly with the steps. A query that sees no key gets zeros.

    Args:
        queries: ``[rows, time, width]``, or ``[rows, time, heads, width]``.
        keys: Like ``queries``, in any layout. Fewer heads give grouped-query attention: each key
            head serves a group of consecutive query heads.
        values: With the lengths and the heads of ``keys``, and any width. By default the keys.
        causal: The query at position ``t`` sees only the keys up to position ``t``.
        scale: Multiplies the scores. By default ``width ** -0.5``.
        window: A sliding window: a query sees only keys that are fewer than this many positions
            away. If ``causal``, those are its own position and the ``window - 1`` before it.
        offset: ``[num_segments]``, or one number for all: the position of each sequence's first
            query among its keys, for keys that begin with earlier steps. ``causal`` and ``window``
            count from there.
        kernel: "xla" is plain JAX, for any device. "native" is C++ for a CPU, and "cudnn" is
            cuDNN's fused attention for a Hopper or later GPU. "auto" takes the first of "native",
            "cudnn" and "xla" that can run the call.

    Returns:
        Sequences laid out like ``queries``, zero at padding.

    Examples:
        >>> queries, keys = sk.pack([[[0.0]], [[0.0]]]), sk.pack([[[2.0], [4.0]], []])
        >>> [s.tolist() for s in sk.unpack(sk.attend(queries, keys))]
        [[[3.0]], [[0.0]]]
    """
    require_same_ids("queries", queries, "keys", keys)
    checks.choice("kernel", kernel, KERNELS)
    values = keys if values is None else laid_out_like("values", values, "keys", keys)
    q, k, v = (checks.array("values", x.values) for x in (queries, keys, values))
    checks.floats("queries, keys or values", (q, k, v))
    grouped = q.ndim == k.ndim == 4 and k.shape[2] > 0 and q.shape[2] % k.shape[2] == 0
    alike = 3 if grouped else 2
    if q.ndim < 3 or q.shape[alike:] != k.shape[alike:] or v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"queries, keys and values have shapes {q.shape}, {k.shape} and {v.shape}. Pass "
            "[rows, time, width] or [rows, time, heads, width], one width for queries and keys, "
            "and as many key heads as divide the queries' heads."
        )
    window = None if window is None else checks.integer("window", window)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (a.reshape(*a.shape[:2], math.prod(a.shape[2:-1]), a.shape[-1]) for a in (q, k, v))
    if offset is not None:
        offset = checks.one_or_each("offset", checks.integers("offset", offset), keys.num_segments)
        checks.in_range("offset", offset, 2**31, "Pass positions of 0 or more.")
        offset = as_int32(offset)
    options = Options(kernel, bool(causal), window)
    y = _run(queries.with_values(q), keys.with_values((k, v)), scale, options, offset)
    if offset is not None:
        y = mark_invalid(take(offset < 0, queries.segment_ids), y)
    return mark_broken(queries.with_values(y.reshape(shape)), queries, keys, values)


@compiling.jit
def _run(
    queries: Ragged, keys_values: Ragged, scale: ArrayLike, options: Options, offset: Array | None
) -> Array:
    dtype = common_dtype(queries.values, *keys_values.values)
    queries = queries.with_values(queries.values.astype(dtype))
    keys_values = keys_values.with_values(tuple(a.astype(dtype) for a in keys_values.values))
    call = Call(queries, keys_values, jnp.asarray(scale, wide(dtype)), options, offset)
    return BACKENDS.run(options.kernel, call)


def self_attend(
    qkv: Ragged,
    cache: KVCache | None,
    episodes: Episodes,
    lookback: Array | None,
    *,
    scale: float,
    window: int | None,
    kernel: str,
) -> tuple[KVCache | None, Array]:
    """Causal self-attention over a batch, for a layer that has checked its arguments.

    Args:
        qkv: Each step's query, key and value, each ``[heads, width]`` and all of one dtype.
        cache: The keys and values of each sequence's earlier steps, or None.
        episodes: How flags divide the sequences.
        lookback: ``[rows, time]``, how many steps of its episode precede each step, the cached
            ones included. None if there are no flags.
        scale: As for ``attend``, and so are ``window`` and ``kernel``.

    Returns:
        The KV cache after the batch, if one was given, and the values of the result.
    """
    q, k, v = qkv.values
    queries, keys_values = qkv.with_values(q), qkv.with_values((k, v))
    settings = jnp.asarray(scale, wide(q.dtype)), Options(kernel, True, window)
    offset = None if cache is None else kv_cache.filled(cache)
    y = BACKENDS.run(kernel, Call(queries, keys_values, *settings, offset, lookback, cache))
    return None if cache is None else kv_cache.append_batch(cache, keys_values, episodes), y


def attend_both_ways(
    qkv: Ragged,
    positions: Array | None,
    *,
    scale: float,
    window: tuple[int, int] | None,
    kernel: str,
) -> Array:
    """Bidirectional self-attention over a batch, for a layer that has checked its arguments.

    Args:
        qkv: As for ``self_attend``, and so are ``scale`` and ``kernel``.
        positions: ``[rows, time]``, each step's index in its episode. None if there are no flags.
        window: How many steps a query sees before itself and after itself, or None for all.
    """
    q, k, v = qkv.values
    settings = jnp.asarray(scale, wide(q.dtype)), Options(kernel, False, None)
    call = Call(qkv.with_values(q), qkv.with_values((k, v)), *settings)
    if positions is not None or window is not None:
        positions = qkv.positions if positions is None else positions
        left, right = (min(side, FAR) for side in window or (FAR, FAR))
        call = call._replace(
            lookback=jnp.minimum(positions, left),
            lookahead=jnp.minimum(steps_left(positions), right),
        )
    return BACKENDS.run(kernel, call)


@functools.partial(compiling.jit, static_argnames=("scale", "window"))
def decode_step(
    q: Array, k: Array, v: Array, cache: KVCache, *, scale: float, window: int | None
) -> tuple[KVCache, Array]:
    """Appends one example's key and value to its KV cache, and attends to that from its query.

    The three arrays and the result are ``[heads, width]``.
    """
    cache = kv_cache.append_step(cache, k, v)
    batch = jax.tree.map(lambda a: a[None], cache)
    queries = assemble(q[None, None], jnp.zeros((1, 1), jnp.int32), jnp.ones(1, bool))
    settings = jnp.asarray(scale, wide(q.dtype)), Options("auto", True, window)
    offset = jnp.maximum(kv_cache.filled(batch) - 1, 0)
    return cache, BACKENDS.run("auto", Call(queries, None, *settings, offset, cache=batch))[0, 0]


@functools.partial(compiling.jit, static_argnames="scale")
def cross_step(q: Array, cache: KVCache, *, scale: float) -> Array:
    """Attends from one example's query, ``[heads, width]``, to all the keys of a KV cache.

    A ``vmap`` over queries alone, as over beams, does not copy the KV cache.
    """

    def attend_each(q: Array, cache: KVCache) -> Array:
        count, key_heads, group, width = q.shape
        ids = jnp.arange(count, dtype=jnp.int32)[:, None]
        queries = assemble(q.reshape(count, 1, key_heads * group, width), ids, ids[:, 0] >= 0)
        settings = jnp.asarray(scale, wide(q.dtype)), Options("auto", False, None)
        return BACKENDS.run("auto", Call(queries, None, *settings, cache=cache)).reshape(q.shape)

    # A decoding step needs a key, so an empty KV cache lends one, and the result is dropped.
    length, capacity = cache.length, capacity_of(cache)
    batch = jax.tree.map(lambda a: a[None], cache._replace(length=length.clip(1, capacity)))
    grouped = q.reshape(1, cache.keys.shape[0], -1, q.shape[1])
    y = SharedKeys(attend_each)(grouped, batch).reshape(q.shape)
    return mark_invalid((length < 0) | (length > capacity), select(length > 0, y))
