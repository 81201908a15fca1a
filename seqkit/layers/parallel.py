"""Tensor parallelism (Shoeybi et al., 2019): runs a layer on each device's share of its weights.

A share of a layer is a smaller layer of the same class, with fewer heads or hidden units. Each
device runs the layer's own code on its share under ``shard_map``, and the outputs are summed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.tree_util import KeyPath, keystr

from seqkit._base import meshes
from seqkit._base.arrays import (
    PyTree,
    at_most,
    flatten,
    is_weight_type,
    select,
    varying_as,
    varying_axes,
)
from seqkit._base.division import Division, Sections, stored_axis
from seqkit._base.gradient_sharding import with_sharded_gradients
from seqkit.ops.matmul import sections, shares
from seqkit.ops.matmul.shares import Axes
from seqkit.ragged import Ragged
from seqkit.ragged.sharding import Shares, by_rows, row_array

Class = TypeVar("Class", bound=type)
Split = int | Sections | None


def tensor_parallel(cls: Class) -> Class:
    """A class decorator that runs a layer on each device's share, as its ``division()`` says.

    ``__call__`` and ``step`` are written as for one device. On a mesh, each device runs them on its
    own rows and its own heads or hidden units, and the devices' outputs are summed. So the layer
    must be a dataclass that reads its sizes from its weights, and its output must be such a sum.

    Examples:
        >>> @sk.tensor_parallel
        ... class Wide(sk.MLP):
        ...     def division(self):
        ...         return sk.Division({"input_kernel": 1, "output_kernel": 0})
    """
    methods = {"__call__": _whole, "step": _step, "zero_state": _zero_state}
    for name in (*methods, "division"):
        if not any(name in vars(base) for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__} has no {name}. Give it the methods of sk.Layer, and a method "
                "division that returns an sk.Division."
            )
    for name, wrap in methods.items():
        method = getattr(cls, name)
        setattr(cls, name, functools.wraps(method)(wrap(method)))
    return cls


def field_of(path: KeyPath) -> str:
    """The layer's field that a path to one of its weights begins with."""
    return keystr(path[:1], simple=True)


def splits_of(layer: Any, division: Division, parts: int) -> list[Split] | None:
    """How each of a layer's weights is cut into ``parts``, or None if the layer does not divide."""
    for name in division.weights:
        if not hasattr(layer, name):
            raise ValueError(
                f"The division of {type(layer).__name__} lists {name!r}, which is not one of its "
                "fields. Correct the name."
            )
    found = []
    for path, weight in jax.tree.leaves_with_path(layer, is_leaf=is_weight_type):
        split = _simplest(division.weights.get(field_of(path)), parts)
        if isinstance(split, Sections) and not sections.divide(split, parts):
            return None
        if (axis := stored_axis(split)) is not None:
            if not 0 <= axis < len(weight.shape):
                raise ValueError(
                    f"The division of {type(layer).__name__} has axis {axis} for "
                    f"{field_of(path)}, whose shape is {weight.shape}. Count its axes from 0."
                )
            if not shares.divides(weight, axis, parts):
                return None
        found.append(split)
    return None if (division.heads or 0) % parts else found


