"""One result for each sequence."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, align, flatten_slots, is_floating, take, widen
from seqkit.ops.segments import segment_argmax, segment_sum
from seqkit.ragged import Ragged, layout, marked, require_ragged

Mode = Literal["sum", "mean", "sqrt", "max", "min", "first", "last"]
MODES: tuple[str, ...] = get_args(Mode)


def pool(x: Ragged, mode: Mode, *, empty: ArrayLike = 0) -> PyTree:
    """Reduces each sequence over its steps.

    Half-precision values are summed in float32. The result has the dtype of the values, except
    that "mean" and "sqrt" of integers are floats, and sums of booleans and narrow integers are
    32 bits wide.

    Args:
        x: Values ``[rows, time, ...]``, or a pytree of them.
        mode: "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first"
            or "last". On a tie, the earliest step takes the whole gradient of "max" or "min".
        empty: The result for an empty sequence or an unused id: a scalar, or one step's shape.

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
        checks.filler("empty", empty, leaf, exact=mode not in ("mean", "sqrt"))
    return marked(_pool(x, mode, jnp.asarray(empty)), x)


@functools.partial(jax.jit, static_argnames="mode")
def _pool(x: Ragged, mode: Mode, empty: Array) -> PyTree:
    def one(leaf: Array) -> Array:
        result = (_summed if mode in ("sum", "mean", "sqrt") else _picked)(x, leaf, mode)
        otherwise = jnp.broadcast_to(empty.astype(result.dtype), result.shape)
        return jnp.where(align(x.lengths > 0, result), result, otherwise)

    return jax.tree.map(one, x.values)


def _summed(x: Ragged, leaf: Array, mode: Mode) -> Array:
    if not is_floating(leaf) and mode != "sum":
        leaf = leaf.astype(float)
    elif not is_floating(leaf) and leaf.dtype.itemsize < 4:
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
    order = lax.stop_gradient(leaf)
    if mode == "min":
        order = -order if is_floating(leaf) else ~order
    slots = segment_argmax(order, x.segment_ids, x.num_segments)
    return jnp.take_along_axis(flat, slots, axis=0, mode="fill")
