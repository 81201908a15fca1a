"""Settings that affect the scan's speed and memory, but never its results."""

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
    """Whether to store each recurrent matmul's result, rather than recompute it for gradients."""


def choose(rows: int, time: int, *, shrink: bool, remat: int | None, unroll: int | None) -> Tuning:
    """Chooses the settings that the caller did not give.

    A CPU is limited by arithmetic, so it stores matmul results, and uses blocks that fit in its
    cache. An accelerator is limited by kernel launches, so it unrolls the loop, stores as little as
    possible in each step, and uses one large block.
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
    # If unroll did not divide the block size, the loop's body would be compiled twice.
    unroll = max(1, min(unroll, block))
    return Tuning(max(1, -(-block // unroll)) * unroll, unroll, keep_products=cpu)


def _even(time: int, limit: int) -> int:
    """Returns the block size between ``limit / 2`` and ``limit`` that needs the least padding."""
    if time <= limit:
        return time
    return min(range(limit, limit // 2, -1), key=lambda size: -time % size)
