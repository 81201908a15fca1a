"""Pools windows of steps, into a narrower batch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import checks, compiling
from seqkit._base.arrays import at_most, is_concrete, mark_invalid, put
from seqkit.ops.pooling import MODES, Mode, reduced
from seqkit.ragged import Ragged, assemble, layout, mark_broken, require_ragged
from seqkit.ragged.sharding import by_rows


@by_rows()
def downsample(x: Ragged, stride: int, mode: Mode = "first", *, time: int | None = None) -> Ragged:
    """Pools every ``stride`` steps of a sequence into one, leaving ``ceil(length / stride)``.

    The result has the same number of rows, and is narrower. If there is a row for each id, its
    width is ``ceil(time / stride)``. Otherwise it is up to ``num_segments`` slots wider than that,
    since each sequence may end in a partial window, and all of them might share a row.

    Args:
        x: Values ``[rows, time, ...]``, or a pytree of them.
        stride: The size of a window.
        mode: As in ``pool``. A last window that is not full pools only the steps that it has.
        time: A narrower width, if you know that it is enough. If it is not, that is an error, or
            under ``jit`` makes every sequence NaN.

    Examples:
        >>> x = sk.pack([[1, 2, 3, 4, 5], [6, 7]])
        >>> sk.downsample(x, 2, "sum").values.tolist()
        [[3, 7, 5], [13, 0, 0]]
    """
    require_ragged("x", x)
    checks.choice("mode", mode, MODES)
    stride = min(checks.integer("stride", stride), 2**30)
    (rows, width), segments = x.segment_ids.shape, x.num_segments
    row_per_id = at_most(segments - rows, 0)
    if time is None:
        spare = (stride - 1) * (1 if row_per_id else segments)
        time = jax.core.min_dim((width + spare) // stride, width)
    y, needed = _downsample(x, stride, mode, checks.integer("time", time, minimum=0), row_per_id)
    if is_concrete(needed) and int(needed) > time:
        raise ValueError(f"time is {time}, but a row of the result needs {needed}. Raise time.")
    return mark_broken(y, x)


@functools.partial(compiling.jit, static_argnames=("stride", "mode", "time", "row_per_id"))
def _downsample(
    x: Ragged, stride: int, mode: Mode, time: int, row_per_id: bool
) -> tuple[Ragged, Array]:
    """The result, and the width that it needs."""
    ids, rows = x.segment_ids, x.segment_ids.shape[0]
    starts_window = x.mask & (x.positions % stride == 0)
    if row_per_id:
        row, column = ids & ~layout.FAULT, x.positions // stride
    else:
        row = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        column = jnp.cumsum(starts_window, axis=1, dtype=jnp.int32) - 1
    windows = jnp.where(x.mask & (row < rows) & (column < time), row * time + column, -1)
    # Each window is a sequence of its own, whose id is its slot in the result.
    pooled = reduced(
        assemble(x.values, windows, jnp.ones(rows * time, bool)), mode, jnp.zeros((), int)
    )
    values = jax.tree.map(lambda leaf: leaf.reshape(rows, time, *leaf.shape[1:]), pooled)
    nothing = jnp.full_like(ids, -1, shape=rows * time)
    new_ids = put(nothing, jnp.where(starts_window, windows, -1), ids).reshape(rows, time)
    needed = jnp.where(x.mask, column + 1, 0).max(initial=0)
    # Whole sequences may have been dropped. An id out of range marks them all as broken.
    new_ids = jnp.where(needed > time, -2, new_ids)
    return assemble(mark_invalid(needed > time, values), new_ids, x.segment_mask), needed
