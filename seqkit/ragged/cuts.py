"""Detects a batch that ``shard_map`` has split although it was not made with ``num_shards``.

The segment ids of such a batch count across all of its rows, so each device would take the other
devices' sequences for empty ones. The sign is that JAX unflattens the pytree with a smaller shape
than it was flattened with. Unflattening must not raise, so it only records a ``Cut`` on the batch,
and the next operation raises when it checks the layout. A batch made with ``num_shards`` has an
extra leading axis, so it never pays for this check.
"""

import enum
import math

import jax
import numpy as np
from jax import Array, lax

from seqkit.ragged import layout

_MESSAGE = (
    "shard_map has cut a batch whose ids count across all of its rows, so each device would take "
    "the others' sequences for empty ones. Make the batch with num_shards, as in "
    "sk.batches(..., num_shards=mesh.size), or leave the rows to jax.jit to divide."
)


class Cut(enum.IntEnum):
    NONE = 0
    ROWS = 1
    """The rows were split and ``segment_mask`` was not, which is always wrong."""
    ROWS_AND_MASK = 2
    """Both were split. That is valid for separate batches concatenated, so the data decides."""


class Origin:
    """A batch's static pytree data: the shapes that it was flattened with, and its ``Cut``."""

    cut = Cut.NONE

    def __init__(self, ids: object = None, mask: object = None, cut: Cut = Cut.NONE) -> None:
        self.ids: tuple[int, ...] = getattr(ids, "shape", ())
        self.mask: tuple[int, ...] = getattr(mask, "shape", ())
        self.cut = cut

    def cut_into(self, ids: object, mask: object) -> Cut:
        """The ``Cut`` of a batch unflattened from these leaves, which may be placeholders."""
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.manual_axes:
            return Cut.NONE
        if self.cut or not isinstance(ids, jax.core.Tracer) or not isinstance(mask, jax.Array):
            return self.cut
        form = ids.ndim, len(self.ids), mask.ndim, ids.dtype, mask.dtype
        if form != (2, 2, 1, np.int32, bool) or ids.shape == self.ids:
            return Cut.NONE
        if not any(ids.size * n == math.prod(self.ids) for n in range(2, mesh.size + 1)):
            return Cut.NONE
        return Cut.ROWS if mask.shape == self.mask else Cut.ROWS_AND_MASK

    def __eq__(self, other: object) -> bool:
        """Only ``Cut.ROWS`` changes the tree structure, so that ``jit`` retraces and raises."""
        return isinstance(other, Origin) and (self.cut == Cut.ROWS) == (other.cut == Cut.ROWS)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "cut by shard_map" if self.cut == Cut.ROWS else "None"


def checked_ids(cut: Cut, ids: Array, mask: Array) -> Array:
    """Returns the ids, after checking that a shard of a batch is a valid batch by itself."""
    if cut == Cut.ROWS:
        raise ValueError(_MESSAGE)
    if not cut or not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return ids
    # Every device must stop, or the others would wait for it.
    broken = lax.pmax(layout.broken(ids, mask).any().astype(np.int32), axes)
    return ids + lax.cond(broken > 0, _stop, lambda zero: zero, broken)


def _stop(broken: Array) -> Array:
    def on_host(broken: np.ndarray) -> np.ndarray:
        if broken.any():  # Under vmap, both branches run.
            raise ValueError(_MESSAGE)
        return broken

    return jax.pure_callback(on_host, broken, broken, vmap_method="sequential")
