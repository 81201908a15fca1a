"""The one loop over a jaxpr's equations, for code that interprets a traced function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax import Array
from jax.extend import core

T = TypeVar("T")


def interpret(
    jaxpr: Any,
    arguments: Sequence[T],
    rule: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T],
    consts: Sequence[T] | None = None,
) -> list[T]:
    """Runs a jaxpr, open or closed, on values of any type.

    Args:
        jaxpr: The function.
        arguments: A value for each of its inputs.
        rule: ``(equation, operands) -> results``.
        constant: ``(aval, array) -> value``, for literals and for the jaxpr's constants.
        consts: Values to use in place of the jaxpr's constants.
    """
    if consts is None:
        arrays = zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True)
        consts = [constant(variable.aval, array) for variable, array in arrays]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(atom: Any) -> T:
        return constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = rule(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(equation: core.JaxprEqn, *operands: Array) -> list[Array]:
    """Applies an equation's primitive, with its parameters, to other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def nested(equations: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These equations, and those inside their calls, loops and branches at any depth."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)
