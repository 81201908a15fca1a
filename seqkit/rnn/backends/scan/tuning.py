"""Choices that change the engine's speed and memory, never its results."""

from typing import NamedTuple

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic

_CPU_BLOCK_SLOTS = 2048
_SHRINK_BLOCK_STEPS = 32
_SYMBOLIC_BLOCK_STEPS = 32
_ACCELERATOR_UNROLL = 8


class Tuning(NamedTuple):
    block: int
    """The steps in a block."""
    unroll: int
    keep_products: bool
    """Whether the loop stores each recurrent product, or the backward pass makes them again."""


def choose(rows: int, time: int, *, shrink: bool, remat: int | None, unroll: int | None) -> Tuning:
    """Fills in what the caller left open.

    A CPU is short of arithmetic, so it keeps products, and works in blocks that fit its cache. An
    accelerator is short of kernel launches, so it unrolls, stores as little as it can in a step,
    and takes one large block.
    """
    cpu = hardware.on_cpu()
    unroll = unroll or (1 if cpu else _ACCELERATOR_UNROLL)
    if is_symbolic(rows, time):
        return Tuning(remat or _SYMBOLIC_BLOCK_STEPS, 1, keep_products=cpu)
    if remat:
        block = min(remat, time)
    elif shrink:
        block = _even(time, _SHRINK_BLOCK_STEPS)
    else:
        block = _even(time, max(8, _CPU_BLOCK_SLOTS // max(rows, 1))) if cpu else time
    # A loop that unrolling does not divide would be compiled twice.
    unroll = max(1, min(unroll, block))
    return Tuning(max(1, -(-block // unroll)) * unroll, unroll, keep_products=cpu)


def _even(time: int, limit: int) -> int:
    """The block size, from half of ``limit`` up to it, that pads the last block least."""
    if time <= limit:
        return time
    return min(range(limit, limit // 2, -1), key=lambda size: -time % size)
