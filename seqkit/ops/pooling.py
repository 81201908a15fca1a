"""Pooling: reduces each sequence to one result."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    PyTree,
    align,
    flatten_slots,
    is_floating,
    is_marked_invalid,
    mark_invalid,
    select,
    take,
    widen,
)
from seqkit._base.numerics import logsumexp_by
from seqkit.ops.filtering import keep_steps
from seqkit.ops.segments import segment_argmax, segment_spread, segment_sum
from seqkit.ragged import Ragged, flags_like, layout, mark_broken, require_ragged
from seqkit.ragged.sharding import by_rows

Mode = Literal[
    "sum", "mean", "sqrt", "max", "min", "first", "last", "var", "std", "logsumexp", "argmax"
]
MODES: tuple[str, ...] = get_args(Mode)
_FRACTIONAL = ("mean", "sqrt", "var", "std", "logsumexp")


@by_rows(flags=("where",))
def pool(
    x: Ragged, mode: Mode, *, empty: ArrayLike = 0, where: Ragged | ArrayLike | None = None
) -> PyTree:
    """Reduces each sequence over its steps.

    Half-precision values are summed in float32. The result has the dtype of the values, with three
    exceptions. For integers, "mean", "sqrt", "var", "std" and "logsumexp" give floats. Sums of
    booleans and of narrow integers are 32 bits wide. "argmax" gives int32.

    Args:
        x: Values ``[rows, time, ...]``, or a pytree of them.
        mode: "sum", "mean", "sqrt" (the sum divided by the square root of the length), "max",
            "min", "first", "last", "var" or "std" (with ``ddof=0``), "logsumexp", or "argmax" (a
            step's position). On a tie the earliest step wins, and gets the whole gradient.
        empty: The result for an empty sequence or an unused id: a scalar, or one step's shape.
        where: Counts only the flagged steps: booleans or 0/1, as a ``Ragged`` in any layout or as
            ``[rows, time]``. Any other value is an error, or under ``jit`` makes that result NaN.
            "argmax" still gives positions in the whole sequence.

    Returns:
        ``[num_segments, ...]``.

    Examples:
        >>> x = sk.pack([[-3.0, -1.0], [], [4.0]])
        >>> sk.pool(x, "mean").tolist(), sk.pool(x, "max", empty=9).tolist()
        ([-2.0, 0.0, 4.0], [-1.0, 9.0, 4.0])
    """
    require_ragged("x", x)
    checks.choice("mode", mode, MODES)
    for leaf in jax.tree.leaves(x.values):
        like = jax.ShapeDtypeStruct(leaf.shape, jnp.int32) if mode == "argmax" else leaf
        checks.filler("empty", empty, like, exact=mode not in _FRACTIONAL)
    if where is None:
        return mark_broken(reduced(x, mode, jnp.asarray(empty)), x)
    where = flags_like("where", where, x)
    kept = keep_steps(x.with_values((x.values, x.positions)), where.values)
    values, positions = kept.values
    pooled = reduced(kept.with_values(values), mode, jnp.asarray(empty), positions)
    return mark_broken(pooled, x, where)


@functools.partial(compiling.jit, static_argnames="mode")
def reduced(x: Ragged, mode: Mode, empty: Array, positions: Array | None = None) -> PyTree:
    """``pool``, without its checks. ``positions`` are what "argmax" reports for each slot."""

    def reduce_leaf(leaf: Array) -> Array:
        is_added = mode == "sum" or mode in _FRACTIONAL
        marked = (
            is_marked_invalid(leaf)
            if is_added and jnp.issubdtype(leaf.dtype, jnp.signedinteger)
            else None
        )
        if mode in _FRACTIONAL and not is_floating(leaf):
            leaf = leaf.astype(float)
        if mode in ("sum", "mean", "sqrt"):
            result = _summed(x, leaf, mode)
        elif mode in ("var", "std"):
            result = _dispersion(x, leaf, mode)
        elif mode == "logsumexp":
            result = _logsumexp(x, leaf)
        elif mode == "argmax":
            steps = x.positions if positions is None else positions
            result = take(steps.ravel(), _best_slots(x, leaf))
        else:
            result = _picked(x, leaf, mode)
        if marked is not None:  # Unlike NaN, markers could add up to a plausible number.
            result = mark_invalid(_summed(x, marked, "sum") > 0, result)
        otherwise = jnp.broadcast_to(empty.astype(result.dtype), result.shape)
        has_steps = layout.lengths(x.segment_ids, x.num_segments) > 0
        return jnp.where(align(has_steps, result), result, otherwise)

    return jax.tree.map(reduce_leaf, x.values)


def _dispersion(x: Ragged, leaf: Array, mode: Mode) -> Array:
    """Variance or standard deviation. Subtracting the first step keeps precision at an offset."""
    centred = select(x.mask, widen(leaf))
    centred -= segment_spread(lax.stop_gradient(_picked(x, centred, "first")), x.segment_ids)
    centred -= segment_spread(_summed(x, centred, "mean"), x.segment_ids)
    result = _summed(x, (centred * centred.conj()).real, "mean")
    if mode == "std":  # A constant sequence has variance 0, where sqrt has no finite slope.
        result = jnp.where(result == 0, 0, jnp.sqrt(jnp.where(result == 0, 1, result)))
    return result.astype(leaf.real.dtype)


def _logsumexp(x: Ragged, leaf: Array) -> Array:
    scores = select(x.mask, widen(leaf))

    def total(shift: Array) -> Array:
        return _summed(x, jnp.exp(scores - segment_spread(shift, x.segment_ids)), "sum")

    return logsumexp_by(lax.stop_gradient(_picked(x, scores, "max")), total).astype(leaf.dtype)


def _best_slots(x: Ragged, order: Array) -> Array:
    if order.size == 0 or x.num_segments == 0:
        return jnp.zeros((x.num_segments, *order.shape[2:]), jnp.int32)
    return segment_argmax(lax.stop_gradient(order), x.segment_ids, x.num_segments)


def _summed(x: Ragged, leaf: Array, mode: Mode) -> Array:
    if not is_floating(leaf) and leaf.dtype.itemsize < 4:
        leaf = leaf.astype(jnp.int32)
    total = segment_sum(widen(leaf), x.segment_ids, x.num_segments)
    if mode != "sum":
        count = align(jnp.maximum(x.lengths, 1).astype(total.dtype), total)
        total /= count if mode == "mean" else jnp.sqrt(count)
    return total.astype(leaf.dtype)


def _picked(x: Ragged, leaf: Array, mode: Mode) -> Array:
    """Gathers one step for each result, so that exactly that step takes the gradient."""
    flat = flatten_slots(leaf)
    if mode in ("first", "last") or leaf.size == 0 or x.num_segments == 0:
        first, last = layout.bounds(x.segment_ids, x.num_segments)
        return take(flat, last if mode == "last" else first)
    order = leaf if mode == "max" else -leaf if is_floating(leaf) else ~leaf
    return jnp.take_along_axis(flat, _best_slots(x, order), axis=0, mode="fill")
