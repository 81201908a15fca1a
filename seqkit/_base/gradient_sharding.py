"""Gives a gradient the sharding of its weight, on a mesh with automatic axes.

``shard_map`` returns the gradient of a gathered weight whole on every device, and the compiler
would leave it so. On explicit axes, JAX's types already prevent that.
"""

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import meshes
from seqkit._base.arrays import PyTree


def with_sharded_gradients(weights: PyTree) -> PyTree:
    """The same weights. The gradient of each matrix will lie on the devices as that matrix does."""
    if not meshes.automatic_axes(tensor=False) + meshes.automatic_axes(tensor=True):
        return weights

    def marked(leaf: Array) -> Array:
        is_matrix = isinstance(leaf, jax.core.Tracer) and leaf.ndim > 1
        return _identity(leaf) if is_matrix and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(marked, weights)


@jax.custom_jvp
def _identity(weight: Array) -> Array:
    return weight


@_identity.defjvp
def _identity_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (weight,), (tangent,) = primals, tangents
    # The condition never holds. But it is sharded as the weight is, and the partitioner then shards
    # the selected gradient in the same way.
    return weight, jnp.where(weight > jnp.inf, 0, tangent)
