"""Attention from each sequence of one batch to the sequence with the same id in another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import common_dtype, flatten_slots, is_concrete, take, wide
from seqkit.ragged import Ragged, laid_out_like, layout, marked, require_same_ids


def attention_mask(
    queries: Ragged, keys: Ragged, *, causal: bool = False, by_row: bool = False
) -> Array:
    """The ``mask`` for ``jax.nn.dot_product_attention``: true where a query may see a key.

    Batches that were packed independently keep a sequence in different rows, so the mask is for
    the rows joined into one: give the attention ``queries.to_row().values``, and so on.

    That function gives a query with no key the mean of all values, and lets a NaN through a mask.
    ``attend`` does neither.

    Args:
        queries: One batch.
        keys: Another with the same ids, or the same one.
        causal: Step ``t`` of a query sees only steps up to ``t`` of its keys.
        by_row: Keeps the rows apart, which is ``rows`` times less work. It is right only if both
            batches keep each sequence in the same row, as padded batches and self-attention do.
            That is checked, except under ``jit``.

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
    mask = (queries.segment_ids[:, :, None] == keys.segment_ids[:, None]) & queries.mask[:, :, None]
    if causal:
        mask &= queries.positions[:, :, None] >= keys.positions[:, None]
    return mask[:, None]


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


def attend(
    queries: Ragged,
    keys: Ragged,
    values: Ragged | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Ragged:
    """Scaled dot-product attention within each id, whatever the layouts.

    A query whose keys are empty gets zeros. The work grows as ``num_segments`` times the widths
    of both batches, so keep rows not much wider than the longest sequence.

    Args:
        queries: ``[rows, time, width]``, or ``[rows, time, heads, width]``.
        keys: Likewise, in a layout of its own.
        values: With the lengths of ``keys``, and any width. By default the keys themselves.
        causal: Step ``t`` of a query sees only steps up to ``t`` of its keys.
        scale: Multiplies the scores. By default ``width ** -0.5``.

    Returns:
        Sequences laid out like ``queries``, zero at padding.

    Examples:
        >>> queries, keys = sk.pack([[[0.0]], [[0.0]]]), sk.pack([[[2.0], [4.0]], []])
        >>> [s.tolist() for s in sk.unpack(sk.attend(queries, keys))]
        [[[3.0]], [[0.0]]]
    """
    require_same_ids("queries", queries, "keys", keys)
    values = keys if values is None else laid_out_like("values", values, "keys", keys)
    q, k, v = (checks.array("values", x.values) for x in (queries, keys, values))
    checks.floats("queries, keys or values", (q, k, v))
    if q.ndim < 3 or q.shape[2:] != k.shape[2:] or v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"queries, keys and values have shapes {q.shape}, {k.shape} and {v.shape}. Pass "
            "[rows, time, width] or [rows, time, heads, width], one width for queries and keys."
        )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return marked(_attend(queries, keys, values, bool(causal), scale), queries, keys, values)


@functools.partial(jax.jit, static_argnames="causal")
def _attend(queries: Ragged, keys: Ragged, values: Ragged, causal: bool, scale: float) -> Ragged:
    dtype = common_dtype(queries.values, keys.values, values.values)
    q, k, v = (x.to_padded()[0].astype(dtype) for x in (queries, keys, values))
    segments, query_steps, key_steps = jnp.indices(
        (len(q), q.shape[1], k.shape[1]), jnp.int32, True
    )
    visible = (key_steps < keys.lengths[segments]) & (query_steps < queries.lengths[segments])
    if causal:
        visible &= key_steps <= query_steps
    scores = jnp.einsum("sq...d,sk...d->...sqk", q, k, preferred_element_type=wide(dtype))
    visible = jnp.broadcast_to(visible, scores.shape)
    scores = jnp.where(
        visible, scores * jnp.asarray(scale, scores.dtype), jnp.finfo(scores.dtype).min
    )
    weights = jnp.where(visible, jax.nn.softmax(scores), 0).astype(dtype)
    mixed = jnp.einsum("...sqk,sk...d->sq...d", weights, v)
    slots = jnp.where(queries.mask, queries.segment_ids * q.shape[1] + queries.positions, -1)
    return queries.with_values(take(flatten_slots(mixed), slots))
