"""A device's share of an axis that holds several sections, such as a fused projection's outputs.

Such a matrix is stored in equal runs of columns, which do not coincide with a device's heads. The
functions here run under ``shard_map``.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import select
from seqkit._base.division import Sections
from seqkit._base.meshes import Names
from seqkit.ops.matmul import matmul


def divide(split: Sections, parts: int) -> bool:
    """Whether each section's heads go evenly to the devices, or the devices to its heads."""
    return all(heads % parts == 0 or parts % heads == 0 for heads, _ in split.sections)


def own(array: Array, split: Sections, tensor: Names) -> Array:
    """This device's heads of each section, side by side."""
    runs = _runs(split, tensor)
    pieces = [lax.dynamic_slice_in_dim(array, start, size, split.axis) for start, size, _ in runs]
    return jnp.concatenate(pieces, split.axis)


def joined(share: Array, split: Sections, tensor: Names) -> Array:
    """The whole array, on every device, from the shares that ``own`` gives."""
    shape, taken = list(share.shape), 0
    shape[split.axis] = sum(heads * size for heads, size in split.sections)
    whole = jnp.zeros(shape, share.dtype)
    for start, size, first in _runs(split, tensor):
        piece = select(first, lax.slice_in_dim(share, taken, taken + size, axis=split.axis))
        whole, taken = (
            lax.dynamic_update_slice_in_dim(whole, piece, start, split.axis),
            taken + size,
        )
    return lax.psum(whole, tensor)


def _runs(split: Sections, tensor: Names) -> Iterator[tuple[Array, int, Array]]:
    """The start and size of this device's part of each section, and if it is the first with it."""
    index, parts, offset = lax.axis_index(tensor), lax.axis_size(tensor), 0
    for heads, size in split.sections:
        start = offset + index * heads // parts * size
        yield start, max(heads // parts, 1) * size, index * heads % parts == 0
        offset += heads * size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Fused:
    """The columns of a device's own heads, as a weight type. The devices exchange their products.

    Attributes:
        stored: The run of columns that this device stores, as a weight of any type.
    """

    stored: Any
    split: Sections = dataclasses.field(metadata={"static": True})
    tensor: Names = dataclasses.field(metadata={"static": True})
    parts: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        columns = (max(heads // self.parts, 1) * size for heads, size in self.split.sections)
        return self.stored.shape[0], sum(columns)

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __rmatmul__(self, x: Array) -> Array:
        y = lax.all_gather(matmul(x, self.stored), self.tensor, axis=x.ndim - 1, tiled=True)
        return own(y, self.split._replace(axis=x.ndim - 1), self.tensor)
