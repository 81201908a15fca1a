"""Notices when ``shard_map`` cuts a batch whose ids count across all of its rows.

Such a batch reaches each device as a tree that is put together in a smaller shape than it was taken
apart in. A batch made with ``num_shards`` has an axis more, and so never pays for the check.
"""

import jax
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import PyTree
from seqkit.ragged import layout

_MESSAGE = (
    "shard_map has cut a batch whose ids count across all of its rows, so each device would take "
    "the others' sequences for empty ones. Make the batch with num_shards, as in "
    "sk.batches(..., num_shards=mesh.size), or leave the rows to jax.jit to divide."
)


class Origin:
    """The shapes of a batch that was taken apart. All are equal, so they change no tree's type."""

    __slots__ = ("ids", "mask")

    def __init__(self, ids: PyTree = None, mask: PyTree = None) -> None:
        self.ids, self.mask = getattr(ids, "shape", ()), getattr(mask, "shape", ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "None"


def guarded(origin: Origin, ids: PyTree, mask: PyTree) -> PyTree:
    """The same ids. If they are one device's cut of a batch, they must make sense alone."""
    if not isinstance(ids, jax.core.Tracer) or not isinstance(mask, jax.Array):
        return ids
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or (ids.ndim, len(origin.ids), mask.ndim) != (2, 2, 1):
        return ids
    if ids.dtype != np.int32 or mask.dtype != bool or ids.shape == origin.ids:
        return ids
    if not any(ids.size * n == np.prod(origin.ids) for n in range(2, mesh.size + 1)):
        return ids
    if mask.shape == origin.mask:
        raise ValueError(_MESSAGE)
    # Batches with ids of their own may have been laid end to end, which only the data can show.
    # Every device must stop, or the others would wait for it.
    broken = lax.pmax(layout.broken(ids, mask).any().astype(np.int32), mesh.manual_axes)
    return ids + lax.cond(broken > 0, _stop, lambda zero: zero, broken)


def _stop(broken: Array) -> Array:
    def on_host(broken: np.ndarray) -> np.ndarray:
        if broken.any():  # Under vmap, both branches run.
            raise ValueError(_MESSAGE)
        return broken

    return jax.pure_callback(on_host, broken, broken, vmap_method="sequential")
