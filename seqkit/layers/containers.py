"""Keeps apart the classes of the layers that another layer holds.

In JAX, the pytree structures of two dataclasses with as many fields compare equal, although their
hashes differ. On JAX 0.10, ``jit`` and ``checkpoint`` therefore run the program of one class for
the other, for about one pair of classes in a hundred.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from seqkit._base.arrays import PyTree, Structure

Class = TypeVar("Class", bound=type)

_CONTAINERS: set[type] = set()


def exact_structure(tree: PyTree) -> tuple[Structure, int]:
    """A key that is equal for two pytrees only if their structures and their classes are."""
    structure = jax.tree.structure(tree)
    return structure, hash(structure)


def register_container(cls: Class) -> Class:
    """``register_dataclass``, for a layer whose structure must tell its children's classes apart.

    This protects a model under a user's own ``jit`` too.
    """
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]
    keys = [jax.tree_util.GetAttrKey(name) for name in dynamic]
    # Layers are immutable, and jit flattens its arguments on every call.
    known = weakref.WeakKeyDictionary[object, _StaticFields]()

    def flatten(layer: object) -> tuple[list[PyTree], _StaticFields]:
        children = [getattr(layer, name) for name in dynamic]
        if (values := known.get(layer)) is None:
            values = _StaticFields(getattr(layer, name) for name in static)
            values.children = jax.tree.structure(_without_containers(children))
            known[layer] = values
        return children, values

    def flatten_with_keys(layer: object) -> tuple[list[tuple[Any, PyTree]], _StaticFields]:
        children, values = flatten(layer)
        return list(zip(keys, children, strict=True)), values

    def unflatten(values: Iterable[object], children: Iterable[PyTree]) -> object:
        return cls(**dict(zip([*static, *dynamic], [*values, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    _CONTAINERS.add(cls)
    return cls


class _StaticFields(tuple[object, ...]):
    """The values of a container's static fields, and beside them the structure of its children.

    Only a difference that JAX would miss makes two of these unequal. Children whose structures
    differ visibly are left for JAX to compare, so a pytree prefix such as ``in_axes`` still fits.
    """

    children: Structure

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _StaticFields) and other is not self:
            ours, theirs = self.children, other.children
            if hash(ours) != hash(theirs) and ours == theirs:
                return False
        return tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _without_containers(child: PyTree) -> PyTree:
    """A nested container checks its own children, so flattening it again would be wasted work."""
    if type(child) in (tuple, list):
        return [_without_containers(item) for item in child]
    return None if type(child) in _CONTAINERS else child
