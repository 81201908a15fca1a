"""Places a model, its optimiser state or a batch on a mesh, by FSDP and tensor parallelism."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from seqkit._base import meshes
from seqkit._base.arrays import flatten, is_weight_type
from seqkit._base.division import stored_axis
from seqkit._base.meshes import Names
from seqkit.layers.dense import NOT_MATRICES
from seqkit.layers.parallel import field_of, splits_of
from seqkit.ops.matmul import shares
from seqkit.ops.matmul.lora import Adapter
from seqkit.ragged import Ragged

Tree = TypeVar("Tree")
_MOST_LISTED = 8


def shard(
    tree: Tree,
    *,
    fsdp: str | Sequence[str] | None = None,
    tensor: str | Sequence[str] | None = None,
) -> Tree:
    """Divides a model, its optimiser state or a batch among the devices of the current mesh.

    Results stay those of one device, to rounding. Vectors and scalars are whole on every device.
    A matrix that does not divide evenly is replicated too, and a warning lists it.

    Under ``jit`` the arrays are made in their shards, so a model need never fit one device. For
    leaves from ``jax.eval_shape``, the result is shapes with shardings.

    Args:
        tree: Any pytree. Adapters follow their base if it is in the same tree, and otherwise stay
            as they are. A ``Ragged`` has its rows divided along ``fsdp``.
        fsdp: The mesh axis, or axes, for fully sharded data parallelism. Each device stores a
            share of every matrix, and a layer gathers its own while it runs.
        tensor: The axis, or axes, for tensor parallelism. Each device stores, and computes with,
            the share that each layer's ``division()`` gives it. Call an automatic axis for this
            "tensor", "model" or "tp": while tracing, only its name shows what it is for.

    Examples:
        >>> with jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"))):
        ...     mlp = sk.shard(sk.MLP.init(jax.random.key(0), 8, 16), fsdp="data", tensor="model")
        >>> tuple(mlp.input_kernel.sharding.spec), tuple(mlp.output_kernel.sharding.spec)
        (('data', 'model'), ('model', 'data'))
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        raise ValueError(
            "There is no current mesh. Set one first, as in "
            'jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))).'
        )
    roles = _Roles(mesh, _names("fsdp", fsdp, mesh), _names("tensor", tensor, mesh))
    _check_roles(roles)
    placed, notes = _placed(tree, roles)
    if notes:
        more = [f"and {len(notes) - _MOST_LISTED} more"] if len(notes) > _MOST_LISTED else []
        listed = "\n  ".join([*notes[:_MOST_LISTED], *more])
        warnings.warn(f"sk.shard replicated what it could not divide:\n  {listed}", stacklevel=2)
    return placed


