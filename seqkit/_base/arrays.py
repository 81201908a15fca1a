"""Small array helpers that are used throughout the package."""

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
"""Any pytree of arrays. Where the structure is known, annotations use a more specific type."""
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
    """Whether ``node`` is a Flax module. Those are mutable, so copying one would lose updates."""
    return any(kind.__module__.startswith("flax.") for kind in type(node).__mro__)


def is_weight_type(node: object) -> bool:
    """Whether ``node`` stands for a matrix: a pytree with ``shape``, ``dtype``, ``__rmatmul__``."""
    return (
        hasattr(type(node), "__rmatmul__")
        and not jax.tree_util.all_leaves([node])
        and hasattr(node, "shape")
        and hasattr(node, "dtype")
        and not is_flax(node)
    )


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


def multiply_dtype(x: Array, *weights: Any) -> np.dtype:
    """The dtype in which to multiply an input by weights.

    For a half-precision input it is the input's dtype, so that float32 weights give mixed
    precision. Otherwise it is the dtype that the input and the weights promote to.
    """
    dtypes = [w.dtype if is_weight_type(w) else w for w in weights]
    real = not any(jnp.issubdtype(w.dtype, jnp.complexfloating) for w in weights)
    return x.dtype if is_half(x.dtype) and real else common_dtype(x, *dtypes)


def align(leading: ArrayT, like: AnyArray) -> ArrayT:
    """Appends axes of size 1 to ``leading`` until it has the rank of ``like``."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def select(condition: Array, tree: PyTree, otherwise: PyTree = None) -> PyTree:
    """``tree`` where ``condition`` is true along the leading axes, else ``otherwise`` or zero.

    Unlike multiplying by a mask, selecting keeps a NaN out of both values and gradients.
    """
    if otherwise is None:
        otherwise = jax.tree.map(jnp.zeros_like, tree)
    choose = on_key_data(lambda a, b: jnp.where(align(condition, a), a, b))
    return jax.tree.map(choose, tree, otherwise)


def on_key_data(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets a function that only moves entries take PRNG keys too, by giving it their integers."""

    def wrapped(leaf: Array, *others: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return function(leaf, *others)
        data = function(*map(jax.random.key_data, (leaf, *others)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))

    return wrapped


def as_int32(numbers: ArrayLike) -> Array:
    """Casts integers to int32. Values that do not fit saturate instead of wrapping around."""
    numbers = jnp.asarray(numbers)
    if numbers.size and jnp.iinfo(numbers.dtype).max > _INT32.max:
        numbers = numbers.clip(max(jnp.iinfo(numbers.dtype).min, _INT32.min), _INT32.max)
    return numbers.astype(jnp.int32)


def is_symbolic(*sizes: int) -> bool:
    """Whether any size is a symbolic dimension of ``jax.export``."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def at_most(size: int, limit: int) -> bool:
    """Whether ``size <= limit`` is known to hold. False for a symbolic size."""
    return not is_symbolic(size) and size <= limit


def as_index(ids: Array, size: int) -> tuple[Array, Array]:
    """The ids as int32, with -1 for those outside ``range(size)``, and a mask of those."""
    ids = jnp.asarray(ids, jnp.int32) if ids.dtype.itemsize < 4 or ids.size == 0 else ids
    bad = (ids < 0) | (ids >= size)
    return jnp.where(bad, -1, ids.astype(jnp.int32)), bad


@functools.partial(compiling.jit, static_argnames="distinct")
def take(tree: PyTree, index: Array, *, distinct: bool = False) -> PyTree:
    """``leaf[index]`` for each leaf, with zeros where the index is negative or too large.

    ``distinct`` promises that no index in range repeats, so the gradient needs no atomic adds.
    """

    def gather(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if leaf.shape[0] == 0:
            return jnp.zeros(index.shape + leaf.shape[1:], leaf.dtype)
        zero = leaf.dtype.type(0).item()
        return leaf.at[index].get(
            mode="fill",
            out_sharding=meshes.after_gather(leaf, index),
            fill_value=zero,
            unique_indices=distinct,
            wrap_negative_indices=False,
        )

    return jax.tree.map(on_key_data(gather), tree)


def take_with_repeats(tree: PyTree, index: Array) -> PyTree:
    """``take`` for indices that repeat: the gradient adds them up in float32 or wider."""
    taken = take(widen(tree), index)
    return jax.tree.map(
        lambda new, old: new.astype(old.dtype) if is_half(old.dtype) else new, taken, tree
    )


def put(tree: PyTree, index: Array, updates: PyTree, *, add: bool = False) -> PyTree:
    """Sets or adds to ``leaf[index]``. Indices out of range are skipped, and none may repeat."""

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
    """Marks a tree as varying over the same ``shard_map`` axes as ``like``.

    JAX all-reduces the gradient of a replicated value at the place where that value starts to vary.
    Marking it before a loop gives one all-reduce instead of one in every iteration.
    """
    axes = varying_axes(like)

    def mark(leaf: Array) -> Array:
        missing = tuple(axis for axis in axes if axis not in varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def grid(*shape: int) -> list[Array]:
    """``jnp.indices`` in int32, for sizes that may be symbolic."""
    return [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))]


def flatten_slots(tree: PyTree) -> PyTree:
    """Merges the first two axes of each leaf."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), tree)


def invalid_marker(dtype: DTypeLike) -> ArrayLike:
    """The marker of invalid data: NaN, the lowest signed integer or the highest unsigned one."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return np.asarray(limits.min or limits.max, dtype)
    return np.asarray(np.nan).astype(dtype)


@compiling.jit
def mark_invalid(bad: Array, tree: PyTree) -> PyTree:
    """Sets each leaf to NaN, or to its integer marker, where ``bad`` is true on the first axes.

    This is how a function reports bad input under ``jit``, where it cannot raise an error.
    """

    def marked(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        if is_floating(leaf):  # Adding, unlike selecting, costs nothing in the backward pass.
            return leaf + align(jnp.where(bad, jnp.nan, -0.0).astype(leaf.dtype), leaf)
        return jnp.where(align(bad, leaf), invalid_marker(leaf.dtype), leaf)

    return jax.tree.map(marked, tree)


def is_marked_invalid(integers: Array) -> Array:
    """Where integers hold the marker of invalid data. Never true for a dtype that has none."""
    return (integers == invalid_marker(integers.dtype)) & can_mark_invalid(integers)


def can_mark_invalid(tree: PyTree) -> bool:
    """Whether every leaf has a marker of invalid data that real data will not hold.

    Floats and signed integers of 32 bits or more do. Real data can take any value of a narrower or
    unsigned dtype, as pixels and hashes do.
    """
    return all(
        is_floating(leaf)
        or (leaf.dtype.itemsize >= 4 and not jnp.issubdtype(leaf.dtype, jnp.unsignedinteger))
        for leaf in jax.tree.leaves(tree)
    )
