"""Schedules the chunks of all sequences on parallel lanes, so that the loop over them is short.

This is McNaughton's wrap-around rule. The chunks fill lane 0, then lane 1 and so on, with no gaps.
A sequence that wraps around runs its first chunks at the start of the next lane, and its other
chunks at the end of the previous one. For sequences ``a``, ``b`` and ``c``, in 4 iterations:

    lane 0:  a0 a1 a2 b2
    lane 1:  b0 b1 c0 c1

No sequence is longer than a lane, so its two parts never overlap in time.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic, take
from seqkit.ragged.blocks import Blocks


def schedule(blocks: Blocks) -> tuple[Blocks, Array]:
    """Reorders chunks by iteration, and then by lane. A CPU gets one lane.

    Returns:
        The reordered chunks, whose ``first`` has no meaning any more, and their sequences' ids as
        ``[iterations, lanes]``, with -1 for an idle chunk. A single lane has no axis.
    """
    iterations, lanes = _shape(blocks)
    if lanes == 1:
        return blocks, blocks.owner
    counts = jnp.maximum((blocks.lengths + blocks.size - 1) // blocks.size, 1)
    wrapped = jnp.maximum(blocks.first % iterations + counts - iterations, 0)

    def rotated(chunks: Array, direction: int) -> Array:
        """Rotates each sequence's chunks by the number of them that wrap around."""
        owner = take(blocks.owner + 1, chunks) - 1
        first, count, shift = take((blocks.first, counts, wrapped), owner)
        return jnp.where(owner < 0, -1, first + (chunks - first + direction * shift) % count)

    iteration, lane = jnp.indices((iterations, lanes), jnp.int32)
    source = rotated(lane * iterations + iteration, 1).ravel()
    lane, iteration = jnp.divmod(
        rotated(jnp.arange(len(blocks.owner), dtype=jnp.int32), -1), iterations
    )
    chunk, step = jnp.divmod(blocks.places, blocks.size)
    places = take(iteration * lanes + lane, chunk) * blocks.size + step
    reordered = dataclasses.replace(
        blocks,
        owner=take(blocks.owner + 1, source) - 1,
        positions=take(blocks.positions, source),
        slots=take(blocks.slots + 1, source) - 1,
        places=jnp.where(chunk < 0, -1, places),
    )
    return reordered, reordered.owner.reshape(iterations, lanes)


def _shape(blocks: Blocks) -> tuple[int, int]:
    """The fewest iterations that fit a whole row in a lane, and add at most 1/16 of idle chunks."""
    chunks, time = blocks.owner.shape[0], blocks.places.shape[1]
    if hardware.on_cpu() or is_symbolic(chunks, time) or time == 0:
        return chunks, 1
    longest = -(-time // blocks.size)
    lanes = max((chunks + chunks // 16) // longest, 1)
    return max(longest, -(-chunks // lanes)), lanes
