"""Attention from each sequence of one batch to the sequence with the same id in another."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import as_int32, common_dtype, is_concrete, poison, take, wide
from seqkit.kernels.choice import KERNELS, Kernel
from seqkit.ops.attention.call import BACKENDS, Call, Options
from seqkit.ragged import Ragged, laid_out_like, layout, poison_broken, require_same_ids
from seqkit.ragged.sharding import by_rows, on_every_device


@on_every_device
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
    """Scaled dot-product attention within each id, whatever the layouts.

    It works in blocks, and skips those that cannot see each other. So time follows the pairs of
    steps that do, and memory follows the steps. A query that sees no key gets zeros.

    Args:
        queries: ``[rows, time, width]``, or ``[rows, time, heads, width]``.
        keys: Likewise, in a layout of its own. With fewer heads, each serves neighbouring heads of
            the queries.
        values: With the lengths and the heads of ``keys``, and any width. By default the keys.
        causal: Step ``t`` of a query sees only steps up to ``t`` of its keys.
        scale: Multiplies the scores. By default ``width ** -0.5``.
        window: Step ``t`` sees only steps that are less than this far from ``t``. If ``causal``,
            that is itself and the ``window - 1`` steps before.
        offset: ``[num_segments]``, or one number for all: each first query's position among its
            keys, as when those begin with a cache. ``causal`` and ``window`` count from there.
        kernel: "xla" runs on any device. "native" is C++ for a CPU, which "auto" takes if it can.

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
    mixed = _run(queries.with_values(q), keys.with_values((k, v)), scale, options, offset)
    if offset is not None:
        mixed = poison(take(offset < 0, queries.segment_ids), mixed)
    return poison_broken(queries.with_values(mixed.reshape(shape)), queries, keys, values)


@compiling.jit
def _run(
    queries: Ragged, pairs: Ragged, scale: ArrayLike, options: Options, offset: Array | None
) -> Array:
    dtype = common_dtype(queries.values, *pairs.values)
    queries = queries.with_values(queries.values.astype(dtype))
    pairs = pairs.with_values(tuple(a.astype(dtype) for a in pairs.values))
    call = Call(queries, pairs, jnp.asarray(scale, wide(dtype)), options, offset)
    return BACKENDS.run(options.kernel, call)
