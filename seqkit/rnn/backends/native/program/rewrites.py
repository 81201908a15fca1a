"""Peephole rewrites of a step's graph, made before it is differentiated."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from seqkit.rnn.backends import graph
from seqkit.rnn.backends.graph import Equation, Node, Source
from seqkit.rnn.backends.rewrites import split_concatenated_matmul


def _simplify_erf_derivative(equation: Equation) -> Sequence[Node] | None:
    """Gives ``erf`` the textbook derivative. From JAX 0.12 on, its own works on a float's bits."""
    if not (sign := {"erf": 1, "erfc": -1}.get(equation.name)):
        return None
    function = jax.custom_jvp(lambda x: equation.bind(x)[0])
    function.defjvps(lambda dx, _, x: dx * (sign * 2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
    return inline.traced(function, equation.operands)


def _join_custom_vjp_results(equation: Equation) -> Sequence[Node] | None:
    """Puts a barrier after a ``custom_vjp`` that has several results.

    If any of them is used, JAX gives the user's backward rule real zeros for the others. The
    barrier ties their cotangents together, so that pruning the backward pass does the same.
    """
    if equation.name != "custom_vjp_call" or len(equation.eqn.outvars) == 1:
        return None
    results = equation.results()
    floats = [node for node in results if jnp.issubdtype(node.type.dtype, jnp.floating)]
    joined = inline.traced(lambda *arrays: lax.optimization_barrier(arrays), floats)
    replacements = dict(zip(floats, joined, strict=True))
    return [replacements.get(node, node) for node in results]


def _rewrite(equation: Equation) -> Sequence[Node] | None:
    return (
        split_concatenated_matmul(equation, inline, lambda node: Source.STATE not in node.sources)
        or _simplify_erf_derivative(equation)
        or _join_custom_vjp_results(equation)
    )


inline = graph.Inliner(graph.CALLS, _rewrite)
