"""Writes one step's keys or values into a KV cache, without copying the rest of it."""

import jax.numpy as jnp
from jax import Array

from seqkit._base import hardware
from seqkit.kernels.choice import Backends
from seqkit.ops.attention.cache_write import xla

BACKENDS = Backends("cache_write", __name__)


def cache_write(cached: Array, step: Array, entry: Array) -> Array:
    """``cached``, ``[heads, capacity, width]``, with ``step`` at ``entry`` of its second axis."""
    if cached.dtype != jnp.bfloat16 or not hardware.on_cpu():  # XLA then updates it in place.
        return xla.write(cached, step, entry)
    return BACKENDS.run("auto", xla.Call(cached[None], step[None], entry[None]))[0]
