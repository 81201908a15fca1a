"""Small array helpers that every layer of the package shares."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import compiling, meshes

PyTree: TypeAlias = Any
"""Arrays in containers whose form is the caller's to choose. A known form has its own type."""
AnyArray: TypeAlias = Array | np.ndarray
"""Checks leave concrete data in NumPy, where it can be read even inside ``jit``."""
Structure: TypeAlias = Any
"""A ``PyTreeDef``, whose own annotation mypy cannot resolve."""
ArrayT = TypeVar("ArrayT", Array, np.ndarray)

_INT32 = np.iinfo(np.int32)


def is_concrete(tree: PyTree) -> bool:
    """Whether the data can be read now, as opposed to being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def flatten(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Structure]:
    """``jax.tree.flatten``, typed as ``Structure``."""
    return jax.tree.flatten(tree, is_leaf)


def is_flax(node: object) -> bool:
    """Whether it is a Flax module, which must stay itself: a copy would keep its changes."""
    return any(kind.__module__.startswith("flax.") for kind in type(node).__mro__)


def is_floating(array: AnyArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def is_half(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype to accumulate in: float32 for narrower floats, otherwise ``dtype``."""
    return jnp.dtype(jnp.float32 if is_half(dtype) else dtype)


def widen(tree: PyTree) -> PyTree:
    """Casts every half-precision leaf to float32."""
    return jax.tree.map(lambda a: a.astype(jnp.float32) if is_half(a.dtype) else a, tree)


def common_dtype(*arrays: ArrayLike) -> np.dtype:
    """The dtype that the arrays promote to, even where strict promotion is on."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def multiply_dtype(x: Array, *weights: Array) -> np.dtype:
    """The dtype in which to multiply an input by weights.

    It is the input's if that has half precision, so that float32 weights give mixed precision.
    Otherwise it is the widest of them.
    """
    real = not any(map(jnp.iscomplexobj, weights))
    return x.dtype if is_half(x.dtype) and real else common_dtype(x, *weights)


def align(leading: ArrayT, like: AnyArray) -> ArrayT:
    """Appends axes of size 1 to ``leading`` until it has the rank of ``like``."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def select(condition: Array, tree: PyTree, otherwise: PyTree = None) -> PyTree:
    """``tree`` where ``condition`` holds along the leading axes, else ``otherwise`` or zero.

    Unlike multiplying by a mask, this stops a NaN in values and gradients alike.
    """
    if otherwise is None:
        otherwise = jax.tree.map(jnp.zeros_like, tree)
    return jax.tree.map(lambda a, b: jnp.where(align(condition, a), a, b), tree, otherwise)


def as_int32(numbers: ArrayLike) -> Array:
    """Integers of any dtype as int32. One that does not fit stays far out, and does not wrap."""
    numbers = jnp.asarray(numbers)
    if numbers.size and jnp.iinfo(numbers.dtype).max > _INT32.max:
        numbers = numbers.clip(max(jnp.iinfo(numbers.dtype).min, _INT32.min), _INT32.max)
    return numbers.astype(jnp.int32)


