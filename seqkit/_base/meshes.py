"""Reads and sets the sharding of arrays on a mesh.

Only explicit axes show in an array's type. While tracing, nothing says how an array lies on an
automatic axis, so its name says what it divides. That decides who does the work, never a result.
"""

import math
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Names = tuple[str, ...]

TENSOR_NAMES = ("tensor", "model", "tp")
"""An automatic axis with one of these names divides weights. Any other divides a batch's rows."""


def automatic_axes(*, tensor: bool) -> Names:
    """The current mesh's automatic axes for tensor parallelism, or else those for rows."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(a for a in mesh.auto_axes if mesh.shape[a] > 1 and (a in TENSOR_NAMES) == tensor)


def row_axes(array: Any) -> Names:
    """The mesh axes that divide an array's leading axis, or that can, if they are automatic."""
    sharding, mesh = sharding_of(array), jax.sharding.get_abstract_mesh()
    explicit = names_in(sharding.spec[0]) if sharding else ()
    automatic, rows = automatic_axes(tensor=False), array.shape[0]
    if not automatic or jax.export.is_symbolic_dim(rows) or rows == 0:
        return explicit
    return explicit if rows % size_of(mesh, explicit + automatic) else explicit + automatic


def mesh_of(tree: object) -> AbstractMesh:
    """The mesh of the tree's explicitly sharded arrays, or else the current one."""
    sharding = first_sharding(tree)
    return sharding.mesh.abstract_mesh if sharding else jax.sharding.get_abstract_mesh()


def with_devices(mesh: AbstractMesh) -> Mesh | AbstractMesh:
    """The current mesh with its devices, or as it is given where JAX does not tell them."""
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # Inside jit.
        return mesh
    return mesh if concrete.empty else concrete


def gathered(tree: Any) -> Any:
    """The tree with every explicitly sharded array whole on each device."""
    if first_sharding(tree) is None:
        return tree
    return jax.tree.map(lambda a: placed(a, like) if (like := sharding_of(a)) else a, tree)


def names_in(part: Any) -> Names:
    """The mesh axes in one entry of a ``PartitionSpec``."""
    return tuple(jax.tree.leaves(part))


def size_of(mesh: AbstractMesh, part: Any) -> int:
    """The number of devices along the mesh axes in one entry of a ``PartitionSpec``."""
    return math.prod(mesh.shape[axis] for axis in names_in(part))


def constrained(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """Gives an array this sharding, whichever kinds of axis the mesh has."""
    if mesh.explicit_axes:
        explicit = PartitionSpec(*_only(mesh.explicit_axes, spec))
        array = jax.sharding.reshard(array, _on_mesh_of(array, mesh, explicit))
    if mesh.auto_axes:
        automatic = PartitionSpec(*_only(mesh.auto_axes, spec))
        array = jax.lax.with_sharding_constraint(array, _on_mesh_of(array, mesh, automatic))
    return array


def _only(axes: Collection[str], spec: PartitionSpec) -> list[Hashable]:
    return [tuple(axis for axis in names_in(part) if axis in axes) or None for part in spec]


def _on_mesh_of(array: jax.Array, mesh: Any, spec: PartitionSpec) -> NamedSharding:
    """A concrete array is placed on its own mesh, which has devices."""
    own = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return NamedSharding(own.mesh if isinstance(own, NamedSharding) else mesh, spec)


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
    return jax.sharding.reshard(array, _on_mesh_of(array, like.mesh, PartitionSpec(*parts)))


def placed_as(array: jax.Array, other: jax.Array) -> jax.Array:
    """The array with the sharding of another of its shape, as a loop's carry must keep."""
    own, wanted = sharding_of(array), sharding_of(other)
    if wanted is None:
        return gathered(array)
    return array if own == wanted else placed(array, wanted, *wanted.spec)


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
    """``shard_map`` on the mesh of ``like``. It reshards the arguments to ``in_specs``.

    Beside explicit axes, automatic ones are left to the compiler unless a spec names one.
    """
    mesh = like.mesh
    named = {axis for spec in jax.tree.leaves(in_specs) for axis in names_in(tuple(spec))}
    automatic = mesh.auto_axes if named & {*mesh.auto_axes} or not mesh.explicit_axes else ()
    axes = {*mesh.explicit_axes, *automatic}
    # An empty set means every axis but those that an enclosing vmap has taken.
    axes = set() if len(axes) == len(mesh.axis_names) else axes
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes
    )

    @jax.jit
    def run(*arguments: Any) -> Any:
        def put(spec: PartitionSpec, tree: Any) -> Any:
            parts = _only(mesh.explicit_axes, spec)
            return jax.tree.map(lambda leaf: placed(leaf, like, *parts), tree)

        with jax.sharding.use_abstract_mesh(like.mesh.abstract_mesh):
            if mesh.explicit_axes:
                arguments = jax.tree.map(put, in_specs, arguments)
            return mapped(*arguments)

    return run


def device_count(like: NamedSharding) -> int:
    """The number of devices over which the first axis is sharded."""
    return size_of(like.mesh.abstract_mesh, like.spec[0])
