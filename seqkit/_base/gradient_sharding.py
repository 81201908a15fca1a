"""Gives a gradient the sharding of its weight, on a mesh with automatic axes.

``shard_map`` returns the gradient of a gathered weight whole on every device, and the compiler
would leave it so. On explicit axes, JAX's types already prevent that.
"""

import jax
from jax import Array
from jax.experimental.shard_alike import shard_alike

from seqkit._base import meshes
from seqkit._base.arrays import PyTree, is_floating
from seqkit._base.primitive import Leaves, Primitive


def with_sharded_gradients(weights: PyTree) -> PyTree:
    """The same weights. The gradient of each matrix will lie on the devices as that matrix does."""
    if not meshes.automatic_axes(tensor=False) + meshes.automatic_axes(tensor=True):
        return weights

    def marked(leaf: Array) -> Array:
        is_matrix = isinstance(leaf, jax.core.Tracer) and leaf.ndim > 1 and is_floating(leaf)
        return _identity(leaf) if is_matrix else leaf

    return jax.tree.map(marked, weights)


@jax.custom_jvp
def _identity(weight: Array) -> Array:
    return weight


@_identity.defjvp
def _identity_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return primals[0], _Tangent().bind(jax.typeof(tangents[0]), *primals, *tangents)


class _Tangent(Primitive):
    """Maps ``(weight, tangent)`` to the tangent. Its transpose ties the two shardings together."""

    def value(self, *arguments: Array) -> Array:
        return arguments[1]

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        (gradient,), (weight, _) = cotangents, leaves
        return None, None if gradient is None else shard_alike(gradient, weight)[0]
