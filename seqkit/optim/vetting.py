"""Decides whether an optimiser can do without the rows that have no gradient.

It is traced on tables with prime numbers of rows, so that their axis shows wherever it goes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from seqkit._base.arrays import PyTree, flatten

# Each is a running statistic of one element's own gradients.
_ELEMENT_WISE = {
    "TraceState",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByBeliefState",
    "ScaleByLionState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRssState",
    "ScaleByRStdDevState",
}
# Rows whose gradient is zero add nothing to these.
_BLIND_TO_ZEROS = {"reduce_sum", "reduce_or", "reduce_and"}


def owners_of_state(
    optimizer: Any, grads: PyTree, tables: list[int], extra: dict[str, Any]
) -> list[int | None]:
    """For each leaf of the state, which of the ``tables`` it has the rows of, if any."""
    leaves, structure = flatten(grads)
    sizes = dict(zip(tables, _primes(), strict=False))
    shapes = [(sizes[i], *a.shape[1:]) if i in sizes else a.shape for i, a in enumerate(leaves)]
    params = structure.unflatten(map(jax.ShapeDtypeStruct, shapes, (a.dtype for a in leaves)))
    state, owner = jax.eval_shape(optimizer.init, params), {size: i for i, size in sizes.items()}

    def require_element_wise(node: object, holder: str) -> None:
        if isinstance(node, jax.ShapeDtypeStruct):
            if owner.keys() & node.shape and (
                holder not in _ELEMENT_WISE or node.shape not in shapes
            ):
                raise _refusal(f"keeps a {holder}, which needs every row of a table")
            return
        name = type(node).__name__
        holder = (
            name if name.endswith("State") and type(node).__module__.startswith("optax") else holder
        )
        for child in jax.tree.leaves(node, lambda other: other is not node):
            require_element_wise(child, holder)

    require_element_wise(state, "state of its own")
    traced = jax.make_jaxpr(lambda *given: optimizer.update(*given, **extra))(params, state, params)
    _follow(traced.jaxpr, [i >= len(leaves) for i in range(len(traced.jaxpr.invars))], list(owner))
    return [owner.get(leaf.shape[0]) if leaf.ndim else None for leaf in jax.tree.leaves(state)]


def _follow(jaxpr: core.Jaxpr, stateful: Sequence[bool], sizes: list[int]) -> None:
    """``stateful`` says which inputs may be other than zero in a row that has no gradient."""
    marked = {var for var, flag in zip(jaxpr.invars[::-1], stateful[::-1], strict=False) if flag}

    def has_rows(var: Any) -> bool:
        return any(size in sizes for size in getattr(var.aval, "shape", ()))

    for equation in jaxpr.eqns:
        flags = [
            not isinstance(v, core.Literal) and v in marked and has_rows(v) for v in equation.invars
        ]
        if any(flags):
            marked.update(equation.outvars)
        inner = list(core.jaxprs_in_params(equation.params))
        for each in inner:
            _follow(each, flags, sizes)
        for literal in (v.val for v in equation.invars if isinstance(v, core.Literal)):
            if np.ndim(literal) == 0 and any(
                1 <= abs(literal) / n < 2**16 and _is_multiple(literal, n) for n in sizes
            ):
                raise _refusal("takes a mean over a whole table")
        mixes = any(map(has_rows, equation.invars)) and not all(map(has_rows, equation.outvars))
        if mixes and not inner and (any(flags) or equation.primitive.name not in _BLIND_TO_ZEROS):
            raise _refusal("takes a norm, or the like, of a whole table or of its moments")


def _is_multiple(number: Any, size: int) -> bool:
    return bool(
        float(number)
        == float(np.asarray(round(float(number) / size) * size, np.result_type(number)))
    )


def _primes() -> Iterator[int]:
    """Each is larger than the last, and unlike the round sizes that models have."""
    return (
        n for n in range(1_000_003, 2**31, 2) if all(n % k for k in range(3, math.isqrt(n) + 1))
    )


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"The optimiser {problem}, so it cannot visit only some rows. Use SGD, Adagrad, RMSProp, "
        "Adam or AdamW, with any clipping by global norm first, or take dense gradients."
    )
