"""A rewrite of a step's graph that lets more of the step's work leave the loop."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from seqkit.rnn.backends.graph import Equation, Inliner, Node


def split_concatenated_matmul(
    equation: Equation, inline: Inliner, can_leave: Callable[[Node], bool]
) -> Sequence[Node] | None:
    """``concatenate([a, b]) @ W`` becomes a sum of matmuls, if only some can leave the loop."""
    if equation.name != "dot_general" or equation.results()[0].type.dtype != jnp.float32:
        return None
    contracted, side = equation.params["dimension_numbers"][0], int(equation.operands[0].shared)
    joined, weight = equation.operands[side], equation.operands[1 - side]
    if not (joined.equation and joined.name == "concatenate" and weight.shared):
        return None
    kinds = set(map(can_leave, joined.operands))
    if len(kinds) == 1 or tuple(contracted[side]) != (joined.equation.params["dimension"],):
        return None

    def in_parts(whole: Array, *parts: Array) -> Array:
        sizes = [part.shape[contracted[side][0]] for part in parts]
        blocks = lax.split(whole, sizes, contracted[1 - side][0])
        pairs = zip(blocks, parts, strict=True) if side else zip(parts, blocks, strict=True)
        return functools.reduce(lax.add, (equation.bind(*pair)[0] for pair in pairs))

    return inline.traced(in_parts, [weight, *joined.operands])
