"""Stops the C allocator from returning memory to the system between steps."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_heap() -> None:
    """On a CPU, XLA allocates a step's buffers afresh, and glibc unmaps them when they are freed.

    Touching the pages again can take a quarter of a recipe's time. This changes the whole
    process, so only programs call it, never the library. Without glibc it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_ARENA_MAX, 1)):
            mallopt(setting, value)
