"""Runs operations on batches whose rows are sharded over the axes of a mesh.

A sequence lies in one row, so each device can run an operation on its local rows. Only the
per-sequence results are then exchanged between devices.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from seqkit._base import meshes
from seqkit._base.arrays import PyTree, Structure, flatten, is_concrete, is_flax, select, varying_as
from seqkit._base.gradient_sharding import with_sharded_gradients
from seqkit.ragged import guards, layout
from seqkit.ragged.base import RaggedBase, uncut

P = ParamSpec("P")
T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Shares:
    """An argument for ``by_rows`` that is divided along other mesh axes than the rows.

    Attributes:
        tree: The operation gets each device's share of this, in place of the ``Shares``.
        specs: How the tree is divided.
        result_specs: How the results ``[num_segments, ...]`` are, as a list or one for all.
    """

    tree: PyTree
    specs: PyTree
    result_specs: PyTree


def by_rows(*, flags: Collection[str] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that runs an operation on each device's rows of its first batch argument.

    The operation must return arrays ``[num_segments, ...]``, or batches whose sequences stay in
    their rows.

    Args:
        flags: The arguments that may be bare arrays ``[rows, time]``, and so are sharded too.
    """
    return functools.partial(_by_rows, flags)


def _by_rows(flags: Collection[str], operation: Callable[P, T]) -> Callable[P, T]:
    signature = inspect.signature(operation)

    @functools.wraps(operation)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        nodes = jax.tree.leaves((args, kwargs), _is_opaque)
        if any(map(_is_cut, nodes)):
            return _with_uncut(wrapped, args, kwargs)
        arrays = [n for n in nodes if isinstance(n, RaggedBase | Array)]
        shared = any(isinstance(node, Shares) for node in nodes)
        # Outside jit, JAX itself sees how arrays lie on automatic axes.
        automatic = meshes.automatic_axes(tensor=False) and (shared or not is_concrete(arrays))
        if not automatic and meshes.first_sharding(arrays) is None:
            return operation(*args, **kwargs)
        given = signature.bind(*args, **kwargs)
        x = next(
            filter(_is_batch, jax.tree.leaves(list(given.arguments.values()), _is_opaque)), None
        )
        if x is None or not (axes := row_axes(x)):
            return on_every_device(operation)(*args, **kwargs)
        # A function may close over arrays, which shard_map does not allow.
        if any(map(callable, nodes)) and not shared:
            return operation(*args, **kwargs)
        rows = NamedSharding(meshes.mesh_of(x), PartitionSpec(axes))

        def as_batch(name: str, value: object) -> object:
            bare = name in flags and value is not None and not _is_batch(value)
            return x.with_values(value) if bare else value

        positional = tuple(map(as_batch, signature.parameters, given.args))
        named = {name: as_batch(name, value) for name, value in given.kwargs.items()}
        nodes, structure = flatten((positional, named), _is_opaque)
        return _run_sharded(functools.partial(_call, operation, structure), nodes, x, rows)

    return wrapped


def row_array(x: RaggedBase) -> Array:
    """The array of a batch that shows how its rows are divided."""
    return next(filter(meshes.sharding_of, jax.tree.leaves(x)), x.segment_ids)


def row_axes(x: RaggedBase) -> meshes.Names:
    return meshes.row_axes(row_array(x))


def on_every_device(operation: Callable[P, T]) -> Callable[P, T]:
    """A decorator that replicates the arguments, for an operation that moves steps across rows."""

    @functools.wraps(operation)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        def is_sharded(node: object) -> bool:
            return isinstance(node, RaggedBase | Array) and bool(meshes.first_sharding(node))

        nodes, structure = flatten((args, kwargs), _is_opaque)
        if any(map(_is_cut, nodes)):
            return _with_uncut(wrapped, args, kwargs)
        if not any(map(is_sharded, nodes)):
            return operation(*args, **kwargs)
        nodes = [meshes.gathered(node) if is_sharded(node) else node for node in nodes]
        return _call(operation, structure, nodes)

    return wrapped


def _call(operation: Callable[..., T], structure: Structure, nodes: list[Any]) -> T:
    args, kwargs = structure.unflatten(nodes)
    return operation(*args, **kwargs)


def _is_cut(node: object) -> bool:
    return isinstance(node, RaggedBase) and bool(node._cut)


