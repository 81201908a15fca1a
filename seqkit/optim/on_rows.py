"""Runs an optimiser's update of whole tables on only some of their rows, or refuses.

The update is traced at the tables' full sizes, so any choice that it makes from a shape still
holds. Only operations that are known to be element-wise are then applied to the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import jaxprs
from seqkit._base.arrays import PyTree, align, flatten, take
from seqkit.optim.rows import SparseRows

_NAMES = (
    "abs add and clamp convert_element_type copy div eq exp ge gt integer_pow is_finite le log lt "
    "max min mul ne neg not or pow pvary rsqrt select_n sign sqrt square sub tanh"
)
_ELEMENT_WISE = set(_NAMES.split())
# Each reduction has its identity element.
_REDUCTIONS = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}


class Rows(NamedTuple):
    """The rows of a table-shaped value that a sparse gradient touches, and one extra row.

    If the value is ``uniform``, all of its other rows are equal to the extra one.
    """

    table: int
    values: Array
    uniform: bool


class _Dense(NamedTuple):
    """A whole array, with the equation that computed it, if any, and that equation's operands."""

    array: Array
    equation: Any = None
    operands: Sequence[Any] = ()


_Value: TypeAlias = Rows | _Dense


def refusal(problem: str) -> ValueError:
    return ValueError(
        f"The optimiser {problem}, so it cannot visit only some rows. Use SGD, Adagrad, RMSProp, "
        "Adam or AdamW, with any clipping by global norm first, or take dense gradients."
    )


class OnRows:
    """``tables`` holds the sparse gradients, keyed by their index among the gradients' leaves."""

    def __init__(self, tables: Mapping[int, SparseRows]) -> None:
        self._tables = tables
        self._ids = {i: jnp.append(rows.ids, jnp.int32(rows.size)) for i, rows in tables.items()}

    def run(
        self, update: Callable[..., PyTree], grads: PyTree, state: PyTree, params: PyTree
    ) -> list[Array | Rows]:
        """Returns the result's leaves. In ``grads``, a sparse gradient is given as its values."""
        leaves, structure = flatten((grads, state, params))
        types = [jax.typeof(leaf) for leaf in leaves]
        for i, rows in self._tables.items():
            types[i] = types[i].update(shape=(rows.size, *rows.values.shape[1:]))
            spare = [(0, 1)] + [(0, 0)] * (rows.values.ndim - 1)
            leaves[i] = Rows(i, jnp.pad(rows.values, spare), uniform=True)
            if params is not None:
                place = i - len(jax.tree.leaves(params))
                leaves[place] = Rows(i, take(leaves[place], self._ids[i], distinct=True), False)
        with jax.disable_jit():  # This inlines every jit call.
            jaxpr = jax.make_jaxpr(update)(*structure.unflatten(types))
        # Work on whole tables, such as decaying Adam's mean, is dead code that jit removes.
        arguments = [leaf if isinstance(leaf, Rows) else _Dense(leaf) for leaf in leaves]
        results = jaxprs.interpret(jaxpr, arguments, self._results, lambda _, array: _Dense(array))
        return [each if isinstance(each, Rows) else each.array for each in results]

    def _results(self, equation: Any, operands: list[_Value]) -> Sequence[_Value]:
        name = equation.primitive.name
        if not (tables := {each.table for each in operands if isinstance(each, Rows)}):
            dense = [each for each in operands if isinstance(each, _Dense)]
            results = jaxprs.bind(equation, *(each.array for each in dense))
            return [_Dense(result, equation, dense) for result in results]
        table, first = tables.pop(), operands[0]
        if name in _ELEMENT_WISE and not tables:
            return [self._element_wise(equation, operands, table)]
        if name not in _REDUCTIONS or 0 not in equation.params["axes"]:
            raise refusal(f"uses {name} on a table's rows")
        if not (isinstance(first, Rows) and first.uniform):
            raise refusal("takes a norm, or the like, of a whole table or of its opt_state")
        rows, size = first.values, self._tables[table].size
        read = self._tables[table].ids < size
        counts = align(jnp.append(read.astype(jnp.int32), size - read.sum(dtype=jnp.int32)), rows)
        rows = rows * counts.astype(rows.dtype) if name == "reduce_sum" else rows
        (result,) = jaxprs.bind(equation, jnp.where(counts > 0, rows, _REDUCTIONS[name]))
        return [_Dense(result)]

    def _element_wise(self, equation: Any, operands: Sequence[_Value], table: int) -> Rows:
        parts = [self._rows_of(operand, table) for operand in operands]
        (values,) = jaxprs.bind(equation, *(part.values for part in parts))
        return Rows(table, values, all(part.uniform for part in parts))

    def _rows_of(self, value: _Value, table: int) -> Rows:
        """Gathers the rows as early as it can: from ``opt_state``, before any arithmetic on it."""
        if isinstance(value, Rows):
            return value
        array, equation, operands = value
        if jnp.shape(array)[:1] in ((), (1,)):
            return Rows(table, array, uniform=True)
        if equation is None:
            return Rows(table, take(array, self._ids[table], distinct=True), uniform=False)
        if equation.primitive.name in _ELEMENT_WISE:
            return self._element_wise(equation, operands, table)
        if equation.primitive.name == "broadcast_in_dim" and jnp.size(operands[0].array) == 1:
            shape = len(self._ids[table]), *array.shape[1:]
            scalar = jnp.ravel(operands[0].array)[0]
            return Rows(table, jnp.broadcast_to(scalar, shape), uniform=True)
        raise refusal("makes something for every row of a table, such as noise or a mask")
