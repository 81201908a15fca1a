"""Operations that compute a new value for each step of a sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    PyTree,
    align,
    flatten,
    flatten_slots,
    is_floating,
    multiply_dtype,
    select,
    take,
    widen,
)
from seqkit.ops.downsampling import downsample
from seqkit.ops.pooling import pool
from seqkit.ops.segments import segment_spread
from seqkit.ragged import Ragged, laid_out_like, mark_broken, require_ragged, steps_at
from seqkit.ragged.sharding import by_rows


@by_rows()
def expand(values: PyTree, like: Ragged) -> Ragged:
    """Gives every step of sequence ``i`` the value ``values[i]``: a static input for an RNN.

    Args:
        values: ``[num_segments, ...]``, or a pytree of such arrays.
        like: The layout to fill.

    Examples:
        >>> sk.expand(jnp.array([10, 20]), sk.pack([[0, 0, 0], [0]])).values.tolist()
        [[10, 10, 10], [20, 0, 0]]
    """
    require_ragged("like", like)
    values = checks.arrays("values", values)
    checks.leading("values", values, (like.num_segments,), "num_segments")
    return mark_broken(like.with_values(_expand(values, like.segment_ids)), like)


@compiling.jit
def _expand(values: PyTree, ids: Array) -> PyTree:
    return jax.tree.map(
        lambda leaf: (
            segment_spread(widen(leaf), ids).astype(leaf.dtype)
            if is_floating(leaf)
            else take(leaf, ids)
        ),
        values,
    )


@by_rows()
def softmax(x: Ragged) -> Ragged:
    """A softmax over the steps of each sequence, separately for each feature.

    A step that holds ``-inf`` gets 0, even if every step of its sequence does.

    Examples:
        >>> sk.softmax(sk.pack([[1000.0, 1000.0], [], [-5.0]])).values.tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    require_ragged("x", x)
    checks.floats("x.values", x.values)
    return mark_broken(x.with_values(_softmax(x).values), x)


@compiling.jit
def _softmax(x: Ragged) -> Ragged:
    def normalise(leaf: Array) -> Array:
        scores = select(x.mask, widen(leaf))
        top = pool(x.with_values(lax.stop_gradient(scores)), "max")
        weights = jnp.exp(scores - expand(jnp.where(top == -jnp.inf, 0, top), x).values)
        totals = expand(pool(x.with_values(weights), "sum"), x).values
        return select(x.mask, weights / jnp.where(totals == 0, 1, totals)).astype(leaf.dtype)

    return x.with_values(jax.tree.map(normalise, x.values))


@by_rows()
def reverse(x: Ragged) -> Ragged:
    """Reverses the steps within each sequence. The sequences stay where they are.

    Examples:
        >>> sk.reverse(sk.pack([[1, 2, 3], [4, 5]], rows=1)).values.tolist()
        [[3, 2, 1, 5, 4]]
    """
    require_ragged("x", x)
    mirrored = take(x.lengths, x.segment_ids) - 1 - x.positions
    return mark_broken(x.with_values(steps_at(x, x.segment_ids, mirrored)), x)


@by_rows()
def shift(x: Ragged, *, steps: int = 1, fill: Ragged | ArrayLike = 0) -> Ragged:
    """Delays every sequence, as teacher forcing needs. Its last steps are dropped.

    Args:
        x: Values ``[rows, time, ...]``, or a pytree of them.
        steps: The delay. A negative number looks ahead, and drops the first steps instead.
        fill: The value of the vacated steps: a scalar, or one step's shape. A batch with the
            lengths of ``x`` supplies its own steps there, so ``sk.expand(values, x)`` gives each
            sequence its own fill.

    Examples:
        >>> x = sk.pack([[5, 6, 7], [], [8]])
        >>> [s.tolist() for s in sk.unpack(sk.shift(x, fill=1))]
        [[1, 5, 6], [], [1]]
        >>> sk.unpack(sk.shift(x, steps=-2))[0].tolist()
        [7, 0, 0]
        >>> last = sk.expand(jnp.array([10, 20, 30]), x)
        >>> [s.tolist() for s in sk.unpack(sk.shift(x, steps=-1, fill=last))]
        [[6, 7, 10], [], [30]]
    """
    require_ragged("x", x)
    steps = max(-(2**30), min(checks.integer("steps", steps, minimum=None), 2**30))
    outside = x.mask & ~_has_neighbour(x, -steps)
    if isinstance(fill, Ragged):
        fill = laid_out_like("fill", fill, "x", x)
        fillers, sources = _fill_from_batch(fill.values, x.values), [x, fill]
    else:
        fillers, sources = jax.tree.map(functools.partial(_fill_from_step, fill), x.values), [x]
    moved = jax.tree.map(lambda leaf: _neighbour(x, leaf, -steps), x.values)
    return mark_broken(x.with_values(select(outside, fillers, moved)), *sources)


