"""Argument checks. Each error names the argument, what arrived and the remedy."""

import inspect
import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import AnyArray, PyTree, flatten, is_concrete, is_symbolic, mark_invalid
from seqkit._base.narrowing import narrowed, unmasked


def choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, options))}.")


def integer(name: str, value: int, *, minimum: int | None = 1) -> int:
    """Returns a size or offset that fixes a shape, and so must be a static integer."""
    if is_symbolic(value):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but it fixes a shape. Pass a Python integer.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}. Pass an integer.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} is {value}. Pass {minimum} or more.")
    return operator.index(value)


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether a function takes so many positional arguments. True if it has no signature."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True


def rate(name: str, value: float) -> None:
    """Checks a dropout rate."""
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}. Pass the share to drop: at least 0 and below 1.")


def array(name: str, value: object, step_axes: int | None = None, *, narrow: bool = True) -> Any:
    """Returns ``value`` as an array. Concrete data stays concrete, even inside ``jit``.

    64-bit data is cast by ``narrowed``, unless ``narrow=False`` leaves that to the caller.
    """
    if isinstance(value, jax.Array):
        return value
    if not is_concrete(value):
        return jnp.asarray(value)
    try:
        result = np.asarray(unmasked(value))
    except ValueError:
        raise ValueError(
            f"{name} has rows of different lengths. Pass a rectangular array, or use sk.pack."
        ) from None
    if result.dtype.kind in "OSU":
        raise TypeError(f"{name} is a {type(value).__name__} that holds no numbers. Pass an array.")
    return narrowed(name, result, step_axes) if narrow else result


def arrays(name: str, tree: PyTree, step_axes: int | None = None, *, narrow: bool = True) -> PyTree:
    """Applies ``array`` across a pytree, in which a list of numbers counts as one array.

    A Python scalar stays weakly typed, so that it takes the dtype of the arrays it is used with.
    """

    def is_numbers(node: object) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def convert(path: jax.tree_util.KeyPath, leaf: object) -> AnyArray:
        if type(leaf) in (int, float, complex):
            return jnp.asarray(leaf)
        return array(name + jax.tree_util.keystr(path), leaf, step_axes, narrow=narrow)

    return jax.tree.map_with_path(convert, tree, is_leaf=is_numbers)


def integers(name: str, value: Any, *, remedy: str = "Pass integers.") -> Any:
    value = array(name, value)
    if value.size == 0:
        return value.astype(np.int32)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}. {remedy}")
    return value


def flags(name: str, value: Any) -> Any:
    """Returns booleans for an array of booleans, or of zeros and ones.

    Any other value is an error. A traced value cannot raise, so it reads as False, and the caller
    must set that example's result to NaN, with ``nan_for_invalid_flags`` or ``invalid_flags``.
    """
    value = array(name, value)
    if value.dtype == bool:
        return value
    if not is_concrete(value):
        return value == 1
    data = np.asarray(value)
    refuse(name, data, (data != 0) & (data != 1), "Pass booleans, or only 0 and 1.")
    return data == 1


def invalid_flags(value: Any) -> Array | None:
    """Where traced flags are neither 0 nor 1. None for flags that ``flags`` can check itself."""
    if is_concrete(value) or (value := jnp.asarray(value)).dtype == bool:
        return None
    return (value != 0) & (value != 1)


def nan_for_invalid_flags(results: Array, *given: Any) -> Array:
    """Sets the result of each example to NaN if one of its traced flags is neither 0 nor 1.

    Args:
        results: One number for each example, ``[...]``.
        *given: Flags as the user passed them: None, a scalar, ``[...]``, or ``[..., n]``.
    """
    for invalid in map(invalid_flags, given):
        if invalid is not None:
            results = mark_invalid(
                invalid.any(axis=tuple(range(results.ndim, invalid.ndim))), results
            )
    return results


def shape(name: str, value: AnyArray, expected: tuple[int, ...], axes: str) -> None:
    """Checks a shape. ``axes`` describes the expected one in the error message."""
    if value.shape != expected:
        raise ValueError(f"{name} has shape {value.shape}. Pass {axes}, which is {expected}.")


def one_or_each(name: str, value: AnyArray, count: int, axis: str = "num_segments") -> Any:
    """Broadcasts a scalar or ``[count]`` to ``[count]``. Concrete data stays concrete."""
    if value.ndim:
        shape(name, value, (count,), f"one for all, or [{axis}]")
    on_host = isinstance(value, np.ndarray) and not is_symbolic(count)
    return (np if on_host else jnp).broadcast_to(value, (count,))


