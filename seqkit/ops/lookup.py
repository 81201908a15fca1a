"""Embedding lookup, and passing results between the levels of a nested batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from seqkit._base import checks, compiling, meshes
from seqkit._base.arrays import (
    PyTree,
    align,
    as_index,
    can_mark_invalid,
    flatten_slots,
    is_concrete,
    is_weight_type,
    mark_invalid,
    widen,
)
from seqkit._base.gradient_sharding import with_sharded_gradients
from seqkit.ops.matmul import as_arrays, shares, take_rows
from seqkit.ragged import Ragged, laid_out_like, mark_broken, mark_invalid_slots, require_ragged
from seqkit.ragged.sharding import on_every_device


def lookup(table: PyTree, ids: Ragged) -> Ragged:
    """Replaces each id with its row of ``table``.

    Use it for embeddings, or to pass one result per sequence up a level of a nested batch.

    An id outside the table, including a negative one, is an error. Under ``jit`` it gives NaN or,
    from a table of integers, a marker that a further ``lookup`` turns into NaN. Padding may hold
    any id.

    Args:
        table: ``[size, ...]``, or a pytree of such arrays, or a weight that ``matmul`` takes.
        ids: Integers ``[rows, time, ...]``.

    Returns:
        Sequences laid out like ``ids``, zero at padding.

    Examples:
        >>> y = sk.lookup(jnp.array([10.0, 11.0, 12.0]), sk.pack([[2, 0], [1]]))
        >>> y.values.tolist()
        [[12.0, 10.0], [11.0, 0.0]]
    """
    if is_weight_type(table):
        size = table.shape[0]
    else:
        table, size = checks.table("table", as_arrays(table), "size")
    require_ids("ids", ids, size, f"The table has {size} rows, so ids run from 0 to {size - 1}.")
    rows, bad = _lookup(table, ids)
    rows = ids.with_values(rows)
    if not is_concrete(ids.values) and not can_mark_invalid(rows.values):
        rows = mark_invalid_slots(rows, bad)
    return mark_broken(rows, ids)


def require_ids(name: str, ids: Ragged, size: int, remedy: str) -> None:
    """Checks that a batch holds integers and, if they are concrete, that they are in range."""
    require_ragged(name, ids)
    values = checks.integers(f"{name}.values", ids.values)
    if is_concrete(ids):
        real = np.asarray(ids.segment_ids) >= 0
        checks.in_range(f"{name}.values", values, size, remedy, where=align(real, values))


@compiling.jit
def _lookup(table: PyTree, ids: Ragged) -> tuple[PyTree, Array]:
    """The rows, and which slots hold a bad id."""
    index, bad = as_index(ids.values, jax.tree.leaves(table, is_weight_type)[0].shape[0])
    real = align(ids.mask, index)
    index = jnp.where(real, index, -1)
    rows = jax.tree.map(lambda leaf: _rows(leaf, index), table, is_leaf=is_weight_type)
    rows = mark_invalid(real & bad, rows)
    return rows, (real & bad).any(axis=tuple(range(2, bad.ndim)))


def _rows(table: Any, index: Array) -> Array:
    """``take_rows``, from a table that tensor parallelism may have divided by vocabulary.

    The partitioner has each device read the ids in its share, and adds up the results. But if FSDP
    divides the table too, it gathers the vocabulary instead, so the FSDP axes are gathered first.
    """
    axes = shares.find(table, 0, index) if len(table.shape) == 2 else None
    if axes is not None and axes.mesh.auto_axes:
        # A jit gives the call a name, by which sparse_value_and_grad knows that it is no other use.
        table = jax.jit(with_sharded_gradients)(table)
    if axes is None or not (axes.rows and axes.parts > 1):
        return take_rows(table, index)

    def placed(array: Array, spec: PartitionSpec) -> Array:
        return meshes.constrained(array, axes.mesh, spec)

    table = jax.tree.map(placed, table, shares.leaf_specs(table, axes.along(0)))
    return placed(take_rows(table, placed(index, axes.by_rows.spec)), axes.by_rows.spec)


@on_every_device
def descend(results: Ragged, outer: Ragged, inner: Ragged) -> PyTree:
    """Passes an outer level's results down a level, the reverse of ``lookup(table, outer)``.

    Use the result as the inner level's ``initial_state``, or ``expand`` it over ``inner``.

    Args:
        results: One value for each step of ``outer``, laid out like it.
        outer: The level whose steps are indices into ``inner``.
        inner: The level below.

    Returns:
        ``[inner.num_segments, ...]``. A sequence that ``outer`` does not list gets zeros, and one
        that it lists several times gets the sum.

    Examples:
        >>> documents, sentences = sk.pack_nested([[[7, 7], [7]], [[7]]])
        >>> place = documents.with_values(documents.positions)
        >>> sk.descend(place, documents, sentences).tolist()
        [0, 1, 0]
    """
    require_ragged("inner", inner)
    size = inner.num_segments
    require_ids("outer", outer, size, f"inner has {size} ids. Pass the level just above it.")
    checks.shape("outer.values", outer.values, outer.segment_ids.shape, "[rows, time]")
    results = laid_out_like("results", results, "outer", outer)
    results = mark_broken(results, results, outer)
    index, bad = as_index(outer.values, size)
    index = jnp.where(outer.mask, index, -1).ravel()

    def gather(leaf: Array) -> Array:
        return jax.ops.segment_sum(widen(leaf), index, size).astype(leaf.dtype)

    # A bad index belongs to no inner sequence, so the fault is shown in all of them.
    faulty = jnp.broadcast_to((bad & outer.mask).any(), (size,))
    return mark_invalid(faulty, jax.tree.map(gather, flatten_slots(results.values)))
