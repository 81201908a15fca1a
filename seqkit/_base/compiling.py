"""The ``jit`` of seqkit's own functions, whose arguments may hold a user's dataclasses."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")


def jit(
    function: Callable[P, R],
    *,
    static_argnums: int | None = None,
    static_argnames: str | Sequence[str] | None = None,
) -> Callable[P, R]:
    """``jax.jit``, without a cache collision between dataclasses that look alike.

    The tree structures of two dataclasses with the same number of fields compare equal, so JAX 0.10
    runs one class's compiled program for the other in about one pair in a hundred. Their hashes do
    differ, so on that JAX each structure gets a separate ``jax.jit``. From JAX 0.11.2 on, this is
    ``jax.jit`` itself.
    """
    if jax.__version_info__ >= (0, 11, 2):
        return jax.jit(function, static_argnums=static_argnums, static_argnames=static_argnames)

    @functools.cache
    def compiled(structure: int) -> Callable[P, R]:
        copy = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        return jax.jit(copy, static_argnums=static_argnums, static_argnames=static_argnames)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled(hash(jax.tree.structure((args, kwargs))))(*args, **kwargs)

    return call
