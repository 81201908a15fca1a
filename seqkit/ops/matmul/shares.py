"""How a weight of any type is divided among devices, and runs a function on each one's share.

A ``PartitionSpec`` here is for the matrix that a weight stands for, whatever its arrays are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from seqkit._base import meshes
from seqkit._base.arrays import PyTree, is_concrete, is_weight_type
from seqkit._base.gradient_sharding import with_sharded_gradients
from seqkit._base.meshes import Names
from seqkit.ops.matmul.lora import Adapter, LoRA
from seqkit.ops.matmul.quantized import GROUP, Quantized


class Axes(NamedTuple):
    """The mesh axes that divide one call. Either tuple of names may be empty.

    Attributes:
        rows: They divide the leading axis of the inputs.
        tensor: They divide the weights, by tensor parallelism.
    """

    mesh: AbstractMesh
    rows: Names
    tensor: Names

    @property
    def parts(self) -> int:
        """The number of shares that tensor parallelism makes."""
        return meshes.size_of(self.mesh, self.tensor)

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.rows) if self.rows else PartitionSpec())

    def along(self, axis: int | None) -> PartitionSpec:
        """The spec that divides this axis of an array by tensor parallelism."""
        if axis is None or not self.tensor:
            return PartitionSpec()
        return PartitionSpec(*[None] * axis, self.tensor)


def find(weights: PyTree, axis: int, batch: Array | None = None) -> Axes | None:
    """How to divide a call, or None if it needs no dividing.

    Args:
        weights: A pytree of weights. The first one shows which mesh axes are the tensor axes.
        axis: The axis that tensor parallelism divides in that weight.
        batch: An input whose leading axis is the rows. None stands for one example.
    """
    sharded = meshes.first_sharding(weights) is not None
    if not sharded and not jax.sharding.get_abstract_mesh().auto_axes:
        return None
    if not sharded and is_concrete((weights, batch)):  # Outside jit, JAX sees the shardings.
        return None
    mesh = meshes.mesh_of(weights)
    rows = meshes.row_axes(batch) if batch is not None and batch.ndim else ()
    first = jax.tree.leaves(weights, is_weight_type)[0]
    named = meshes.names_in(spec_of(first)[axis]) + meshes.automatic_axes(tensor=True)
    tensor = tuple(a for a in named if a not in rows)
    tensor = tensor if divides(first, axis, meshes.size_of(mesh, tensor)) else ()
    return Axes(mesh, rows, tensor) if sharded or rows or tensor else None


def run(
    axes: Axes,
    function: Callable[..., PyTree],
    weights: PyTree,
    *inputs: PyTree,
    out_specs: PyTree = None,
) -> PyTree:
    """``function(weights, *inputs)`` on each device, for weights with a row for each class.

    The function gets its share of every weight's rows, gathered along the FSDP axes, and its own
    rows of the inputs. By default it returns arrays with those rows, reduced over ``axes.tensor``.
    """
    specs = jax.tree.map(lambda w: leaf_specs(w, axes.along(0)), weights, is_leaf=is_weight_type)
    rows = axes.by_rows

    def local(weights: PyTree, inputs: PyTree) -> PyTree:
        return function(jax.tree.map(resized, weights, is_leaf=is_weight_type), *inputs)

    out_specs = rows.spec if out_specs is None else out_specs
    on_devices = meshes.per_device(local, rows, (specs, rows.spec), out_specs)
    return on_devices(with_sharded_gradients(weights), inputs)


def for_product(x: Array, weight: Any, axis: int) -> tuple[Array, Any]:
    """Gathers a weight's ``axis`` and the last of ``x``, which a product is about to sum over.

    The weight's other axis stays divided, unless the same mesh axes divide the rows of ``x``.
    """
    leading, kept = spec_of(x)[:-1], spec_of(weight)[1 - axis]
    if like := meshes.sharding_of(x):
        x = meshes.placed(x, like, *leading)
    if set(meshes.names_in(kept)) & set(meshes.names_in(leading)):
        kept = None
    specs = leaf_specs(weight, PartitionSpec(*((kept, None) if axis else (None, kept))))
    on_mesh: Any = meshes.first_sharding(weight)
    return x, jax.tree.map(lambda array, spec: meshes.placed(array, on_mesh, *spec), weight, specs)


def following(base: Any, new: Any) -> Any:
    """Places an adapter, or another form of a matrix, as that matrix lies, as far as it divides."""
    while isinstance(base, LoRA):
        base = base.base
    array = base.values if isinstance(base, Quantized) else base
    like = getattr(array, "sharding", None) if is_concrete(array) else meshes.sharding_of(array)
    if not isinstance(like, NamedSharding) or not isinstance(array, Array) or not any(like.spec):
        return new
    mesh, parts = like.mesh.abstract_mesh, (*like.spec, None)[:2]
    parts = parts[::-1] if isinstance(base, Quantized) and not base.axis else parts
    if not isinstance(new, Adapter):
        fits = (divides(new, axis, meshes.size_of(mesh, part)) for axis, part in enumerate(parts))
        parts = tuple(part if fit else None for part, fit in zip(parts, fits, strict=True))

    def put(leaf: Array, spec: PartitionSpec) -> Array:
        if is_concrete(leaf) and is_concrete(array):
            return jax.device_put(leaf, NamedSharding(like.mesh, spec))
        return meshes.constrained(leaf, mesh, spec)

    return jax.tree.map(put, new, leaf_specs(new, PartitionSpec(*parts)))


def divides(weight: Any, axis: int, parts: int) -> bool:
    """Whether a weight can be cut into equal parts along an axis. A user's own type cannot."""
    if parts == 1:
        return True
    if isinstance(weight, LoRA):
        return divides(weight.base, axis, parts)
    if isinstance(weight, Quantized):
        return weight.shape[axis] % (parts * GROUP if axis == weight.axis else parts) == 0
    return not is_weight_type(weight) and weight.shape[axis] % parts == 0


def leaf_specs(weight: Any, spec: PartitionSpec) -> PyTree:
    """The weight, or an adapter, with a spec in place of each of its arrays."""
    rows, columns = (*spec, None, None)[:2]
    if isinstance(weight, Adapter):
        factors: Any = PartitionSpec(rows, None), PartitionSpec(None, columns)
        return Adapter(factors[0], factors[1], weight.scale)
    if isinstance(weight, LoRA):
        return LoRA(leaf_specs(weight.base, spec), leaf_specs(weight.adapter, spec))
    if isinstance(weight, Quantized):
        spec = PartitionSpec(rows, columns) if weight.axis else PartitionSpec(columns, rows)
    elif is_weight_type(weight):
        spec = PartitionSpec()
    return jax.tree.map(lambda _: spec, weight)


def spec_of(weight: Any) -> tuple[Any, ...]:
    """The explicit mesh axes along each axis of a weight, or None for each."""
    if isinstance(weight, LoRA):
        return spec_of(weight.base)
    if isinstance(weight, Quantized):
        return spec_of(weight.values)[:: 1 if weight.axis else -1]
    sharding = meshes.sharding_of(weight)
    return tuple(sharding.spec) if sharding else (None,) * len(weight.shape)


def resized(weight: Any) -> Any:
    """Corrects the static size of a quantised matrix that ``shard_map`` cut along its inputs."""
    if isinstance(weight, LoRA):
        return LoRA(resized(weight.base), weight.adapter)
    if isinstance(weight, Quantized):
        inputs = min(weight.inputs, GROUP * weight.scales.shape[-1])
        return dataclasses.replace(weight, inputs=inputs)
    return weight
