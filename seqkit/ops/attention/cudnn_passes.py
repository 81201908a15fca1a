"""Turns a call into cuDNN's packed layout, and its results back into the call's layout.

cuDNN gets one row in which the sequences lie end to end, in the order of their ids. So queries and
keys may come in different layouts, and cuDNN never meets padding, an empty sequence, or a query
that sees no key. The gathers cost little, since they replace the selects that padding would need.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import flatten_slots, grid, select, take, widen
from seqkit._base.permuting import permute
from seqkit.ops.attention import cudnn_api
from seqkit.ops.attention.call import Call, visible_keys
from seqkit.ragged import Ragged, assemble, layout
from seqkit.ragged.blocks import owners

_SLOT_MULTIPLE, _WIDTH_MULTIPLE = 128, 8


def packed_size(slots: int, heads: int, width: int) -> int:
    """How many elements the row for a batch of these sizes has."""
    return _round_up(slots, _SLOT_MULTIPLE) * heads * _round_up(width, _WIDTH_MULTIPLE)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Row(NamedTuple):
    """The leading steps of a batch's sequences, laid end to end.

    Attributes:
        slots: ``[1, size]``, where each step of the row lies in the batch, or -1.
        places: ``[rows, time]``, where each slot of the batch lies in the row, or -1.
        lengths: ``[1, n]``, of the sequences that are not empty, and then -1.
        offsets: ``[1, n + 1]``, where those begin, and then -1.
    """

    slots: Array
    places: Array
    lengths: Array
    offsets: Array

    @staticmethod
    def of(x: Ragged, lengths: Array) -> "_Row":
        ids, ends = x.segment_ids, jnp.cumsum(lengths, dtype=jnp.int32)
        starts, offsets = layout.bounds(ids, x.num_segments)[0], ends - lengths
        each = jnp.arange(_round_up(ids.size, _SLOT_MULTIPLE), dtype=jnp.int32)[None]
        owner = owners(ends, each)
        slots = jnp.where(owner < 0, -1, each + take(starts - offsets, owner))

        (row, time), (start, offset, length) = (
            grid(*ids.shape),
            take((starts, offsets, lengths), ids),
        )
        step = row * ids.shape[1] + time - start
        places = jnp.where((step >= 0) & (step < length), offset + step, -1)

        # With space for only one sequence, JAX would not use the packed layout.
        ranks = jnp.arange(max(x.num_segments, 2) + 1, dtype=jnp.int32)[None]
        listed = owners(jnp.cumsum(lengths > 0, dtype=jnp.int32), ranks)
        lengths, offsets = (jnp.where(listed < 0, -1, take(a, listed)) for a in (lengths, offsets))
        return _Row(slots, places, lengths[:, :-1], offsets)

    def pack(self, steps: Array) -> Array:
        """From ``[rows, time, heads, width]`` to ``[1, size, heads, width]``, padding the width."""
        steps = jnp.pad(steps, [(0, 0)] * 3 + [(0, -steps.shape[3] % _WIDTH_MULTIPLE)])
        return _permute_steps(steps, self.slots, self.places)

    def unpack(self, row: Array, width: int) -> Array:
        return _permute_steps(row, self.places, self.slots)[..., :width]


def _permute_steps(steps: Array, sources: Array, targets: Array) -> Array:
    moved = permute(steps.reshape(*steps.shape[:2], -1), sources, targets)
    return moved.reshape(*sources.shape, *steps.shape[2:])


def _rows(call: Call) -> tuple[_Row, _Row]:
    """The queries that see some key, and the keys that some query sees."""
    assert call.keys_values is not None
    batches, window = (call.queries, call.keys_values), effective_window(call)
    queries, keys = (layout.lengths(x.segment_ids, x.num_segments) for x in batches)
    queries = jnp.where(keys > 0, queries, 0)
    queries = queries if window is None else jnp.minimum(queries, keys + window - 1)
    keys = jnp.minimum(keys, queries) if call.options.causal else jnp.where(queries > 0, keys, 0)
    return _Row.of(batches[0], queries), _Row.of(batches[1], keys)


def effective_window(call: Call) -> int | None:
    """The sliding window, or None if it is too wide to hide anything."""
    window = call.options.window
    return window if window and window < call.queries.segment_ids.shape[1] else None


def _finite(keys: Array, values: Array) -> Array:
    return (jnp.isfinite(keys) & jnp.isfinite(values)).all(axis=3)


def _packed(call: Call, q: Array, k: Array, v: Array, scale: Array) -> tuple[Array, ...]:
    queries, keys = _rows(call)
    if call.options.causal:  # cuDNN would let a NaN through a weight of zero.
        k, v = select(_finite(k, v), (k, v))
    if not cudnn_api.takes_grouped_heads():
        k, v = (jnp.repeat(a, q.shape[2] // a.shape[2], axis=2) for a in (k, v))
    # cuDNN's scale must be static, so the queries carry the ratio to it. By default that is 1.
    q = queries.pack(q)
    q = (widen(q) * (scale / q.shape[3] ** -0.5)).astype(q.dtype)
    return q, keys.pack(k), keys.pack(v)


def _with_lengths(call: Call, arrays: tuple[Array, ...]) -> cudnn_api.Packed:
    (q, k, v), (queries, keys) = arrays, _rows(call)
    return cudnn_api.Packed(q, k, v, queries.lengths, keys.lengths, queries.offsets, keys.offsets)


def _sees_non_finite(call: Call) -> Array:
    """``[rows, time, heads]``: the queries that see a key or a value which ``_packed`` cleared."""
    assert call.keys_values is not None
    keys, bad = call.keys_values, flatten_slots(~_finite(*call.keys_values.values))
    bad_so_far = jnp.cumsum(bad, axis=0, dtype=jnp.int32)
    start = take(layout.bounds(keys.segment_ids, keys.num_segments)[0], call.queries.segment_ids)
    first, last = visible_keys(call)
    seen = take(bad_so_far, start + last) > take(bad_so_far, start + first - 1)
    return jnp.repeat(seen, call.queries.values.shape[2] // bad.shape[1], axis=2)


def forward(keep: bool, call: Call) -> tuple[Array, Array | None]:
    assert call.keys_values is not None
    q, causal = call.queries.values, call.options.causal
    k, v = call.keys_values.values
    packed = _with_lengths(call, _packed(call, q, k, v, call.scale))
    y, statistics = cudnn_api.forward(
        packed, causal=causal, window=effective_window(call), training=keep
    )
    y = _rows(call)[0].unpack(y, q.shape[3])
    return jnp.where(_sees_non_finite(call)[..., None], jnp.nan, y) if causal else y, statistics


def backward(wanted: Call, call: Call, y: Array, statistics: Array, d_y: Array) -> Call:
    assert call.keys_values is not None
    queries, keys, row = call.queries, call.keys_values, _rows(call)[0]
    arrays, unpack = jax.vjp(lambda *a: _packed(call, *a), queries.values, *keys.values, call.scale)
    given = _with_lengths(call, arrays), row.pack(y), statistics, row.pack(d_y)
    d_packed = cudnn_api.backward(*given, causal=call.options.causal, window=effective_window(call))
    # Slots that cuDNN did not write may hold NaN, which must not reach the scale's gradient.
    d_q, d_k, d_v, d_scale = unpack((select(row.slots >= 0, d_packed[0]), *d_packed[1:]))
    return call._replace(
        queries=assemble(d_q, queries.segment_ids, queries.segment_mask),
        keys_values=assemble((d_k, d_v), keys.segment_ids, keys.segment_mask),
        scale=d_scale,
    )
