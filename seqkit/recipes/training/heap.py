"""Stops the C allocator from returning memory to the system between steps."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_heap() -> None:
    """Tells glibc to keep freed memory for reuse. Without glibc, it does nothing.

    On a CPU, XLA allocates a step's buffers afresh, and glibc unmaps them when they are freed. The
    resulting page faults can take a quarter of a recipe's time. The setting affects the whole
    process, so only programs call this, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_ARENA_MAX, 1)):
            mallopt(setting, value)
