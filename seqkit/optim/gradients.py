"""Sparse gradients of embedding tables: differentiates with respect to the rows that a loss reads.

The loss is traced, and run again with an array of zeros added to each gather from a table. The
gradient of those zeros is the gradient of the rows, so no array of the table's size is ever made.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from seqkit._base import checks, jaxprs, meshes
from seqkit._base.arrays import PyTree, as_int32, flatten, varying_axes, wide
from seqkit._base.gradient_sharding import with_sharded_gradients
from seqkit._base.primitive import merge, pick, types_of
from seqkit.optim.rows import SparseRows

# These primitives return the same table, in another dtype or on other devices.
_SAME_ROWS = {
    "convert_element_type",
    "copy",
    "pvary",
    "reshard",
    "mesh_cast",
    "sharding_constraint",
}


def sparse_value_and_grad(
    loss: Callable[..., PyTree], *, sparse: PyTree, has_aux: bool = False
) -> Callable[..., tuple[PyTree, PyTree]]:
    """``jax.value_and_grad``, with the gradients of some tables as ``SparseRows``.

    The loss may read such a table any number of times, by ``lookup``, the sampled losses or
    ``table[ids]``, for one id, a slice or an array. Any other use is an error, unless it is behind
    ``stop_gradient``. So is a read inside ``scan``, ``cond`` or ``shard_map``. With
    ``shard_map``, take the gradient inside the mapped function.

    Args:
        loss: ``(params, *args) -> value``, or with ``has_aux`` ``-> (value, aux)``.
        sparse: Booleans in a prefix of the parameters' tree, or a function of the parameters that
            gives one, as for an Optax mask.
        has_aux: As in ``jax.value_and_grad``.

    Examples:
        >>> def loss(table, ids):
        ...     return sk.lookup(table, ids).values.sum()
        >>> _, rows = sk.sparse_value_and_grad(loss, sparse=True)(jnp.ones(9), sk.pack([[7, 2, 7]]))
        >>> rows.ids.tolist(), rows.values.tolist()
        ([2, 7, 9], [1.0, 2.0, 0.0])
    """

    def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        leaves, structure = flatten(params)
        names = _tables(params, sparse)
        closed, shapes = jax.make_jaxpr(lambda p: loss(p, *args, **kwargs), return_shape=True)(
            params
        )
        dense = [name is None for name in names]

        def run(free: Sequence[Array], zeros: Sequence[Array] | None) -> PyTree:
            reads = _Reads(zeros)
            given = [
                _Value(leaf if name is None else lax.stop_gradient(leaf), name)
                for leaf, name in zip(merge(dense, free, leaves), names, strict=True)
            ]
            results = reads.run(closed, given)
            if name := _first_table(results):
                raise _used_densely(name, "the loss's result")
            result = flatten(shapes)[1].unflatten(each.array for each in results)
            value, aux = result if has_aux else (result, None)
            return value, (aux, reads.found)

        free = pick(dense, leaves)
        zeros = [_zeros_for(read.rows) for read in types_of(lambda: run(free, None)[1][1])]
        (value, (aux, found)), (d_free, d_rows) = jax.value_and_grad(run, (0, 1), has_aux=True)(
            free, zeros
        )
        grads = merge(dense, d_free)
        for i, name in enumerate(names):
            if name is not None:
                of_table = [
                    (read.ids, d)
                    for read, d in zip(found, d_rows, strict=True)
                    if read.table == name
                ]
                grads[i] = _collected(of_table, leaves[i])
        return (value, aux) if has_aux else value, structure.unflatten(grads)

    return value_and_grad


def _tables(params: PyTree, sparse: PyTree) -> list[str | None]:
    """For each leaf, its name if it is sparse."""
    mask = (
        sparse(params)
        if callable(sparse) and jax.tree.all(jax.tree.map(callable, sparse))
        else sparse
    )
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError as error:
        raise ValueError(
            f"sparse is not a prefix of params. Give it their structure. {error}"
        ) from None
    names: list[str | None] = []
    for flag, (path, leaf) in zip(flags, jax.tree.leaves_with_path(params), strict=True):
        name = "params" + jax.tree_util.keystr(path)
        if not isinstance(flag, bool):
            raise TypeError(f"sparse holds a {type(flag).__name__} for {name}. Pass True or False.")
        if flag:
            checks.floats(name, checks.table(name, leaf, "size")[0])
        names.append(name if flag else None)
    return names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Read:
    table: str = dataclasses.field(metadata={"static": True})
    ids: Array
    rows: Array


class _Value(NamedTuple):
    """An array in a jaxpr, with the name of the sparse table that it is, if it is one."""

    array: Array
    table: str | None = None


def _first_table(values: Sequence[_Value]) -> str | None:
    return next((value.table for value in values if value.table), None)


class _Reads:
    """Runs a jaxpr, following the tables through it, and adds the next zeros to each read."""

    def __init__(self, zeros: Sequence[Array] | None) -> None:
        self._zeros = zeros
        self.found: list[_Read] = []

    def run(self, jaxpr: core.ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        return jaxprs.interpret(jaxpr, arguments, self._results, lambda _, array: _Value(array))

    def _results(self, equation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        primitive, table = equation.primitive.name, _first_table(operands)
        if table and primitive == "jit":
            if equation.params["name"] == with_sharded_gradients.__name__:  # It is the same table.
                return operands
            return self.run(equation.params["jaxpr"], operands)
        arrays = [operand.array for operand in operands]
        results = jaxprs.bind(equation, *arrays)
        if table is None or primitive == "stop_gradient":
            return [_Value(result) for result in results]
        if primitive in _SAME_ROWS:
            return [_Value(results[0], table)]
        with equation.ctx.manager:
            if (ids := _rows_read(equation, arrays)) is None:
                raise _used_densely(table, primitive)
            rows = result = results[0]
            if self._zeros is not None:
                result = rows + _on_current_mesh(self._zeros[len(self.found)]).astype(rows.dtype)
        self.found.append(_Read(table, *map(_on_current_mesh, (ids, rows))))
        return [_Value(result)]


def _on_current_mesh(array: Array) -> Array:
    """JAX gathers with a mesh's explicit axes made automatic, which changes the result's type."""
    mesh, its_mesh = jax.sharding.get_abstract_mesh(), jax.typeof(array).sharding.mesh
    if mesh.empty or its_mesh.empty or its_mesh == mesh:
        return array
    return jax.sharding.reshard(array, jax.sharding.PartitionSpec())


def _rows_read(equation: Any, inputs: list[Array]) -> Array | None:
    """The ids of the rows that an equation reads, in order, or None unless it reads whole rows."""
    kind, options, (table, *places) = equation.primitive.name, equation.params, inputs
    if kind in ("slice", "dynamic_slice") and equation.outvars[0].aval.shape[1:] == table.shape[1:]:
        ids = jnp.arange(count := equation.outvars[0].aval.shape[0], dtype=jnp.int32)
        if kind == "slice":
            return options["start_indices"][0] + ids * (options["strides"] or [1])[0]
        return as_int32(places[0]).clip(0, len(table) - count) + ids
    if kind != "gather" or tuple(options["slice_sizes"]) != (1, *table.shape[1:]):
        return None
    numbers, modes, ids = options["dimension_numbers"], lax.GatherScatterMode, places[0]
    last = tuple(range(ids.ndim - 1, equation.outvars[0].aval.ndim))
    # Other indices can only be clipped to 0, unless they ask for a filler.
    plain = len(numbers.start_index_map) == 1 or options["mode"] != modes.FILL_OR_DROP
    if numbers.offset_dims != last or numbers.start_index_map[:1] != (0,) or not plain:
        return None
    return ids[..., 0].clip(0, len(table) - 1) if options["mode"] == modes.CLIP else ids[..., 0]


def _used_densely(name: str, where: str) -> ValueError:
    return ValueError(
        f"{name} is marked as sparse, but it reaches {where}, which is not a read of its rows. "
        "Use it only in sk.lookup and the sampled losses, outside scan, cond, checkpoint and "
        "shard_map, or behind jax.lax.stop_gradient. Otherwise mark it False in sparse."
    )


def _zeros_for(rows: Any) -> Array:
    sharding = rows.sharding if any(rows.sharding.spec) else None
    zeros = jnp.zeros(rows.shape, wide(rows.dtype), out_sharding=sharding)
    return lax.pcast(zeros, tuple(rows.mat.varying), to="varying") if rows.mat.varying else zeros


def _collected(reads: list[tuple[Array, Array]], table: Array) -> SparseRows:
    """As with ``jax.grad``, a table that devices share gets the sum of their gradients."""
    ids, rows = [jnp.zeros(0, jnp.int32)], [jnp.zeros((0, *table.shape[1:]), wide(table.dtype))]
    for read in reads:
        index, d = (meshes.placed(a, s) if (s := meshes.sharding_of(a)) else a for a in read)
        ids.append(as_int32(index).ravel())
        rows.append(d.reshape(index.size, *table.shape[1:]).astype(rows[0].dtype))
    found = SparseRows.of(jnp.concatenate(ids), jnp.concatenate(rows), len(table))
    if axes := tuple(axis for axis in varying_axes(found) if axis not in varying_axes(table)):
        found = found.sum_over(axes)
    return dataclasses.replace(found, values=found.values.astype(table.dtype))
