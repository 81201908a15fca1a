"""Notices when ``shard_map`` cuts a batch whose ids count across all of its rows.

Such a batch reaches each device as a tree that is put together in a smaller shape than it was taken
apart in. That only leaves a note on it, which operations read where they check its layout. A batch
made with ``num_shards`` has an axis more, and so never pays for the check.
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
    """The rows were divided and ``segment_mask`` was not, which is always wrong."""
    ROWS_AND_MASK = 2
    """This is right for batches with ids of their own, laid end to end. Only the data can show."""


class Origin:
    """The static part of a batch's tree: the shapes that it was taken apart in, and its note."""

    cut = Cut.NONE

    def __init__(self, ids: object = None, mask: object = None, cut: Cut = Cut.NONE) -> None:
        self.ids: tuple[int, ...] = getattr(ids, "shape", ())
        self.mask: tuple[int, ...] = getattr(mask, "shape", ())
        self.cut = cut

    def cut_into(self, ids: object, mask: object) -> Cut:
        """The note for a batch that is put together from these, which may be placeholders."""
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
        """Only a batch that is sure to be wrong is another type of tree, which jit traces anew."""
        return isinstance(other, Origin) and (self.cut == Cut.ROWS) == (other.cut == Cut.ROWS)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "cut by shard_map" if self.cut == Cut.ROWS else "None"


def checked_ids(cut: Cut, ids: Array, mask: Array) -> Array:
    """The same ids. If they are one device's cut of a batch, they must make sense alone."""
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
