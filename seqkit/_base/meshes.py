"""Reads and sets the sharding of arrays on a mesh with explicit axes.

Only explicit axes show in an array's type, so on any other mesh an array counts as unsharded.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def sharding_of(array: object) -> NamedSharding | None:
    """The array's sharding, or None if none of its axes is sharded."""
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding
    return sharding if any(part is not None for part in sharding.spec) else None


def first_sharding(tree: object) -> NamedSharding | None:
    return next(filter(None, map(sharding_of, jax.tree.leaves(tree))), None)


def placed(array: jax.Array, like: NamedSharding, *parts: Hashable) -> jax.Array:
    """Reshards the array on the mesh of ``like``, with ``parts`` as its ``PartitionSpec``."""
    sharding = getattr(array, "sharding", None) if not isinstance(array, jax.core.Tracer) else None
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else like.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*parts)))


def after_gather(table: jax.Array, index: jax.Array) -> NamedSharding | None:
    """The sharding of ``table[index]``: that of the index, then of the table's other axes."""
    if (sharding := first_sharding((index, table))) is None:
        return None

    def parts(array: jax.Array) -> tuple[Hashable, ...]:
        return tuple(found.spec) if (found := sharding_of(array)) else (None,) * array.ndim

    # An axis of the mesh can shard only one axis of an array.
    trailing = (None if part in parts(index) else part for part in parts(table)[1:])
    return NamedSharding(sharding.mesh, PartitionSpec(*parts(index), *trailing))


def per_device(
    function: Callable[..., Any], like: NamedSharding, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """``shard_map`` over the explicit axes of a mesh. It reshards the arguments to ``in_specs``."""
    mesh, axes = like.mesh, set(like.mesh.explicit_axes)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes
    )

    @jax.jit
    def run(*arguments: Any) -> Any:
        def put(spec: PartitionSpec, tree: Any) -> Any:
            return jax.tree.map(lambda leaf: placed(leaf, like, *spec), tree)

        with jax.sharding.use_abstract_mesh(like.mesh.abstract_mesh):
            return mapped(*jax.tree.map(put, in_specs, arguments))

    return run


def device_count(like: NamedSharding) -> int:
    """The number of devices over which the first axis is sharded."""
    return math.prod(like.mesh.shape[axis] for axis in jax.tree.leaves(like.spec[0]))