def without_fsdp(model: Tree) -> Tree:
    """The model divided by tensor parallelism alone, so that a decoding loop gathers no weights."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not (meshes.first_sharding(model) or meshes.automatic_axes(tensor=False)):
        return model
    declared = (each for each in _entries(model, 1) if each.axis is not None)
    parts = (shares.spec_of(each.weight)[each.axis or 0] for each in declared)
    explicit = next(filter(None, map(meshes.names_in, parts)), ())
    return _placed(model, _Roles(mesh, (), explicit + meshes.automatic_axes(tensor=True)))[0]


class _Roles(NamedTuple):
    mesh: AbstractMesh
    fsdp: Names
    tensor: Names


class _Entry(NamedTuple):
    """A leaf, the axis that its layer gives to tensor parallelism, and if the layer divides."""

    path: KeyPath
    weight: Any
    axis: int | None
    divides: bool


def _names(name: str, given: str | Sequence[str] | None, mesh: AbstractMesh) -> Names:
    names = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    for axis in names:
        if axis not in (*mesh.explicit_axes, *mesh.auto_axes):
            raise ValueError(
                f"{name} is {given!r}, but the mesh's axes are {mesh.axis_names}. Pass one of "
                "those names, outside shard_map."
            )
    return names


def _check_roles(roles: _Roles) -> None:
    if not (named := roles.fsdp + roles.tensor):
        raise ValueError(
            f"No mesh axis was named. Pass fsdp, tensor or both, from {roles.mesh.axis_names}."
        )
    if len(set(named)) < len(named):
        raise ValueError(
            f"fsdp is {roles.fsdp} and tensor is {roles.tensor}. Name each mesh axis only once."
        )
    for axis in named:
        automatic = axis in roles.mesh.auto_axes and roles.mesh.shape[axis] > 1
        if automatic and (axis in roles.tensor) != (axis in meshes.TENSOR_NAMES):
            role = "tensor parallelism" if axis in meshes.TENSOR_NAMES else "a batch's rows"
            warnings.warn(
                f"The weights are placed as asked, but layers use the automatic axis {axis!r} for "
                f"{role}. Only those called {meshes.TENSOR_NAMES} are tensor axes. Rename it, or "
                "use explicit axes.",
                stacklevel=3,
            )


def _is_leaf(node: object) -> bool:
    return is_weight_type(node) or isinstance(node, Adapter | Ragged)


def _has_division(node: object) -> bool:
    return callable(getattr(type(node), "division", None))


def _entries(tree: Any, parts: int, prefix: KeyPath = ()) -> Iterator[_Entry]:
    """The leaves of a tree, in order, each with what its nearest layer says of it."""
    splits, divides = {}, False
    # In an optimiser's state, a layer may hold placeholders or factors, which say nothing.
    if _has_division(tree) and _holds_weights(tree):
        splits = (division := tree.division()).weights
        divides = splits_of(tree, division, parts) is not None

    def stops(node: object) -> bool:
        return _is_leaf(node) or (node is not tree and _has_division(node))

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=stops):
        if _has_division(node) and path:
            yield from _entries(node, parts, prefix + path)
        else:
            matrix = len(getattr(node, "shape", ())) > 1
            axis = stored_axis(splits.get(field_of(path))) if matrix else None
            yield _Entry(prefix + path, node, axis, divides)


def _holds_weights(layer: Any) -> bool:
    """Whether the fields that a layer's division is worked out from have its weights' ranks."""
    try:
        splits = layer.division().weights
    except (AttributeError, IndexError, ZeroDivisionError):
        return False
    return not any(
        stored_axis(splits.get(field_of(path))) and len(getattr(weight, "shape", ())) < 2
        for path, weight in jax.tree.leaves_with_path(layer, is_leaf=is_weight_type)
    )


def _placed(tree: Tree, roles: _Roles) -> tuple[Tree, list[str]]:
    """The tree on the mesh, and a line about each thing that did not divide."""
    entries = list(_entries(tree, meshes.size_of(roles.mesh, roles.tensor)))
    notes: list[str] = []
    specs = [_spec(entry, roles, notes) for entry in entries]
    bases = {keystr(e.path): spec for e, spec in zip(entries, specs, strict=True) if _is_matrix(e)}

    def place(entry: _Entry, spec: PartitionSpec) -> Any:
        path, node = entry.path, entry.weight
        if isinstance(node, Ragged):
            return jax.tree.map(lambda a: _put(a, spec if a.ndim > 1 else PartitionSpec()), node)
        if isinstance(node, Adapter):
            found = [s for name, s in bases.items() if name.endswith(field_of(path[-1:]))]
            if not found:
                return node
            spec = PartitionSpec(*tuple(found[0])[-2:])
        return jax.tree.map(_put, node, shares.leaf_specs(node, spec))

    return flatten(tree, _is_leaf)[1].unflatten(map(place, entries, specs)), notes


def _is_matrix(entry: _Entry) -> bool:
    weight = entry.weight
    return (
        not isinstance(weight, Ragged)
        and len(getattr(weight, "shape", ())) > 1
        and jnp.issubdtype(weight.dtype, jnp.inexact)
        and (entry.axis is not None or field_of(entry.path[-1:]) not in NOT_MATRICES)
    )


def _spec(entry: _Entry, roles: _Roles, notes: list[str]) -> PartitionSpec:
    """Tensor parallelism takes the layer's axis. FSDP takes the inputs, or else the outputs.

    FSDP never takes the layer's axis, so that an array's type shows what each mesh axis is for.
    """
    weight, name = entry.weight, f"tree{keystr(entry.path)}"
    if isinstance(weight, Ragged):
        rows, count = weight.segment_ids.shape[0], meshes.size_of(roles.mesh, roles.fsdp)
        if rows % count:
            raise ValueError(
                f"{name} has {rows} rows, which the {count} devices of fsdp={roles.fsdp} do not "
                f"divide. Pack it with rows={rows + -rows % count}."
            )
        return PartitionSpec(roles.fsdp or None)
    if not _is_matrix(entry):
        return PartitionSpec()
    parts: list[Names | None] = [None] * len(weight.shape)
    other = len(parts) - (1 if entry.axis == len(parts) - 2 else 2)
    missed: Names = ()
    if entry.axis is not None and entry.divides:
        parts[entry.axis] = roles.tensor or None
    else:
        missed += roles.tensor
    if shares.divides(weight, other, meshes.size_of(roles.mesh, roles.fsdp)):
        parts[other] = roles.fsdp or None
    else:
        missed += roles.fsdp
    if missed := tuple(axis for axis in missed if roles.mesh.shape[axis] > 1):
        notes.append(f"{name} {list(weight.shape)}, along {' and '.join(map(repr, missed))}")
    return PartitionSpec(*parts)


def _put(leaf: Any, spec: PartitionSpec) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    if isinstance(leaf, jax.core.Tracer):
        return meshes.constrained(leaf, mesh, spec)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=NamedSharding(meshes.with_devices(mesh), spec))
    return jax.device_put(leaf, spec) if hasattr(leaf, "shape") else leaf
