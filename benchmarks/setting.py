"""Where the benchmark runs, at what sizes, and which peers can be had there."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax

T = TypeVar("T")

REHEARSING = bool(os.environ.get("SEQKIT_REHEARSE"))
"""Whether a CPU is walking through a GPU's cases, at toy sizes."""

missing: dict[str, str] = {}
"""The peers and the sides that were left out, and why."""


def on_cpu() -> bool:
    return jax.default_backend() == "cpu" and not REHEARSING


def uses_tf32() -> bool:
    """Whether a GPU multiplies float32 in TF32, as it does unless JAX is told otherwise."""
    return jax.default_matmul_precision.value not in ("float32", "highest")


def size(real: T, toy: T) -> T:
    return toy if REHEARSING else real


def attempt(name: str, make: Callable[[], T]) -> T | None:
    """What fails is reported and left out, so that it costs no other figure."""
    try:
        return make()
    except Exception as error:  # Even an import may raise anything, as Flax does on a newer JAX.
        missing[name] = f"{type(error).__name__}: {error}".strip()[:500]
        print(f"{name} is left out. {missing[name]}", file=sys.stderr)
        return None


@functools.cache
def peer(name: str) -> ModuleType | None:
    """The module of a peer such as "torch" or "llama_cpp", or None if it cannot be loaded."""
    return attempt(name, lambda: importlib.import_module(f"benchmarks.{name}_sides"))
