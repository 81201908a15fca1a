"""The arithmetic operators of a ``Ragged``, each of which calls ``Ragged.map``."""

import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit.ragged.base import RaggedBase

Method: TypeAlias = Callable[[Any, Any], Any]


def both_ways(function: Callable[[Array, Array], Array]) -> tuple[Method, Method]:
    """An operator's method and its reflected method, such as ``__add__`` and ``__radd__``."""

    def method(apply: Callable[[Array, Array], Array]) -> Method:
        def run(x: Any, other: Any) -> Any:
            if isinstance(other, RaggedBase):
                return x.map(lambda a, b: jax.tree.map(apply, a, b), other)
            if not isinstance(other, numbers.Number | np.ndarray | np.generic | Array):
                return NotImplemented
            other = checks.arrays("The operand", other)
            for leaf in jax.tree.leaves(x.values):
                _require_one_step(other, leaf, is_product=function is operator.matmul)
            return x.map(lambda step: jax.tree.map(lambda leaf: apply(leaf, other), step))

        return run

    return method(function), method(lambda step, other: function(other, step))


def _require_one_step(other: Array, values: Array, *, is_product: bool) -> None:
    if other.ndim > max(values.ndim - 2, 2 * is_product):
        raise ValueError(
            f"The operand has shape {other.shape}, but a step has {values.shape[2:]}. For a value "
            "at each slot, pass x.with_values(array). For one value per sequence, pass "
            "sk.expand(array, x)."
        )
