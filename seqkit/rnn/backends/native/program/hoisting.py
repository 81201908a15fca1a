"""Loop-invariant code motion: traces a step, and leaves to JAX what need not run in the kernel.

JAX computes what depends on the weights alone, once. It also computes what depends on the input
alone and has no lowering rule, such as an embedding lookup, for all tokens at once.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base import jaxprs
from seqkit._base.arrays import PyTree, flatten, flatten_slots, varying_as, zeros
from seqkit._base.primitive import types_of
from seqkit._base.stand_ins import map_where, stop_gradient_unless
from seqkit.kernels.choice import inside_kernel
from seqkit.ragged import Ragged, assemble
from seqkit.rnn.backends import graph
from seqkit.rnn.backends.call import Result
from seqkit.rnn.backends.graph import Node, Source, UntranslatableError
from seqkit.rnn.backends.native.program import rewrites, rules
from seqkit.rnn.backends.native.program.autodiff import Arrays, FlatStep, LoweredStep


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatCell:
    """A cell on lists of float32 arrays, which the kernel and the scan can both run."""

    weights: Arrays
    step: FlatStep = dataclasses.field(metadata={"static": True})
    lowered: LoweredStep = dataclasses.field(metadata={"static": True})

    def __call__(
        self, state: Arrays, x: Arrays, context: Arrays | None = None
    ) -> tuple[Arrays, Arrays]:
        return self.step(self.weights, state, x, context or [])


class HoistedStep:
    """A step and its arguments, after hoisting.

    Attributes:
        cell: The part of the step that is left for the kernel.
        x: That part's inputs.
        initial: Its initial states.
        context: Its context, which may be an empty list.
    """

    def __init__(
        self, step: Callable[..., Result], initial: PyTree, x: Ragged, *context: PyTree
    ) -> None:
        types = types_of(
            lambda: varying_as(
                (zeros((), initial, 1), zeros((), x.values, 2), *zeros((), context, 1)),
                (x, context),
            )
        )
        with inside_kernel():
            jaxpr, self._results = jax.make_jaxpr(step, return_shape=True)(*types)
        if jaxpr.effects:
            raise UntranslatableError("does not support side effects, such as printing")
        if _signature(self._results[0]) != _signature(types[0]) or not jax.tree.leaves(initial):
            raise UntranslatableError("needs a cell that has a state, and keeps the state's types")
        weights = {Node(jax.typeof(const), Source.WEIGHTS): const for const in jaxpr.consts}
        state = [Node(each, Source.STATE) for each in jax.tree.leaves(types[0])]
        inputs = [Node(each, Source.INPUT) for each in jax.tree.leaves(types[1])]
        # The kernel carries the context with the state, so nothing that reads it is hoisted here.
        fixed = [Node(each, Source.STATE) for each in jax.tree.leaves(types[2:])]
        outputs = rewrites.inline(jaxpr, [*state, *inputs, *fixed], list(weights))
        frontier = _frontier(outputs)
        shared, per_token = [n for n in frontier if n.shared], [n for n in frontier if not n.shared]
        _require_no_custom_vjp_of_weights(outputs)
        _require_little_memory(frontier, [*weights], inputs, outputs, x.mask.size)

        def flat(*groups: Arrays) -> tuple[Arrays, Arrays]:
            given = zip(
                [*shared, *state, *per_token, *fixed], itertools.chain(*groups), strict=True
            )
            known = {node: _cast(leaf, node.type.dtype) for node, leaf in given}
            results = varying_as(_in_float32(graph.evaluate(outputs, known)), groups[1])
            return results[: len(state)], results[len(state) :]

        weights = dict(zip(weights, stop_gradient_unless(x.mask.any(), jaxpr.consts), strict=True))
        arrays = _in_float32(graph.evaluate(shared, weights))
        self.initial = _in_float32(jax.tree.leaves(initial))
        self.context = _in_float32(jax.tree.leaves(context))
        values = _in_float32(_for_each_token(per_token, weights, inputs, x))
        self.x = assemble(values, x.segment_ids, x.segment_mask)
        one_token = types_of(
            lambda: varying_as(
                (
                    arrays,
                    zeros((), self.initial, 1),
                    zeros((), self.x.values, 2),
                    zeros((), self.context, 1),
                ),
                (arrays, initial, x, context),
            )
        )
        self.cell = FlatCell(arrays, flat, LoweredStep(flat, one_token))

    def unflatten(self, finals: Arrays, y: Arrays) -> tuple[PyTree, PyTree]:
        """Gives the flat cell's results the structure and the dtypes of the step's."""
        likes, structure = flatten(self._results)
        pairs = zip([*finals, *y], likes, strict=True)
        return structure.unflatten(_cast(leaf, like.dtype) for leaf, like in pairs)


def _signature(tree: PyTree) -> tuple[object, ...]:
    return flatten(tree)[1], *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree))


def _cast(leaf: Array, dtype: np.dtype) -> Array:
    return leaf if leaf.dtype == dtype else lax.convert_element_type(leaf, dtype)


def _in_float32(leaves: Sequence[Array]) -> Arrays:
    """An array that the kernel cannot hold keeps its dtype, and lowering then refuses it."""
    float32 = np.dtype(np.float32)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    return [_cast(leaf, float32) if leaf.dtype.name in rules.DTYPES else leaf for leaf in leaves]


def _frontier(outputs: Sequence[Node]) -> list[Node]:
    """The hoisted values that the rest of the step reads."""
    nodes = [node for node in graph.ancestors(outputs) if node.sources]
    stateless = [node for node in nodes if Source.STATE not in node.sources]
    hoisted = set(graph.ancestors(n for n in stateless if n.shared or not _has_rule(n)))
    # An equation moves with all of its results, so that its derivative rule runs only once.
    equations = {node.equation for node in hoisted if node.equation}
    hoisted = {node for node in nodes if node in hoisted or node.equation in equations}
    read = {*outputs, *(each for n in graph.ancestors(outputs, hoisted) for each in n.operands)}
    return sorted(read & hoisted, key=lambda node: node.number)


def _has_rule(node: Node) -> bool:
    dtypes = {each.type.dtype.name for each in (node, *node.operands) if each.sources}
    if node.equation is None or not dtypes <= {*rules.DTYPES}:
        return False
    return node.name in graph.CUSTOM_DERIVATIVES or not rules.unsupported(node.equation)


def _require_no_custom_vjp_of_weights(outputs: Sequence[Node]) -> None:
    """The scan applies such a rule at every step. Hoisted, it would see only the steps' sum."""
    nodes = graph.ancestors(outputs)
    equations = [n.equation.eqn for n in nodes if n.equation and n.sources == Source.WEIGHTS]
    if any(each.primitive.name == "custom_vjp_call" for each in jaxprs.nested(equations)):
        raise UntranslatableError(
            "does not support a custom_vjp of the weights alone", "Apply it before dynamic_rnn"
        )