def is_symbolic(*sizes: int) -> bool:
    """Whether any size is left open for ``jax.export``."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def at_most(size: int, limit: int) -> bool:
    """Whether a size is known to be within a limit. One that is symbolic never is."""
    return not is_symbolic(size) and size <= limit


def as_index(ids: Array, size: int) -> tuple[Array, Array]:
    """Ids of any integer dtype as int32, with -1 outside ``range(size)``, and where that is."""
    ids = jnp.asarray(ids, jnp.int32) if ids.dtype.itemsize < 4 or ids.size == 0 else ids
    bad = (ids < 0) | (ids >= size)
    return jnp.where(bad, -1, ids.astype(jnp.int32)), bad


@functools.partial(compiling.jit, static_argnames="distinct")
def take(tree: PyTree, index: Array, *, distinct: bool = False) -> PyTree:
    """``leaf[index]`` for each leaf, with zeros where the index is negative or too large.

    ``distinct`` promises that no index in range repeats, which spares the gradient its atomics.
    """

    def gather(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if leaf.shape[0] == 0:
            return jnp.zeros(index.shape + leaf.shape[1:], leaf.dtype)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                gather(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf)
            )
        zero = leaf.dtype.type(0).item()
        return leaf.at[index].get(
            mode="fill",
            out_sharding=meshes.after_gather(leaf, index),
            fill_value=zero,
            unique_indices=distinct,
            wrap_negative_indices=False,
        )

    return jax.tree.map(gather, tree)


def take_with_repeats(tree: PyTree, index: Array) -> PyTree:
    """``take`` for indices that repeat: the gradient adds them up in float32 or wider."""
    taken = take(widen(tree), index)
    return jax.tree.map(
        lambda new, old: new.astype(old.dtype) if is_half(old.dtype) else new, taken, tree
    )


def put(tree: PyTree, index: Array, updates: PyTree, *, add: bool = False) -> PyTree:
    """Sets or adds to ``leaf[index]``, skipping indices out of range. The others are distinct."""

    def scatter(leaf: Array, update: Array) -> Array:
        if leaf.size == 0:
            return leaf
        at = jnp.asarray(leaf).at[index]
        write = at.add if add else at.set
        return write(update, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(scatter, tree, updates)


def zeros(leading: tuple[int, ...], like: PyTree, replacing: int = 0) -> PyTree:
    """Zeros typed as ``like``, with ``leading`` in place of its first ``replacing`` axes."""
    return jax.tree.map(lambda a: lax.full_like(a, 0, shape=leading + a.shape[replacing:]), like)


def varying_axes(tree: PyTree) -> tuple[Hashable, ...]:
    """The ``shard_map`` axes over which some leaf differs from device to device."""
    axes = {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).mat.varying}
    return tuple(sorted(axes, key=str))


def varying_as(tree: PyTree, like: PyTree) -> PyTree:
    """Marks a tree as varying over the same axes as ``like``.

    JAX sums a shared value's gradient over devices at the place where it starts to vary. Marking
    it before a loop makes that one sum, and not one in every turn.
    """

    def mark(leaf: Array) -> Array:
        missing = tuple(axis for axis in varying_axes(like) if axis not in varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def grid(*shape: int) -> list[Array]:
    """``jnp.indices`` in int32, for sizes that may be symbolic."""
    return [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))]


def flatten_slots(tree: PyTree) -> PyTree:
    """Merges the first two axes of each leaf."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), tree)


def poison_value(dtype: DTypeLike) -> ArrayLike:
    """What marks bad data under ``jit``: NaN, or the integer that is furthest out."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return np.asarray(limits.min or limits.max, dtype)
    return np.asarray(np.nan).astype(dtype)


@compiling.jit
def poison(bad: Array, tree: PyTree) -> PyTree:
    """Overwrites each leaf with its poison value where ``bad`` holds along the leading axes."""

    def poisoned(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        if is_floating(leaf):  # A sum, unlike a selection, costs the backward pass nothing.
            return leaf + align(jnp.where(bad, jnp.nan, -0.0).astype(leaf.dtype), leaf)
        return jnp.where(align(bad, leaf), poison_value(leaf.dtype), leaf)

    return jax.tree.map(poisoned, tree)


def is_poisoned(integers: Array) -> Array:
    """Where integers hold their poison value, if they have one to spare."""
    return (integers == poison_value(integers.dtype)) & can_be_poisoned(integers)


def can_be_poisoned(tree: PyTree) -> bool:
    """Whether every leaf has a value to spare. A pixel or a hash may be any unsigned one."""
    return all(
        is_floating(leaf)
        or (leaf.dtype.itemsize >= 4 and not jnp.issubdtype(leaf.dtype, jnp.unsignedinteger))
        for leaf in jax.tree.leaves(tree)
    )
