"""The operators of a ``Ragged``, each of which calls ``Ragged.map``."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit.ragged.base import RaggedBase

Binary: TypeAlias = Callable[[Any, Any], Any]


def _unary(function: Callable[[Array], Array]) -> Callable[[Any], Any]:
    return lambda x: x.map(lambda step: jax.tree.map(function, step))


def _binary(function: Binary, *, is_product: bool = False, is_comparison: bool = False) -> Binary:
    def method(x: Any, other: Any) -> Any:
        if isinstance(other, RaggedBase):
            return x.map(lambda a, b: jax.tree.map(function, a, b), other)
        if not isinstance(other, numbers.Number | np.ndarray | np.generic | Array):
            if is_comparison and isinstance(other, Collection):
                raise TypeError(  # NotImplemented would make Python compare identities.
                    f"The operand is a {type(other).__name__}. Compare a Ragged with a number, "
                    "one step's array, or another Ragged, such as sk.pack makes."
                )
            return NotImplemented
        if type(other) not in (int, float):  # Powers and comparisons need their exact values.
            other = checks.arrays("The operand", other)
            for leaf in jax.tree.leaves(x.values):
                _require_one_step(other, leaf, is_product=is_product)
        return x.map(lambda step: jax.tree.map(lambda leaf: function(leaf, other), step))

    return method


def _both_ways(function: Binary) -> tuple[Binary, Binary]:
    """An operator's method and its reflected method, such as ``__add__`` and ``__radd__``."""
    is_product = function is operator.matmul
    return (
        _binary(function, is_product=is_product),
        _binary(lambda step, other: function(other, step), is_product=is_product),
    )


def _comparison(compare: Binary) -> Binary:
    return _binary(functools.partial(_exactly, compare), is_comparison=True)


def _exactly(compare: Binary, a: Array, b: Array | float) -> Array:
    """Compares integers by value. JAX casts them first, so to it a uint8 of 156 equals -100."""
    if not jnp.issubdtype(a.dtype, jnp.integer):
        return compare(a, b)
    if isinstance(b, int | float):
        if not jnp.iinfo(a.dtype).min <= b <= jnp.iinfo(a.dtype).max:
            return jnp.full_like(a, compare(0, b), bool)
        floor = np.array(math.floor(b), a.dtype)
        return jnp.where(a == floor, compare(math.floor(b), b), compare(a, floor))
    if a.dtype == b.dtype or not jnp.issubdtype(b.dtype, jnp.integer):
        return compare(a, b)
    unsigned = f"uint{8 * max(a.dtype.itemsize, b.dtype.itemsize)}"
    by_bits = compare(a.astype(unsigned), b.astype(unsigned))
    return jnp.where((a < 0) == (b < 0), by_bits, compare(a >= 0, b >= 0))


def _require_one_step(other: Array, values: Array, *, is_product: bool) -> None:
    if other.ndim > max(values.ndim - 2, 2 * is_product):
        raise ValueError(
            f"The operand has shape {other.shape}, but a step has {values.shape[2:]}. For a value "
            "at each slot, pass x.with_values(array). For one value per sequence, pass "
            "sk.expand(array, x)."
        )


class Operators:
    """Python's operators, step by step."""

    __array_ufunc__ = None  # Makes NumPy defer ``array + x`` to the reflected operators.
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _comparison(operator.lt), _comparison(operator.gt)
    __le__, __ge__ = _comparison(operator.le), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __neg__, __abs__, __invert__ = _unary(operator.neg), _unary(abs), _unary(operator.invert)
    __hash__ = object.__hash__  # Defining __eq__ would remove it.

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Ragged has no truth value. Combine flags with &, | and ~, and reduce them with "
            "flags.values.any() or flags.values.all(where=flags.mask). To test for a missing "
            "batch, use `x is None`."
        )