def _require_little_memory(
    frontier: Sequence[Node],
    weights: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    slots: int,
) -> None:
    """The scan holds a value for one step at a time. Hoisted, it is held for all steps at once."""

    def size(nodes: Iterable[Node]) -> int:
        return sum(node.type.size * (1 if node.shared else slots) for node in nodes)

    def hoisted(given: Arrays, x: Arrays) -> Arrays:
        return graph.evaluate(frontier, dict(zip([*weights, *inputs], [*given, *x], strict=True)))

    needed = size(frontier)
    if any(node.equation and not node.shared for node in frontier):
        # Mapping can enlarge a value too, as when a cond's branches get the weights for each token.
        batch = [node.type.update(shape=(slots, *node.type.shape)) for node in inputs]
        mapped = jax.make_jaxpr(jax.vmap(hoisted, (None, 0)))([n.type for n in weights], batch)
        results = (result for each in jaxprs.nested(mapped.eqns) for result in each.outvars)
        needed = max(needed, *(getattr(result.aval, "size", 0) for result in results))
    if needed > 16 * size([*inputs, *outputs]) + 4 * size(weights) + 2**20:
        raise UntranslatableError(
            f"would need {needed * 4 / 2**20:,.0f} MiB for the work that it hoists out of the loop"
        )


def _for_each_token(
    outputs: Sequence[Node], weights: Mapping[Node, Array], inputs: Sequence[Node], x: Ragged
) -> Arrays:
    known = dict(zip(inputs, jax.tree.leaves(x.values), strict=True))
    if missing := [node for node in outputs if node not in known]:

        def one(leaves: Arrays) -> Arrays:
            return graph.evaluate(missing, {**weights, **dict(zip(inputs, leaves, strict=True))})

        results = map_where(one, x.mask.ravel(), flatten_slots(list(known.values())))
        for node, leaf in zip(missing, results, strict=True):
            known[node] = leaf.reshape(*x.mask.shape, *node.type.shape)
    return [known[node] for node in outputs]
