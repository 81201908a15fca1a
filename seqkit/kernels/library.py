"""Finds the build of an operation's C++ kernel for this CPU, and registers it with XLA."""

import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import jax

from seqkit.kernels.choice import Refusal

Direction = Literal["forward", "backward"]
INSTRUCTION_SETS = ("avx512bf16", "avx512", "avx2", "neon", "portable")
"""Fastest first. Each has a separate shared library, so none can use another's instructions."""

_INSTALL = "Install a C++17 compiler (GCC or Clang) and then reinstall seqkit"
_REBUILD = (
    "Install scikit-build-core and cmake, and then reinstall seqkit with --no-build-isolation"
)


class _UnavailableError(Exception):
    """A library cannot be loaded. The arguments are those of a ``Refusal``."""


@dataclasses.dataclass(frozen=True)
class Library:
    """The shared libraries that were built from one folder of ``native/``.

    Attributes:
        operation: The folder's name.
        interface: The interface version that Python expects. It must equal ``kInterface`` in C++.
    """

    operation: str
    interface: int

    def unavailable(self) -> Refusal | None:
        try:
            return _register(self, self.chosen())
        except _UnavailableError as error:
            return Refusal(*error.args)

    def runnable(self) -> tuple[str, ...]:
        """Returns the instruction sets that were built and that this CPU supports."""
        return _runnable(self)

    def chosen(self) -> str:
        """Returns the fastest runnable instruction set, or the one that ``SEQKIT_ISA`` names."""
        name = os.environ.get("SEQKIT_ISA") or self.runnable()[0]
        if name not in self.runnable():
            raise ValueError(f"SEQKIT_ISA is {name!r}. Unset it, or use one of {self.runnable()}.")
        return name

    def target(self, direction: Direction) -> str:
        """Returns a pass's FFI target name. The library must not be ``unavailable``."""
        _register(self, self.chosen())
        return _target(self, self.chosen(), direction)

    def workspace_bytes(self, direction: Direction, attributes: Sequence[int]) -> int:
        measure, count = _open(self, self.chosen()).SeqkitWorkspaceBytes, len(attributes)
        measure.restype = ctypes.c_size_t
        return measure((ctypes.c_int64 * count)(*attributes), count, direction == "backward")


def _target(library: Library, name: str, direction: Direction) -> str:
    return f"seqkit_{direction}_{name}_{library.operation}_v{library.interface}"


@functools.cache
def _runnable(library: Library) -> tuple[str, ...]:
    has = _open(library, "portable").SeqkitCpuHas
    return tuple(name for name in INSTRUCTION_SETS if _path(library, name) and has(name.encode()))


@functools.cache
def _register(library: Library, name: str) -> Refusal | None:
    # Start XLA's backend first. Otherwise it defers the registration, and if that then fails, the
    # backend does not start at all.
    jax.devices()
    for direction in get_args(Direction):
        handler = jax.ffi.pycapsule(getattr(_open(library, name), f"Seqkit{direction.title()}"))
        try:
            jax.ffi.register_ffi_target(_target(library, name, direction), handler, platform="cpu")
        except jax.errors.JaxRuntimeError:
            return Refusal(f"was built for another XLA than jax {jax.__version__}'s", _REBUILD)
    return None


@functools.cache
def _open(library: Library, name: str) -> ctypes.CDLL:
    if (path := _path(library, name)) is None:
        raise _UnavailableError("was not built when seqkit was installed", _INSTALL)
    try:
        opened = ctypes.CDLL(str(path))
        interface = opened.SeqkitInterface()
    except (OSError, AttributeError) as error:
        raise _UnavailableError(f"cannot be loaded: {error}", _INSTALL) from error
    if interface != library.interface:
        raise _UnavailableError("was built from other sources", "Install seqkit again")
    return opened


def _path(library: Library, name: str) -> Path | None:
    # In an editable install, the package's path also includes its folder in site-packages.
    folders = sys.modules["seqkit.kernels"].__path__
    paths = (Path(folder, f"lib{library.operation}_{name}.so") for folder in folders)
    return next((path for path in paths if path.exists()), None)