def _simplest(split: Split, parts: int) -> Split:
    """One section that divides evenly is an ordinary axis."""
    if isinstance(split, Sections) and len(split.sections) == 1:
        return split if split.sections[0][0] % parts else split.axis
    return split


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How one call of a layer is divided."""

    layer: Any
    division: Division
    axes: Axes
    splits: list[Split]

    def state_splits(self, state: PyTree, leading: int) -> list[Split]:
        """The split of each of a state's leaves. A scalar, or a wrong state, is left whole."""
        splits, structure = flatten(self.division.state, _is_split)
        leaves, given = flatten(state)
        if given != structure:
            return [None] * len(leaves)
        return [
            _shifted(_simplest(split, self.axes.parts), leading) if jnp.ndim(leaf) else None
            for split, leaf in zip(splits, leaves, strict=True)
        ]

    def state_specs(self, leading: int) -> PyTree:
        """The specs of the leaves of the state that a call returns."""
        if self.division.state is None:
            return PartitionSpec()
        splits = jax.tree.leaves(self.division.state, _is_split)
        return [self.spec(_shifted(_simplest(split, self.axes.parts), leading)) for split in splits]

    def spec(self, split: Split) -> PartitionSpec:
        return self.axes.along(split if isinstance(split, int) else None)

    def shares(self, state: PyTree, leading: int) -> Shares:
        """The weights and the state, as lists that ``local`` takes a device's share of."""
        weights = jax.tree.leaves(self.layer, is_weight_type)
        weight_specs = [
            shares.leaf_specs(weight, self.axes.along(stored_axis(split)))
            for weight, split in zip(weights, self.splits, strict=True)
        ]
        state_specs = list(map(self.spec, self.state_splits(state, leading)))
        trees = with_sharded_gradients(weights), jax.tree.leaves(state)
        return Shares(trees, (weight_specs, state_specs), self.state_specs(leading))

    def local(self, weights: list[Any], slots: int) -> Any:
        """This device's share of the layer, for a call on this many slots."""
        tensor, parts = self.axes.tensor, self.axes.parts
        pairs, structure = jax.tree.flatten_with_path(self.layer, is_leaf=is_weight_type)

        def share(path: KeyPath, weight: Any, split: Split) -> Any:
            if field_of(path) == self.division.bias:
                return select(lax.axis_index(tensor) == 0, weight)
            if not isinstance(split, Sections):
                return shares.resized(weight)
            if not split.projection:
                return sections.own(weight, split, tensor)
            # The devices exchange whichever is smaller: the weights, or their products.
            if is_weight_type(weight) or at_most(slots, weight.shape[0]):
                return sections.Fused(weight, split, tensor, parts)
            return sections.own(lax.all_gather(weight, tensor, axis=1, tiled=True), split, tensor)

        paths = [path for path, _ in pairs]
        layer = structure.unflatten(map(share, paths, weights, self.splits))  # type: ignore[attr-defined]
        counts = {name: max(getattr(layer, name) // parts, 1) for name in self.division.counts}
        layer = dataclasses.replace(layer, **counts)
        return layer._as_share(self.layer, tensor) if hasattr(layer, "_as_share") else layer

    def run(
        self,
        method: Callable[[Any, PyTree, PyTree], tuple[PyTree, PyTree]],
        trees: tuple[list[Any], list[Any]],
        state: PyTree,
        x: PyTree,
        leading: int,
    ) -> tuple[PyTree, PyTree]:
        """``method(layer, state, x)`` on one device. ``trees`` is its part of ``shares``."""
        tensor, (weights, leaves) = self.axes.tensor, trees
        # Each gradient is then summed over the devices once, here, and not inside a loop.
        weights, x = varying_as((weights, x), (weights, x))
        splits = self.state_splits(state, leading)
        leaves = [
            sections.own(leaf, split, tensor) if isinstance(split, Sections) else leaf
            for leaf, split in zip(leaves, splits, strict=True)
        ]
        layer = self.local(weights, math.prod(jax.tree.leaves(x)[0].shape[: 2 * leading]))
        state, y = method(layer, flatten(state)[1].unflatten(leaves), x)
        leaves, structure = flatten(state)
        if self.division.state is not None:
            _require_structure(self.layer, self.division.state, structure)

        def joined(leaf: Array, split: Split) -> Array:
            if isinstance(split, Sections):
                return sections.joined(leaf, split, tensor)
            if split is not None:
                return varying_as(leaf, lax.axis_index(tensor))
            if set(tensor).isdisjoint(varying_axes(leaf)):
                return leaf
            return lax.psum(select(lax.axis_index(tensor) == 0, leaf), tensor).astype(leaf.dtype)

        splits = self.state_splits(state, leading)
        return structure.unflatten(map(joined, leaves, splits)), lax.psum(y, tensor)


def _is_split(node: object) -> bool:
    return node is None or isinstance(node, Sections)


def _shifted(split: Split, leading: int) -> Split:
    if isinstance(split, Sections):
        return split._replace(axis=split.axis + leading)
    return None if split is None else split + leading


def _require_structure(layer: object, declared: PyTree, structure: object) -> None:
    if flatten(declared, _is_split)[1] != structure:
        raise ValueError(
            f"The division of {type(layer).__name__} has the state {declared}, but the layer's is "
            f"{structure}. Give an axis, or None, for each of its arrays."
        )


def _plan(layer: Any, x: Ragged | None) -> _Plan | None:
    """None if no mesh axis divides the layer's weights."""
    if not meshes.first_sharding(layer) and not meshes.automatic_axes(tensor=True):
        return None
    division = layer.division()
    for name, split in division.weights.items():
        weight = getattr(layer, name, None)
        if len(getattr(weight, "shape", ())) > 1 and (axis := stored_axis(split)) is not None:
            axes = shares.find(weight, axis, None if x is None else row_array(x))
            if axes is None or not axes.tensor:
                return None
            splits = splits_of(layer, division, axes.parts)
            return None if splits is None else _Plan(layer, division, axes, splits)
    return None


def _on_devices(plan: _Plan, local: Callable[..., Any], given: Shares, *arguments: PyTree) -> Any:
    """``local(trees, *arguments)`` on each device. Every device gets all of the arguments."""
    nodes, structure = flatten(arguments)
    arrays = {i: node for i, node in enumerate(nodes) if isinstance(node, Array)}
    found = []

    def run(trees: PyTree, arrays: dict[int, Array]) -> tuple[list[Array], PyTree]:
        state, y = local(trees, *structure.unflatten(arrays.get(*n) for n in enumerate(nodes)))
        found.append(flatten(state)[1])
        return jax.tree.leaves(state), y

    specs = (given.specs, PartitionSpec()), (given.result_specs, PartitionSpec())
    leaves, y = meshes.per_device(run, plan.axes.by_rows, *specs)(given.tree, arrays)
    return found[-1].unflatten(leaves), y


def _whole(method: Callable[..., tuple[PyTree, Ragged]]) -> Callable[..., tuple[PyTree, Ragged]]:
    undivided = by_rows(flags=("reset", "done"))(method)

    def call(self: Any, x: Ragged, **options: Any) -> tuple[PyTree, Ragged]:
        if not isinstance(x, Ragged) or (plan := _plan(self, x)) is None:
            return undivided(self, x, **options)
        state = options.pop("initial_state", None)

        def local(trees: Any, x: Ragged, **options: Any) -> tuple[PyTree, Ragged]:
            def on_values(layer: Any, state: PyTree, values: PyTree) -> tuple[PyTree, PyTree]:
                state, y = method(layer, x.with_values(values), initial_state=state, **options)
                return state, y.values

            final, y = plan.run(on_values, trees, state, x.values, 1)
            return final, x.with_values(y)

        given = plan.shares(state, 1)
        if plan.axes.rows:
            return by_rows(flags=("reset", "done"))(local)(given, x, **options)
        final, y = _on_devices(plan, lambda t, x, o: local(t, x, **o), given, x, options)
        return final, x.with_values(y.values)

    return call


def _step(method: Callable[..., tuple[PyTree, PyTree]]) -> Callable[..., tuple[PyTree, PyTree]]:
    def step(self: Any, state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        if (plan := _plan(self, None)) is None:
            return method(meshes.gathered(self), state, x)
        inputs = jax.tree.map(jnp.asarray, x)
        return _on_devices(
            plan, lambda t, x: plan.run(method, t, state, x, 0), plan.shares(state, 0), inputs
        )

    return step


def _zero_state(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def zero_state(self: Any, *batch: int, **options: Any) -> PyTree:
        state, mesh = method(self, *batch, **options), jax.sharding.get_abstract_mesh()
        if mesh.empty or (plan := _plan(self, None)) is None:
            return state
        leaves, structure = flatten(state)
        pairs = zip(leaves, map(plan.spec, plan.state_splits(state, len(batch))), strict=True)
        return structure.unflatten(meshes.constrained(leaf, mesh, spec) for leaf, spec in pairs)

    return zero_state