def _fill_from_step(fill: ArrayLike, leaf: Array) -> Array:
    try:
        checks.filler("fill", fill, leaf)
    except ValueError as error:
        if np.shape(fill):
            error.add_note("For one value per sequence, pass sk.expand(fill, x).")
        raise
    return jnp.broadcast_to(jnp.asarray(fill).astype(leaf.dtype), leaf.shape)


def _fill_from_batch(fill: PyTree, values: PyTree) -> PyTree:
    def conformed(new: Array, leaf: Array) -> Array:
        if new.shape[2:] not in ((), leaf.shape[2:]):
            raise ValueError(
                f"fill has steps of shape {new.shape[2:]}. Pass scalars, or x's {leaf.shape[2:]}."
            )
        checks.castable("fill", new, leaf.dtype, exact=False)
        if not is_floating(leaf) and not np.can_cast(new.dtype, leaf.dtype):
            raise TypeError(f"fill has dtype {new.dtype}, but x has {leaf.dtype}. Cast one.")
        return jnp.broadcast_to(align(new, leaf).astype(leaf.dtype), leaf.shape)

    if (given := flatten(fill)[1]) != (needed := flatten(values)[1]):
        raise ValueError(f"fill has steps like {given}. Pass those of x, which are like {needed}.")
    return jax.tree.map(conformed, fill, values)


@by_rows()
def context_conv(
    x: Ragged, kernel: ArrayLike, *, start: int | None = None, stride: int = 1
) -> Ragged:
    """A convolution over time that never reads across the ends of a sequence.

    Step ``t`` becomes ``sum(x[t + start + k] @ kernel[k] for k in range(window))``, in which
    steps outside the sequence are zeros. This is Paddle's ``sequence_conv``.

    Args:
        x: Values ``[rows, time, inputs]``.
        kernel: ``[window, inputs, outputs]``, or ``[window, inputs]`` for a depthwise convolution.
        start: The offset of the window's first step. The default, ``-(window // 2)``, centres
            it, and ``1 - window`` makes it causal.
        stride: Computes only the steps 0, ``stride`` and so on, laid out as by ``downsample``.

    Examples:
        >>> x = sk.pack([[[1.0], [2.0]], [[4.0]]], rows=1)
        >>> sk.context_conv(x, jnp.ones((3, 1, 1))).values[..., 0].tolist()
        [[3.0, 3.0, 4.0]]
    """
    require_ragged("x", x)
    values, kernel = checks.array("x.values", x.values), checks.array("kernel", kernel)
    checks.floats("x.values", values)
    if kernel.ndim not in (2, 3) or len(kernel) == 0 or values.shape[2:] != kernel.shape[1:2]:
        raise ValueError(
            f"x.values has shape {values.shape} and kernel {kernel.shape}. "
            "Pass [rows, time, inputs] and [window, inputs, outputs], "
            "or a depthwise [window, inputs]."
        )
    window = len(kernel)
    start = -(window // 2) if start is None else checks.integer("start", start, minimum=None)
    dtype, offsets = multiply_dtype(values, kernel), range(start, start + window)
    if checks.integer("stride", stride) == 1:
        y, taps = x, [_neighbour(x, values, offset) for offset in offsets]
    else:
        slots = jnp.arange(x.segment_ids.size, dtype=jnp.int32).reshape(x.segment_ids.shape)
        sources = [jnp.where(_has_neighbour(x, k), slots + k, -1) for k in offsets]
        y = downsample(x.with_values(jnp.stack(sources, axis=2)), stride)
        kept = jnp.unstack(jnp.where(y.mask[..., None], y.values, -1), axis=2)
        taps = [take(flatten_slots(values), each, distinct=True) for each in kept]
    kernel = jnp.asarray(kernel, dtype)
    if kernel.ndim == 3:
        result = jnp.tensordot(jnp.stack(taps, axis=2).astype(dtype), kernel, axes=2)
    else:
        terms = (
            widen(a.astype(dtype)) * w[None, None] for a, w in zip(taps, widen(kernel), strict=True)
        )
        result = functools.reduce(jnp.add, terms).astype(dtype)
    return mark_broken(y.with_values(select(y.mask, result)), x)


@functools.partial(compiling.jit, static_argnames="offset")
def _neighbour(x: Ragged, leaf: Array, offset: int) -> Array:
    """Each step's neighbour ``offset`` steps on in the same sequence, or else zeros."""
    return select(_has_neighbour(x, offset), jnp.roll(leaf, -offset, axis=1))


@functools.partial(compiling.jit, static_argnames="offset")
def _has_neighbour(x: Ragged, offset: int) -> Array:
    # A sequence is contiguous, so a slot of the same row is in it if it has the same id.
    ids, there = x.segment_ids, lax.broadcasted_iota(jnp.int32, x.segment_ids.shape, 1) + offset
    return x.mask & (there >= 0) & (there < ids.shape[1]) & (jnp.roll(ids, -offset, axis=1) == ids)
