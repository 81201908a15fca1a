"""Choices that change the engine's speed and memory, never its results."""

from seqkit._platform import on_cpu

_CPU_BLOCK_SLOTS = 1024
_SHRINK_BLOCK_STEPS = 32


def block_steps(rows: int, time: int, *, shrink: bool) -> int:
    """How many steps make a block, spread so that the last block has little padding.

    A CPU does best when a block's products fit its cache, an accelerator with one large block.
    """
    if shrink:
        limit = _SHRINK_BLOCK_STEPS
    elif on_cpu():
        limit = max(8, _CPU_BLOCK_SLOTS // max(rows, 1))
    else:
        return time
    count = max(1, -(-time // limit))
    return -(-time // count)
