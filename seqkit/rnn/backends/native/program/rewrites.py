"""Peephole rewrites of a step's graph, made before it is differentiated."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit.rnn.backends.native.program import graph
from seqkit.rnn.backends.native.program.graph import Equation, Node, Source


def _split_concatenated_matmul(equation: Equation) -> Sequence[Node] | None:
    """``concatenate([x, h]) @ W`` becomes two matmuls, so that the first can leave the loop."""
    if equation.name != "dot_general" or equation.results()[0].type.dtype != jnp.float32:
        return None
    contracted, side = equation.params["dimension_numbers"][0], int(equation.operands[0].shared)
    joined, weight = equation.operands[side], equation.operands[1 - side]
    if not (joined.equation and joined.name == "concatenate" and weight.shared):
        return None
    stateful = {Source.STATE in part.sources for part in joined.operands}
    if len(stateful) == 1 or tuple(contracted[side]) != (joined.equation.params["dimension"],):
        return None

    def in_parts(whole: Array, *parts: Array) -> Array:
        sizes = [part.shape[contracted[side][0]] for part in parts]
        blocks = lax.split(whole, sizes, contracted[1 - side][0])
        pairs = zip(blocks, parts, strict=True) if side else zip(parts, blocks, strict=True)
        return functools.reduce(lax.add, (equation.bind(*pair)[0] for pair in pairs))

    return inline.traced(in_parts, [weight, *joined.operands])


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
        _split_concatenated_matmul(equation)
        or _simplify_erf_derivative(equation)
        or _join_custom_vjp_results(equation)
    )


inline = graph.Inliner(graph.CALLS, _rewrite)
