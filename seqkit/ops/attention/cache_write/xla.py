"""The definition of ``cache_write``, in plain JAX."""

from typing import NamedTuple

import jax
from jax import Array, lax


class Call(NamedTuple):
    """The arguments of ``write``, each with a leading batch axis."""

    cached: Array
    step: Array
    entry: Array


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    return jax.vmap(write)(*call)


def write(cached: Array, step: Array, entry: Array) -> Array:
    return lax.dynamic_update_index_in_dim(cached, step, entry, 1)
