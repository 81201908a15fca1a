"""Runs an optimiser's update of whole tables on only some of their rows, or refuses.

It is traced at the tables' true sizes, so whatever it decides from a shape holds. Only
operations that are known to go element by element are then done on the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from seqkit._base.arrays import PyTree, align, flatten, take
from seqkit.optim.rows import SparseRows

_NAMES = (
    "abs add and clamp convert_element_type copy div eq exp ge gt integer_pow is_finite le log lt "
    "max min mul ne neg not or pow pvary rsqrt select_n sign sqrt square sub tanh"
)
_ELEMENT_WISE = set(_NAMES.split())
# Each with a value that does not change it.
_REDUCTIONS = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}


class Rows(NamedTuple):
    """Some rows of a value, and a last one that stands for all the others if they are ``alike``."""

    table: int
    values: Array
    alike: bool


def refusal(problem: str) -> ValueError:
    return ValueError(
        f"The optimiser {problem}, so it cannot visit only some rows. Use SGD, Adagrad, RMSProp, "
        "Adam or AdamW, with any clipping by global norm first, or take dense gradients."
    )


class OnRows:
    """``tables`` holds the sparse gradients, by their place among all the gradients."""

    def __init__(self, tables: Mapping[int, SparseRows]) -> None:
        self._tables = tables
        self._ids = {i: jnp.append(rows.ids, jnp.int32(rows.size)) for i, rows in tables.items()}
        self._values: dict[Any, Array | Rows] = {}
        self._makers: dict[Any, Any] = {}

    def run(
        self, update: Callable[..., PyTree], grads: PyTree, state: PyTree, params: PyTree
    ) -> list[Array | Rows]:
        """The leaves of the result. In ``grads``, a sparse one is its rows' values."""
        leaves, structure = flatten((grads, state, params))
        types = [jax.typeof(leaf) for leaf in leaves]
        for i, rows in self._tables.items():
            types[i] = types[i].update(shape=(rows.size, *rows.values.shape[1:]))
            spare = [(0, 1)] + [(0, 0)] * (rows.values.ndim - 1)
            leaves[i] = Rows(i, jnp.pad(rows.values, spare), alike=True)
            if params is not None:
                place = i - len(jax.tree.leaves(params))
                leaves[place] = Rows(i, take(leaves[place], self._ids[i], distinct=True), False)
        with jax.disable_jit():  # So that there is nothing to look inside.
            jaxpr = jax.make_jaxpr(update)(*structure.unflatten(types))
        self._values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *leaves], strict=True)
        )
        # What is done here to whole tables, such as decaying a moment, is dropped by jit.
        for equation in jaxpr.eqns:
            self._values.update(zip(equation.outvars, self._results(equation), strict=True))
            self._makers.update(dict.fromkeys(equation.outvars, equation))
        return [self._value(atom) for atom in jaxpr.outvars]

    def _value(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else self._values[atom]

    def _results(self, equation: Any) -> Sequence[Array | Rows]:
        name, given = equation.primitive.name, [self._value(atom) for atom in equation.invars]
        if not (tables := {each.table for each in given if isinstance(each, Rows)}):
            results = _bind(equation, given)
            return results if equation.primitive.multiple_results else [results]
        table = tables.pop()
        if name in _ELEMENT_WISE and not tables:
            return [self._by_element(equation, table)]
        if name not in _REDUCTIONS or 0 not in equation.params["axes"]:
            raise refusal(f"uses {name} on a table's rows")
        if not given[0].alike:
            raise refusal("takes a norm, or the like, of a whole table or of its moments")
        rows, size = given[0].values, self._tables[table].size
        read = self._tables[table].ids < size
        counts = align(jnp.append(read.astype(jnp.int32), size - read.sum(dtype=jnp.int32)), rows)
        rows = rows * counts.astype(rows.dtype) if name == "reduce_sum" else rows
        return [_bind(equation, [jnp.where(counts > 0, rows, _REDUCTIONS[name])])]

    def _by_element(self, equation: Any, table: int) -> Rows:
        parts = [self._rows_of(atom, table) for atom in equation.invars]
        values = _bind(equation, [part.values for part in parts])
        return Rows(table, values, all(part.alike for part in parts))

    def _rows_of(self, atom: Any, table: int) -> Rows:
        """Takes the rows as early as it can: from a moment, and not from what is made of it."""
        if isinstance(value := self._value(atom), Rows):
            return value
        if atom.aval.shape[:1] in ((), (1,)):
            return Rows(table, value, alike=True)
        if (maker := self._makers.get(atom)) is None:
            return Rows(table, take(value, self._ids[table], distinct=True), alike=False)
        if maker.primitive.name in _ELEMENT_WISE:
            return self._by_element(maker, table)
        if maker.primitive.name == "broadcast_in_dim" and maker.invars[0].aval.size == 1:
            number, shape = jnp.ravel(self._value(maker.invars[0]))[0], atom.aval.shape[1:]
            return Rows(
                table, jnp.broadcast_to(number, (len(self._ids[table]), *shape)), alike=True
            )
        raise refusal("makes something for every row of a table, such as noise or a mask")


def _bind(equation: Any, operands: Sequence[Array]) -> Any:
    with equation.ctx.manager:
        parameters = equation.primitive.get_bind_params(equation.params)
        return equation.primitive.bind(*operands, **parameters)
