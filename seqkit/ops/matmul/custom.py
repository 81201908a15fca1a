"""A user's weight type defines only ``x @ weight``. Everything else is derived from that here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import at_most
from seqkit._base.mapping import mapped_slots


def multiply(x: Array, weights: Any, transposed: bool) -> Array:
    if not transposed:
        return weights.__rmatmul__(x)
    # The pullback of v -> v @ W is x -> x @ W.T. These zeros are sharded as x is.
    zeros = jnp.broadcast_to(jnp.zeros_like(x[..., :1]), (*x.shape[:-1], weights.shape[0]))
    y, pull_back = jax.vjp(weights.__rmatmul__, zeros)
    return pull_back(x.astype(y.dtype))[0]


@jax.default_matmul_precision("highest")
def as_array(weights: Any) -> Array:
    """Multiplies by the smaller of the two identity matrices."""
    rows, columns = weights.shape
    identity = jnp.eye(min(rows, columns), dtype=weights.dtype)
    matrix = multiply(identity, weights, rows > columns).astype(weights.dtype)
    return matrix.T if rows > columns else matrix


def has_few_rows(weights: Any, index: Array) -> bool:
    """Whether ``take_rows`` is cheaper than making the whole array."""
    return at_most(math.prod(index.shape) * mapped_slots(), min(weights.shape))


@jax.default_matmul_precision("highest")
def take_rows(weights: Any, index: Array) -> Array:
    one_hot = jax.nn.one_hot(index, weights.shape[0], dtype=weights.dtype)
    return multiply(one_hot, weights, False).astype(weights.dtype)