def leading(name: str, tree: PyTree, expected: tuple[int, ...], axes: str) -> None:
    """Checks the first axes of every leaf."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(expected)] != expected:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {leaf.shape}. "
                f"Pass [{axes}, ...], which starts with {expected}."
            )


def in_range(
    name: str, ids: AnyArray, size: int, remedy: str, *, where: AnyArray | None = None
) -> None:
    """Checks that ids lie in ``range(size)``, if they are concrete."""
    if is_concrete((ids, where)):
        ids = np.asarray(ids)
        bad = (ids < 0) | (ids >= size)
        refuse(name, ids, bad if where is None else bad & np.asarray(where), remedy)


def refuse(name: str, data: np.ndarray, bad: np.ndarray, remedy: str) -> None:
    """Raises, naming the first entry of ``data`` that is ``bad``, if there is one."""
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(f"{name}{list(index) or ''} is {data[index]}. {remedy}")


def floats(name: str, tree: PyTree) -> None:
    """Checks that every leaf is real or complex floating point."""
    for leaf in jax.tree.leaves(tree):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"{name} has dtype {leaf.dtype}, but floats are needed. "
                "Cast it, or embed token ids with sk.lookup."
            )


def state(name: str, value: PyTree, like: PyTree, axes: str = "[num_segments, ...]") -> PyTree:
    """Returns a state with the structure, shapes and dtypes of ``like``.

    A scalar is broadcast, either to the whole state or to one leaf. A None in ``like`` leaves that
    part unchecked, for the layer that owns it to check.
    """
    leaves, structure = flatten(like, lambda node: node is None)
    if isinstance(value, numbers.Number | np.generic) or getattr(value, "ndim", None) == 0:
        value = structure.unflatten([value] * len(leaves))
    if type(like) is tuple and type(value) is list:
        value = tuple(value)
    try:
        parts = structure.flatten_up_to(value)
    except ValueError:
        count = f" of {len(value)}" if type(value) is tuple else ""
        raise (ValueError if type(like) is tuple else TypeError)(
            f"{name} is a {type(value).__name__}{count}. Pass {_described(like)}, or a scalar."
        ) from None

    def conformed(path: jax.tree_util.KeyPath, expected: Array | None, part: PyTree) -> PyTree:
        if expected is None:
            return part
        label = name + jax.tree_util.keystr(path)
        leaf = arrays(label, part)
        if not hasattr(leaf, "shape"):
            raise TypeError(f"{label} is a {type(part).__name__}. Pass a scalar, or one array.")
        if leaf.ndim:
            shape(label, leaf, expected.shape, axes)
        if leaf.dtype != expected.dtype or not getattr(expected, "weak_type", True):
            castable(label, leaf, expected.dtype, exact=leaf.dtype != expected.dtype)
            leaf = jnp.asarray(leaf, expected.dtype)
        return jnp.broadcast_to(leaf, expected.shape)

    return jax.tree.map_with_path(
        conformed, like, structure.unflatten(parts), is_leaf=lambda node: node is None
    )


def _described(like: PyTree) -> str:
    if type(like) is tuple:
        return f"a tuple of {len(like)} states"
    if type(like).__module__.partition(".")[0] == "seqkit":
        return f"sk.{type(like).__name__}, as zero_state returns"
    return "one array" if hasattr(like, "shape") else f"a state like {flatten(like)[1]}"


def table(name: str, tree: PyTree, axis: str) -> tuple[PyTree, int]:
    """Returns a pytree as arrays, and the size of the first axis, which they must share."""
    tree = arrays(name, tree, 1)
    first = next((leaf.shape for leaf in jax.tree.leaves(tree)), ())
    if not first:
        raise ValueError(f"{name} has no axes. Pass [{axis}, ...].")
    leading(name, tree, first[:1], axis)
    return tree, first[0]


def filler(
    name: str, value: Any, values: Array | jax.ShapeDtypeStruct, *, exact: bool = True
) -> None:
    """Checks that ``value`` can replace one step of ``values`` without being rounded."""
    value, step = array(name, value), values.shape[2:]
    sizes = zip(value.shape[::-1], step[::-1], strict=False)
    if value.ndim > len(step) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"{name} has shape {value.shape}. Pass a scalar, or one step: {step}.")
    castable(name, value, values.dtype, exact=exact)


def castable(name: str, value: AnyArray, dtype: DTypeLike, *, exact: bool = True) -> None:
    """Refuses a cast that would drop an imaginary part or, if ``exact``, change an integer."""
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"{name} is complex, but the values are {dtype}. Cast those, or pass its real part."
        )
    if exact and is_concrete(value) and not jnp.issubdtype(dtype, jnp.inexact):
        data = np.asarray(value)
        with np.errstate(invalid="ignore"):
            changed = data.astype(dtype) != data
        refuse(name, data, changed, f"The values are {dtype}. Pass one, or cast the values.")


def mask(name: str, value: Any, expected: tuple[int, ...], axes: str) -> Any:
    """Returns an optional mask as booleans, all true if there is none."""
    if value is None:
        return (jnp if is_symbolic(*expected) else np).ones(expected, bool)
    value = flags(name, value)
    shape(name, value, expected, axes)
    return value
