"""Cuts sequences into blocks of one size, each of which holds steps of only one sequence.

Masking cannot isolate sequences inside a matmul over steps, since zero times NaN is NaN. These
blocks need no mask between sequences, and every sequence starts at the start of a block.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import PyTree, is_symbolic, take
from seqkit._base.permuting import permute
from seqkit.ragged import layout
from seqkit.ragged.core import Ragged


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The blocks of sequence 0, then those of sequence 1 and so on, and then unused blocks.

    Attributes:
        owner: ``[blocks]``, the id of each block's sequence, or -1.
        positions: ``[blocks, size]``, each entry's step within that sequence.
        slots: ``[blocks, size]``, where that step lies along the flattened rows, or -1.
        places: ``[rows, time]``, where each slot lies along the flattened blocks, or -1.
        first: ``[num_segments]``, each sequence's first block.
        lengths: ``[num_segments]``, in steps.
    """

    owner: Array
    positions: Array
    slots: Array
    places: Array
    first: Array
    lengths: Array

    @staticmethod
    def of(x: Ragged, size: int, *, reverse: bool = False) -> "Blocks":
        """The blocks of ``x``. With ``reverse``, positions count from each sequence's end."""
        ids, segments = x.segment_ids, x.num_segments
        start, end = layout.bounds(ids, segments)
        lengths = layout.lengths(ids, segments)
        counts = (lengths + size - 1) // size
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        # Each sequence wastes less than a block, and has no more blocks than would fill a row.
        most = jax.core.min_dim(
            (ids.size + segments * (size - 1)) // size, segments * -(-ids.shape[1] // size)
        )
        most = jax.core.max_dim(jax.core.min_dim(most, ids.size), 1)
        each = jnp.arange(most, dtype=jnp.int32)
        owner = owners(ends, each)
        first, sequence_start, sequence_end, length = take(
            (ends - counts, start, end, lengths), owner
        )
        positions = (each - first)[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        slots = (
            sequence_end[:, None] - positions if reverse else sequence_start[:, None] + positions
        )

        first, sequence_start, sequence_end = take((ends - counts, start, end), ids)
        here = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
        places = first * size + (sequence_end - here if reverse else here - sequence_start)
        inside = (ids >= 0) & (ids < segments) & (here >= sequence_start) & (here <= sequence_end)
        slots, places = (
            jnp.where(positions < length[:, None], slots, -1),
            jnp.where(inside, places, -1),
        )
        return Blocks(owner, positions, slots, places, ends - counts, lengths)

    @property
    def size(self) -> int:
        return self.slots.shape[1]

    def gather(self, tree: PyTree) -> PyTree:
        """From ``[rows, time, heads, width]`` to zero-padded ``[blocks, heads, size, width]``."""
        return jax.tree.map(lambda leaf: permute(leaf, *self._indices(leaf.shape[2])), tree)

    def scatter(self, blocked: Array) -> Array:
        """The inverse of ``gather``, zero at padding."""
        return permute(blocked, *self._indices(blocked.shape[1])[::-1])

    def _indices(self, heads: int) -> tuple[Array, Array]:
        head = jnp.arange(heads, dtype=jnp.int32)[None]
        block, step = jnp.divmod(self.places[..., None], self.size)
        return self.slots[:, None] * heads + head[..., None], (
            block * heads + head[None]
        ) * self.size + step


def owners(ends: Array, items: Array) -> Array:
    """For each item, the index of the range that holds it, or -1.

    The ranges are consecutive, start at 0, and end at ``ends``.
    """
    if ends.size == 0:
        return jnp.full_like(items, -1)
    if is_symbolic(ends.size):  # searchsorted needs a static size, so bisect in a loop.

        def halve(iteration: Array, found: Array) -> Array:
            further = found + (jnp.int32(2**30) >> iteration)
            return jnp.where(
                (further <= ends.size) & (take(ends, further - 1) <= items), further, found
            )

        found = lax.fori_loop(jnp.int32(0), jnp.int32(31), halve, jnp.zeros_like(items))
    else:
        found = jnp.searchsorted(ends, items, side="right", method="scan_unrolled").astype(
            jnp.int32
        )
    return jnp.where(items < ends[-1], found, -1)


def block_size(x: Ragged, largest: int) -> int:
    """A power of two, small enough that padding to whole blocks adds at most about half."""
    slots, time, segments = x.segment_ids.size, x.segment_ids.shape[1], x.num_segments
    if is_symbolic(slots, time, segments):
        return largest
    size = largest
    while size > 1 and (size >= 2 * time or 2 * size * segments > slots):
        size //= 2
    return size