def _with_uncut(operation: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    """Calls the operation on the checked ids, so that not even a gradient can skip the check."""
    nodes, structure = flatten((args, kwargs), _is_opaque)
    return _call(operation, structure, [uncut(node) if _is_cut(node) else node for node in nodes])


def _is_batch(node: object) -> bool:
    return isinstance(node, RaggedBase)


def _is_opaque(node: object) -> bool:
    return _is_batch(node) or is_flax(node)


def _run_sharded(
    operation: Callable[[list[Any]], T], nodes: list[Any], x: RaggedBase, rows: NamedSharding
) -> T:
    batches = list(filter(_is_batch, nodes))
    for batch in batches:
        guards.require_same_ids("One batch", batch, "another", x)
    layouts = {id(batch.segment_ids): batch.segment_ids for batch in batches}
    count = meshes.device_count(rows)
    run = functools.partial(_on_each_device, operation, nodes, x, rows)

    def program() -> T:
        with jax.sharding.use_abstract_mesh(rows.mesh.abstract_mesh):
            if len(layouts) == 1 or any(ids.shape[0] % count for ids in layouts.values()):
                return run([x.segment_ids])
            # Another layout must be gathered, unless each sequence is on one device in them all.
            together = _are_together(list(layouts.values()), x.num_segments, rows)
            return lax.cond(
                together, lambda: run(list(layouts.values())), lambda: run([x.segment_ids])
            )

    return guards.mark_broken(program(), *batches)


def _has_steps(layouts: list[Array], num_segments: int) -> Array:
    return jnp.stack([layout.lengths(ids, num_segments) > 0 for ids in layouts]).any(axis=0)


def _are_together(layouts: list[Array], num_segments: int, rows: NamedSharding) -> Array:
    """Whether each sequence is on the same device in all of the layouts."""

    def local(layouts: list[Array]) -> Array:
        return (lax.psum(_has_steps(layouts, num_segments).astype(int), rows.spec[0]) <= 1).all()

    return meshes.per_device(local, rows, PartitionSpec(rows.spec[0]), PartitionSpec())(layouts)


def _on_each_device(
    operation: Callable[[list[Any]], T],
    nodes: list[Any],
    x: RaggedBase,
    rows: NamedSharding,
    sharded_ids: list[Array],
) -> T:
    """Runs the operation under ``shard_map``.

    The batches whose ids are listed in ``sharded_ids`` are sharded. Every other array is
    replicated, unless it is in a ``Shares``.
    """
    axes, found = rows.spec[0], list[Any]()
    places = {id(ids): k for k, ids in enumerate(sharded_ids)}
    sharded_values = {
        i: n.values for i, n in enumerate(nodes) if _is_batch(n) and id(n.segment_ids) in places
    }
    replicated = {
        i: nodes[i].segment_mask if i in sharded_values else with_sharded_gradients(n)
        for i, n in enumerate(nodes)
        if isinstance(n, RaggedBase | Array)
    }
    shares = {i: n for i, n in enumerate(nodes) if isinstance(n, Shares)}

    def local(
        split: tuple[list[Array], dict[int, PyTree]],
        replicated: dict[int, Any],
        own: dict[int, Any],
    ) -> tuple[list[Any], list[Array]]:
        layouts, values = split
        given = [own.get(i, replicated.get(i, node)) for i, node in enumerate(nodes)]
        for i in values:
            ids = layouts[places[id(nodes[i].segment_ids)]]
            given[i] = x._replace(values=values[i], segment_ids=ids, segment_mask=replicated[i])
        results, structure = flatten(operation(given), _is_batch)
        found[:] = structure, list(map(_is_batch, results))
        # An empty sequence is on no device, so the first device supplies its result.
        here = _has_steps(layouts, x.num_segments)
        mine = here | ((lax.psum(here.astype(int), axes) == 0) & (lax.axis_index(axes) == 0))
        kept = layouts[places[id(x.segment_ids)]]
        steps = [
            (r.values, None if r.segment_ids is kept else r.segment_ids)
            for r in results
            if _is_batch(r)
        ]
        return varying_as(steps, layouts), [
            _merged(r, mine, axes) for r in results if not _is_batch(r)
        ]

    in_specs = PartitionSpec(axes), PartitionSpec(), {i: n.specs for i, n in shares.items()}
    result_specs = next((n.result_specs for n in shares.values()), PartitionSpec())
    run = meshes.per_device(local, rows, in_specs, (PartitionSpec(axes), result_specs))
    trees = {i: n.tree for i, n in shares.items()}
    steps, merged = map(iter, run((sharded_ids, sharded_values), replicated, trees))

    def batch(values: PyTree, ids: Array | None) -> RaggedBase:
        return x._replace(values=values, segment_ids=x.segment_ids if ids is None else ids)

    return found[0].unflatten(batch(*next(steps)) if kind else next(merged) for kind in found[1])


def _merged(result: Array, mine: Array, axes: Hashable) -> Array:
    """Each sequence's result, taken from the one device at which ``mine`` is true for it."""
    if jnp.issubdtype(result.dtype, jax.dtypes.prng_key):
        data = _merged(jax.random.key_data(result), mine, axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(result))
    return lax.psum(select(mine, result), axes).astype(result.dtype)
