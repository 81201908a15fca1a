"""Parts a step in two: what the kernel runs for each token, and what JAX does first, all at once.

JAX takes the work on the weights alone, and any work on the input alone that the kernel lacks,
such as looking up a token.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import PyTree, flatten, flatten_slots, varying_as, zeros
from seqkit._base.primitive import types_of
from seqkit._base.stand_ins import map_where, stop_gradient_unless
from seqkit.kernels.choice import without_kernels
from seqkit.ragged import Ragged, assemble
from seqkit.rnn.backends.native.program import graph
from seqkit.rnn.backends.native.program.graph import Equation, Node, Source, UntranslatableError
from seqkit.rnn.backends.native.program.translate import (
    DTYPES,
    KNOWN,
    Arrays,
    FlatStep,
    Translation,
)
from seqkit.rnn.cells.base import Step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A cell of lists of float32 arrays, which the kernel and the scan can both run."""

    weights: Arrays
    step: FlatStep = dataclasses.field(metadata={"static": True})
    translation: Translation = dataclasses.field(metadata={"static": True})

    def __call__(self, state: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        return self.step(self.weights, state, x)


class Split:
    """A step, and its arguments, as the kernel takes them.

    Attributes:
        cell: The part that is left for each token.
        x: That part's inputs.
        initial: Its states.
    """

    def __init__(self, step: Step, initial: PyTree, x: Ragged) -> None:
        types = types_of(lambda: varying_as((zeros((), initial, 1), zeros((), x.values, 2)), x))
        with without_kernels():
            jaxpr, self._results = jax.make_jaxpr(step, return_shape=True)(*types)
        if jaxpr.effects:
            raise UntranslatableError("does not run a cell that prints or has other effects")
        if _described(self._results[0]) != _described(types[0]) or not jax.tree.leaves(initial):
            raise UntranslatableError("needs a cell that has a state, and keeps its types")
        weights = {Node(jax.typeof(const), Source.WEIGHTS): const for const in jaxpr.consts}
        state = [Node(each, Source.STATE) for each in jax.tree.leaves(types[0])]
        inputs = [Node(each, Source.INPUT) for each in jax.tree.leaves(types[1])]
        ends = _inline(jaxpr, [*state, *inputs], list(weights))
        edge = _edge(ends)
        shared, own = [n for n in edge if n.shared], [n for n in edge if not n.shared]

        def flat(*groups: Arrays) -> tuple[Arrays, Arrays]:
            given = zip([*shared, *state, *own], itertools.chain(*groups), strict=True)
            known = {node: _cast(leaf, node.type.dtype) for node, leaf in given}
            made = varying_as(_in_float32(graph.evaluate(ends, known)), groups[1])
            return made[: len(state)], made[len(state) :]

        weights = dict(zip(weights, stop_gradient_unless(x.mask.any(), jaxpr.consts), strict=True))
        arrays = _in_float32(graph.evaluate(shared, weights))
        self.initial = _in_float32(jax.tree.leaves(initial))
        values = _in_float32(_for_each_token(own, weights, inputs, x))
        self.x = assemble(values, x.segment_ids, x.segment_mask)
        one = types_of(
            lambda: varying_as(
                (arrays, zeros((), self.initial, 1), zeros((), self.x.values, 2)),
                (arrays, initial, x),
            )
        )
        self.cell = Flat(arrays, flat, Translation(flat, one))

    def restored(self, finals: Arrays, y: Arrays) -> tuple[PyTree, PyTree]:
        """The cell's results, in the structure and the dtypes of the step's."""
        likes, structure = flatten(self._results)
        pairs = zip([*finals, *y], likes, strict=True)
        return structure.unflatten(_cast(leaf, like.dtype) for leaf, like in pairs)


def _described(tree: PyTree) -> tuple[object, ...]:
    return flatten(tree)[1], *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree))


def _cast(leaf: Array, dtype: np.dtype) -> Array:
    return leaf if leaf.dtype == dtype else lax.convert_element_type(leaf, dtype)


def _in_float32(leaves: Sequence[Array]) -> Arrays:
    """What the kernel cannot hold keeps its dtype, and is refused by that."""
    float32 = np.dtype(np.float32)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    return [_cast(leaf, float32) if leaf.dtype.name in DTYPES else leaf for leaf in leaves]


def _edge(ends: Sequence[Node]) -> list[Node]:
    """What the kernel's part reads of JAX's."""
    nodes = graph.ancestors(ends)
    unknown = [n for n in nodes if n.sources and Source.STATE not in n.sources and not _is_known(n)]
    outside = {n for n in graph.ancestors(unknown) if n.sources}
    outside |= {n for n in nodes if n.sources == Source.WEIGHTS}
    read = {*ends, *(operand for n in graph.ancestors(ends, outside) for operand in n.operands)}
    return sorted(read & outside, key=lambda node: node.number)


def _is_known(node: Node) -> bool:
    dtypes = (each.type.dtype.name for each in (node, *node.operands) if not each.shared)
    return node.name in KNOWN | graph.CALLS_WITH_RULES.keys() and {*dtypes} <= {*DTYPES}


def _for_each_token(
    ends: Sequence[Node], weights: Mapping[Node, Array], inputs: Sequence[Node], x: Ragged
) -> Arrays:
    known = dict(zip(inputs, jax.tree.leaves(x.values), strict=True))
    if missing := [node for node in ends if node not in known]:

        def one(leaves: Arrays) -> Arrays:
            return graph.evaluate(missing, {**weights, **dict(zip(inputs, leaves, strict=True))})

        made = map_where(one, x.mask.ravel(), flatten_slots(list(known.values())))
        for node, leaf in zip(missing, made, strict=True):
            known[node] = leaf.reshape(*x.mask.shape, *node.type.shape)
    return [known[node] for node in ends]


def _product_in_parts(equation: Equation) -> Sequence[Node] | None:
    """``concatenate([x, h]) @ W`` as two products, of which one can leave the loop."""
    if equation.primitive.name != "dot_general":
        return None
    summed, side = equation.params["dimension_numbers"][0], int(equation.operands[0].shared)
    joined, matrix = equation.operands[side], equation.operands[1 - side]
    stateful = {Source.STATE in part.sources for part in joined.operands}
    if not (joined.equation and joined.name == "concatenate" and matrix.shared):
        return None
    if len(stateful) == 1 or tuple(summed[side]) != (joined.equation.params["dimension"],):
        return None

    def in_parts(whole: Array, *parts: Array) -> Array:
        pieces = lax.split(whole, [p.shape[summed[side][0]] for p in parts], summed[1 - side][0])
        pairs = zip(pieces, parts, strict=True) if side else zip(parts, pieces, strict=True)
        return functools.reduce(lax.add, itertools.starmap(equation.bind, pairs))

    return _inline.traced(in_parts, [matrix, *joined.operands])


def _error_function(equation: Equation) -> Sequence[Node] | None:
    """``erf`` with the textbook's derivative. From 0.12 on, JAX's own works on a float's bits."""
    if not (sign := {"erf": 1, "erfc": -1}.get(equation.primitive.name)):
        return None
    function = jax.custom_jvp(lambda x: equation.bind(x))
    function.defjvps(lambda dx, _, x: dx * (sign * 2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
    return _inline.traced(function, equation.operands)


_inline = graph.Inliner(graph.CALLS, lambda e: _product_in_parts(e) or _error_function(e))
