"""Some rows of a table: a sparse gradient, or a sparse update."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import PyTree, is_concrete, mark_invalid, put, take, varying_axes
from seqkit._base.summary import layer_repr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """A table that is zero except in some rows, like TensorFlow's ``IndexedSlices``.

    Arithmetic by ``jax.tree.map``, ``psum`` or a plain optimiser would change its ids too. That is
    an error, or under ``jit`` gives NaN. Scale the loss instead, and use ``sum_over``.

    Attributes:
        ids: int32 ``[count]``, distinct and increasing. Unused entries at the end hold ``size``.
        values: ``[count, ...]``, zero in the unused entries.
        size: How many rows the table has.
        seal: Always 1. Any other value shows that arithmetic was mapped over the leaves.

    Examples:
        >>> sk.SparseRows.of(jnp.array([2, 0, 2]), jnp.ones(3), 4).to_dense().tolist()
        [1.0, 0.0, 2.0, 0.0]
    """

    ids: Array
    values: Array
    size: int = dataclasses.field(metadata={"static": True})
    seal: Array = dataclasses.field(repr=False)

    __repr__ = layer_repr

    @classmethod
    def of(cls, ids: Array, values: Array, size: int) -> SparseRows:
        """Adds up the rows ``[count, ...]`` of ids that repeat, and drops ids out of range."""
        ids = jnp.where((ids >= 0) & (ids < size), ids, size).astype(jnp.int32)
        distinct, places = jnp.unique(
            ids, return_inverse=True, size=min(ids.size, size), fill_value=size
        )
        places = jnp.where(ids < size, places, -1)
        return cls(distinct, jax.ops.segment_sum(values, places, len(distinct)), size, jnp.int32(1))

    def to_dense(self) -> Array:
        """The whole table, ``[size, ...]``."""
        values = self.checked().values
        return put(jnp.zeros((self.size, *values.shape[1:]), values.dtype), self.ids, values)

    def sum_over(self, axis_name: Hashable) -> SparseRows:
        """Sums over devices inside ``shard_map``, like ``psum``, sending only these rows."""
        rows, to = self.checked(), "invarying" if varying_axes(self) else "varying"
        ids, values = lax.all_gather((rows.ids, rows.values), axis_name, tiled=True, to=to)
        return self.of(ids, values, self.size)

    def checked(self) -> SparseRows:
        """Returns the same rows, after checking that no arithmetic has changed their ids."""
        if self.ids.dtype != jnp.int32 or (is_concrete(self.seal) and self.seal != 1):
            raise TypeError(
                "Arithmetic has changed the ids of a SparseRows. Put every Optax transformation "
                "inside sk.lazy, scale the loss and not its gradient, and use sum_over for psum."
            )
        return dataclasses.replace(self, values=mark_invalid(self.seal != 1, self.values))

    def pick(self, table: Array) -> Array:
        """Gathers the same rows from another table."""
        return take(table, self.ids, distinct=True)


def is_sparse(node: object) -> bool:
    return isinstance(node, SparseRows)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Adds updates to parameters, as Optax's function does, where some may be ``SparseRows``.

    Donate the parameters to ``jit``, or XLA must copy each table to change a few of its rows.
    """

    def added(param: Array, update: Array | SparseRows | None) -> Array:
        if isinstance(update, SparseRows):
            if update.size != len(param):
                raise ValueError(
                    f"An update is for {update.size} rows, but its table has {len(param)}. "
                    "Pass matching trees."
                )
            # Arithmetic may have moved every id out of range, and then the fault would not show.
            ids = jnp.where(
                update.seal == 1, update.ids, jnp.arange(len(update.ids), dtype=jnp.int32)
            )
            return put(param, ids, update.checked().values.astype(param.dtype), add=True)
        if param is None or update is None:
            return param
        return jnp.asarray(param + update).astype(jnp.asarray(param).dtype)

    return jax.tree.map(added, params, updates, is_leaf=lambda node: node is None)
