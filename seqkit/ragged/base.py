"""The three fields of a ``Ragged``, and the properties that are computed from them.

This base class avoids an import cycle: ``guards``, ``alignment`` and ``sharding`` import it, and
``core`` imports those to define the rest of ``Ragged``.
"""

import dataclasses
import functools
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import AnyArray, PyTree, is_concrete
from seqkit._base.narrowing import narrowed
from seqkit.ragged import cuts, layout


@dataclasses.dataclass(frozen=True, eq=False)
class RaggedBase:
    values: PyTree
    segment_ids: Array
    segment_mask: Array

    _cut = cuts.Cut.NONE

    @property
    def num_segments(self) -> int:
        """The batch's capacity in sequences: the number of ids, used or not."""
        return self.segment_mask.shape[-1]

    @property
    def mask(self) -> Array:
        """bool ``[rows, time]``: true at steps, false at padding."""
        return jnp.asarray(self.segment_ids) >= 0

    @property
    def lengths(self) -> Array:
        """int32 ``[num_segments]``: the steps in each sequence, zero for an unused id.

        Under ``jit``, a sequence whose layout is broken has -1.
        """
        lengths = layout.lengths(self.segment_ids, self.num_segments)
        broken = broken_in(self)
        return lengths if broken is None else jnp.where(broken, -1, lengths)

    @property
    def positions(self) -> Array:
        """int32 ``[rows, time]``: each slot's step within its sequence, zero at padding."""
        return layout.positions(self.segment_ids)

    def with_values(self, values: PyTree) -> Self:
        """A batch with the same layout and other values, ``[rows, time, ...]``."""
        return self._replace(values=checked_values("values", values, self.segment_ids))

    def _replace(self, **fields: PyTree) -> Self:
        """A copy with other fields, and no checks."""
        x = object.__new__(type(self))
        x.__dict__.update(self.__dict__, **fields)
        return x


RaggedT = TypeVar("RaggedT", bound=RaggedBase)


def checked_values(name: str, values: PyTree, ids: AnyArray) -> PyTree:
    """Values as JAX arrays that fit these segment ids. Only padding may be lost by the cast."""
    values = checks.arrays(name, values, narrow=False)
    checks.leading(name, values, ids.shape, "rows, time")

    def convert(path: jax.tree_util.KeyPath, leaf: AnyArray) -> Array:
        if isinstance(leaf, np.ndarray) and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype):
            steps = np.asarray(ids) >= 0 if _is_readable(ids) else None
            leaf = narrowed(name + jax.tree_util.keystr(path), leaf, 2, steps)
        return jnp.asarray(leaf)

    return jax.tree.map_with_path(convert, values)


def _is_readable(array: AnyArray) -> bool:
    return is_concrete(array) and getattr(array, "is_fully_addressable", True)


def has_concrete_layout(x: RaggedBase) -> bool:
    """Whether this process can read the batch's layout now, and so raise an error for it."""
    return _is_readable(x.segment_ids) and _is_readable(x.segment_mask)


def uncut(x: RaggedT) -> RaggedT:
    """The same batch, or an error if ``shard_map`` split it without ``num_shards``."""
    if not x._cut:
        return x
    ids = cuts.checked_ids(x._cut, x.segment_ids, x.segment_mask)
    return x._replace(segment_ids=ids, _cut=cuts.Cut.NONE)


def broken_in(*batches: RaggedBase) -> Array | None:
    """``[num_segments]``: which sequences have a broken layout in any of the batches.

    Concrete batches are skipped, since ``require_ragged`` raises for those. If all are concrete,
    the result is None.
    """
    traced = {
        (id(x.segment_ids), id(x.segment_mask)): x for x in batches if not has_concrete_layout(x)
    }
    flags = [layout.broken(x.segment_ids, x.segment_mask) for x in map(uncut, traced.values())]
    return functools.reduce(jnp.logical_or, flags) if flags else None
