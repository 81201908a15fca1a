"""Finds the build of the C++ kernel that suits this CPU, and registers it with XLA."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import jax

from seqkit.rnn.backends.call import Refusal

INSTRUCTION_SETS = ("avx512bf16", "avx512", "avx2", "neon", "portable")
"""The fastest first. Each is a shared library of its own, so no instruction leaks into another."""

_INTERFACE = 1  # As kInterface in native/ffi.cc.
_REBUILD = "Install a C++17 compiler (GCC or Clang) and then seqkit again"


class _UnavailableError(Exception):
    """Its arguments are those of a ``Refusal``."""


def unavailable() -> Refusal | None:
    try:
        _register(chosen())
    except _UnavailableError as error:
        return Refusal(*error.args)
    return None


@functools.cache
def runnable() -> tuple[str, ...]:
    """The instruction sets that were built, and that this CPU has."""
    has = _open("portable").SeqkitCpuHas
    return tuple(name for name in INSTRUCTION_SETS if _path(name) and has(name.encode()))


def chosen() -> str:
    """The fastest of those, unless the environment names another."""
    name = os.environ.get("SEQKIT_ISA") or runnable()[0]
    if name not in runnable():
        raise ValueError(f"SEQKIT_ISA is {name!r}. Unset it, or use one of {runnable()}.")
    return name


def target(direction: str) -> str:
    """The name under which XLA knows the "forward" or the "backward" pass."""
    return _register(chosen())[direction]


def workspace_bytes(direction: str, *shape: int) -> int:
    """``shape`` holds the fields of ``Shape`` in native/layer.h."""
    measure = _open(chosen()).SeqkitWorkspaceBytes
    measure.restype = ctypes.c_size_t
    return measure((ctypes.c_int64 * len(shape))(*shape), direction == "backward")


@functools.cache
def _register(name: str) -> dict[str, str]:
    targets = {way: f"seqkit_{way}_{name}_v{_INTERFACE}" for way in ("forward", "backward")}
    for way, known_as in targets.items():
        handler = getattr(_open(name), f"Seqkit{way.title()}")
        jax.ffi.register_ffi_target(known_as, jax.ffi.pycapsule(handler), platform="cpu")
    return targets


@functools.cache
def _open(name: str) -> ctypes.CDLL:
    if (path := _path(name)) is None:
        raise _UnavailableError("was not built when seqkit was installed", _REBUILD)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise _UnavailableError(f"cannot be loaded: {error}", _REBUILD) from error
    if library.SeqkitInterface() != _INTERFACE:
        raise _UnavailableError("was built from other sources", "Install seqkit again")
    return library


def _path(name: str) -> Path | None:
    # In an editable install, the package's path holds the environment's folder too.
    paths = (Path(folder, f"lib{name}.so") for folder in sys.modules[__package__].__path__)
    return next((path for path in paths if path.exists()), None)
