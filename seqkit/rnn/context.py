"""Loop-invariant code motion for ``context=``: work on the context runs once for each sequence."""

from collections.abc import Sequence

import jax
from jax import Array

from seqkit._base import jaxprs, meshes
from seqkit._base.arrays import PyTree, flatten, is_half, varying_as, widen, zeros
from seqkit._base.stand_ins import map_where, stop_gradient_unless
from seqkit.kernels.choice import inside_kernel
from seqkit.rnn.backends import graph, rewrites
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.graph import Equation, Node, Source

_INVARIANT = Source.WEIGHTS | Source.CONTEXT


def hoisted(call: Call) -> Call:
    """An equivalent call, whose context is what the cell computes from the context and weights."""
    if call.context is None:
        return call
    call = call._replace(context=jax.tree.map(_on_every_device, call.context))
    cell, x = call.cell, call.x

    def one_step() -> PyTree:
        given = zeros((), call.initial, 1), zeros((), x.values, 2), zeros((), call.context, 1)
        return varying_as(given, (x, given, cell(*given)))

    with inside_kernel():
        types = jax.eval_shape(one_step)
        jaxpr, results = jax.make_jaxpr(lambda *given: cell(*given), return_shape=True)(*types)
    if jaxpr.effects:  # They must happen at every step, and the graph does not keep them.
        return call
    sources = Source.STATE, Source.INPUT, Source.CONTEXT
    state, inputs, context = (
        [Node(jax.typeof(each), source) for each in jax.tree.leaves(group)]
        for source, group in zip(sources, types, strict=True)
    )
    consts = [Node(jax.typeof(const), Source.WEIGHTS) for const in jaxpr.consts]
    outputs = _inline(jaxpr, [*state, *inputs, *context], consts)
    frontier = _frontier(outputs)
    shared = [node for node in frontier if node.shared and node.equation]
    own = [node for node in frontier if not node.shared]

    # Gradients accumulate over steps in the dtype of what was hoisted, so widen it.
    weights = dict(zip(consts, stop_gradient_unless(x.mask.any(), jaxpr.consts), strict=True))
    constants = widen(graph.evaluate(shared, weights))

    def for_one_sequence(leaves: list[Array]) -> list[Array]:
        given = zip(context, varying_as(leaves, types), strict=True)
        return widen(graph.evaluate(own, {**weights, **dict(given)}))

    def step(*given: PyTree) -> Result:
        leaves = [*varying_as(jax.tree.leaves(given), types), *constants]
        pairs = zip([*state, *inputs, *own, *shared], leaves, strict=True)
        known = {n: a.astype(n.type.dtype) if is_half(n.type.dtype) else a for n, a in pairs}
        return flatten(results)[1].unflatten(graph.evaluate(outputs, weights | known))

    if not own:
        return call._replace(cell=step, context=None)
    prepared = map_where(for_one_sequence, x.lengths != 0, jax.tree.leaves(call.context))
    return call._replace(cell=step, context=prepared)


def _on_every_device(leaf: Array) -> Array:
    """Any device may hold any sequence, so each needs the context of them all."""
    sharding = meshes.sharding_of(leaf)
    return meshes.placed(leaf, sharding, None, *sharding.spec[1:]) if sharding else leaf


def _frontier(outputs: Sequence[Node]) -> list[Node]:
    """The loop-invariant values that the rest of the step reads."""
    nodes = graph.ancestors(outputs)
    varying = [n for n in nodes if n.sources not in _INVARIANT or _has_custom_vjp(n)]
    in_loop = graph.descendants(nodes, varying)
    read = {*outputs, *(operand for node in in_loop for operand in node.operands)}
    return [node for node in nodes if node in read and node not in in_loop and node.sources]


def _has_custom_vjp(node: Node) -> bool:
    """Such a rule may not be linear. Hoisted, it would see only the sum of the steps' gradients."""
    equations = jaxprs.nested([node.equation.eqn] if node.equation else [])
    return any(each.primitive.name == "custom_vjp_call" for each in equations)


def _rewrite(equation: Equation) -> Sequence[Node] | None:
    return rewrites.split_concatenated_matmul(equation, _inline, lambda n: n.sources in _INVARIANT)


_inline = graph.Inliner(graph.CALLS, _rewrite)
