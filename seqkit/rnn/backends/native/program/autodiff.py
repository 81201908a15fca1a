"""Differentiates a step with ``jax.vjp``, and lowers its forward and its backward pass."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from seqkit.rnn.backends import graph
from seqkit.rnn.backends.graph import Equation, Node, Source, UntranslatableError
from seqkit.rnn.backends.native.program import rules
from seqkit.rnn.backends.native.program.builder import Addresses, Builder, addresses
from seqkit.rnn.backends.native.program.ir import Buffer, Op
from seqkit.rnn.backends.native.program.lowering import Lowering

Arrays: TypeAlias = list[Array]
FlatStep: TypeAlias = Callable[[Arrays, Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
"""``(weights, state, x, context) -> (state, y)``, with every array in float32."""

# These commute with a sum over tokens, so JAX applies them once, to a weight's summed gradient.
_LINEAR = {"add_any", "convert_element_type", "reshape", "squeeze", "transpose"}


class Forward(NamedTuple):
    """The buffers that write the next state, and each of a token's outputs."""

    state: Buffer
    outputs: list[Buffer]


class WeightGradient(NamedTuple):
    """A weight's gradient, as a linear function of terms that the kernel sums over tokens."""

    node: Node
    terms: dict[Node, Buffer | None]
    """None stands for a term that is zero."""

    @property
    def sums(self) -> list[Buffer]:
        return [buffer for buffer in self.terms.values() if buffer]


class Backward(NamedTuple):
    """The buffers that write the cotangents of the state, of the inputs and of the weights."""

    state: Buffer
    inputs: list[Buffer]
    weights: list[WeightGradient]


class Activity(NamedTuple):
    """Which of a step's arguments have a gradient that is not a symbolic zero."""

    weights: list[bool]
    state: list[bool]
    inputs: list[bool]
    context: list[bool]


class LoweredStep:
    """A step and its derivative, as buffers.

    The kernel's state lasts for a sequence, so it carries the context too. In the forward pass it
    holds the cell's state and the context. In the backward pass it holds the state's cotangent, the
    context, and the context's cotangent so far.

    Attributes:
        weights: The weights' nodes, from which JAX computes the shared buffers.
        y: The types of the outputs.
        state: The buffers that read each leaf of the state.
        context: The buffers that read each leaf of the context, in either pass.
        cotangents: The buffers that read the cotangents of the next state and of the outputs.
        inference: The step itself.
        forward: The step as ``jax.vjp`` runs it, which follows the user's own derivative rules.
        full_backward: The backward pass for a loss that reads all of the step's results.
    """

    def __init__(self, step: FlatStep, types: Sequence[Sequence[Any]]) -> None:
        sources = Source.WEIGHTS, Source.STATE, Source.INPUT, Source.CONTEXT
        groups = [[Node(t, s) for t in group] for s, group in zip(sources, types, strict=True)]
        self.weights, state, x, self._context = groups
        self._builder = Builder(sum(node.type.size for node in [*state, *self._context]))
        self._lowering = Lowering(self._builder)

        new_state, y = _inlined(_trace(step, groups), groups)
        _require_rules([*new_state, *y], "cell")
        _require_dtypes([*self.weights, *state, *x, *self._context, *y])
        self.y = [node.type for node in y]
        d_state, d_y = ([Node(n.type, Source.STATE) for n in group] for group in (new_state, y))
        self._seeds = [*d_state, *d_y]
        carried = self._read_state([*state, *self._context])
        self.state, self.context = carried[: len(state)], carried[len(state) :]
        # The outputs' cotangents are arrays that come after the inputs.
        self.cotangents = [*self._read_state(d_state), *self._read([*x, *d_y])[len(x) :]]
        self.inference = Forward(*self._write(self._lowering, new_state, y))

        new_state, y, *self._gradients = _vjp(step, [*groups, d_state, d_y])
        roots = [*itertools.chain(*self._gradients)]
        _require_rules([*new_state, *y, *roots], "cell's derivative")
        self._order = graph.ancestors(roots)
        self.forward = Forward(*self._write(self._lowering, new_state, y))
        self.full_backward = self._backward(set())
        self._builder.budget = math.inf  # A pruned backward pass is no longer than this one.

    def activity(self, used: Sequence[bool]) -> Activity:
        """``used`` says which leaves of the final state and of the outputs the loss reads."""
        active = self._active(used)
        weights, state, *others = ([n in active for n in group] for group in self._gradients)
        # An empty sequence's initial state is its final one.
        return Activity(weights, [a or b for a, b in zip(state, used, strict=False)], *others)

    def backward(self, used: Sequence[bool]) -> Backward:
        """As in JAX, an unused result sends back nothing, since zero times infinity is NaN."""
        zeros = graph.descendants(self._order, self._seeds) - self._active(used)
        return self._backward(zeros) if zeros else self.full_backward

    def _active(self, used: Sequence[bool]) -> set[Node]:
        """The nodes that depend on a used result's cotangent, at this step or from a later one."""
        seeds = set(itertools.compress(self._seeds, used))
        while True:
            active = graph.descendants(self._order, seeds)
            carried = zip(self._seeds, self._gradients[1], strict=False)
            if not (more := {seed for seed, gradient in carried if gradient in active} - seeds):
                return active
            seeds |= more

    def _backward(self, zeros: set[Node]) -> Backward:
        lowering, (d_weights, d_state, d_x, d_context) = self._lowering.fork(), self._gradients
        for node in zeros:
            lowering.define_zero(node)

        def summed(gradient: Node) -> WeightGradient:
            terms = {t: None if t in zeros else lowering.accumulated(t) for t in _terms(gradient)}
            return WeightGradient(gradient, terms)

        sums, offset = [], self._builder.state.size
        for node in d_context:
            so_far = addresses(self._builder.state)[0] + offset + np.arange(node.type.size)
            sums.append(self._builder.apply(Op.ADD, so_far, lowering.value(node).ravel()))
            offset += node.type.size
        return Backward(*self._write(lowering, d_state, d_x, sums), list(map(summed, d_weights)))

    def _read(self, nodes: Sequence[Node]) -> list[Buffer]:
        buffers = [self._builder.read(i, node.type.size) for i, node in enumerate(nodes)]
        return self._defined(nodes, buffers)

    def _read_state(self, nodes: Sequence[Node]) -> list[Buffer]:
        sizes = [node.type.size for node in nodes]
        offsets = itertools.accumulate(sizes, initial=0)
        return self._defined(nodes, list(map(self._builder.read_state, offsets, sizes)))

    def _defined(self, nodes: Sequence[Node], buffers: list[Buffer]) -> list[Buffer]:
        for node, buffer in zip(nodes, buffers, strict=True):
            self._lowering.define(node, buffer)
        return buffers

    def _write(
        self,
        lowering: Lowering,
        state: Sequence[Node],
        outputs: Sequence[Node],
        sums: Sequence[Addresses] = (),
    ) -> tuple[Buffer, list[Buffer]]:
        flat = np.concatenate([lowering.value(node).ravel() for node in state])
        context = addresses(self._builder.state)[flat.size :]
        written = [self._builder.write(i, lowering.value(node)) for i, node in enumerate(outputs)]
        return self._builder.write_state(np.concatenate([flat, context, *sums])), written


def _vjp(step: FlatStep, groups: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """The graph of ``(*arguments, d_state, d_y) -> (state, y, *d_arguments)``."""

    def both_passes(*arguments: Arrays) -> tuple[Arrays, ...]:
        results, pullback = jax.vjp(step, *arguments[:-2])
        return *results, *pullback(arguments[-2:])

    try:
        traced = _trace(both_passes, groups)
    except Exception as error:  # A user's rule may raise anything, and may never be needed.
        raise UntranslatableError(f"cannot differentiate the cell: {error}") from error
    if traced[0].effects:
        raise UntranslatableError("does not support side effects, which the cell's derivative has")
    return _inlined(traced, groups)


def _trace(function: Callable[..., Any], groups: Sequence[Sequence[Node]]) -> tuple[Any, Any]:
    return jax.make_jaxpr(function, return_shape=True)(*([n.type for n in g] for g in groups))


def _inlined(traced: tuple[Any, Any], groups: Sequence[Sequence[Node]]) -> list[list[Node]]:
    jaxpr, shapes = traced
    results = iter(_inline(jaxpr, list(itertools.chain(*groups))))
    return [[next(results) for _ in group] for group in shapes]


def _skip_identity(equation: Equation) -> Sequence[Node] | None:
    is_identity = equation.name in rules.IDENTITIES and not rules.unsupported(equation)
    return equation.operands if is_identity else None


_inline = graph.Inliner(graph.CALLS | graph.CUSTOM_DERIVATIVES, _skip_identity)


def _require_rules(outputs: Sequence[Node], owner: str) -> None:
    # A primitive with no rule at all, such as cond, says more than the cast that comes before it.
    for node in sorted(graph.ancestors(outputs), key=lambda node: node.name in rules.RULES):
        if node.equation and not node.shared and (missing := rules.unsupported(node.equation)):
            raise UntranslatableError(f"does not support {missing}, which the {owner} uses")


def _require_dtypes(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if (dtype := node.type.dtype.name) not in rules.DTYPES:
            raise UntranslatableError(
                f"needs float32 or bfloat16, but the step holds {dtype}", "Cast it"
            )


def _terms(gradient: Node) -> list[Node]:
    """The nodes that a gradient is a linear function of, but for constant zeros."""
    seen, pending = set(), [gradient]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(node.operands if _is_linear(node) else ())
    terms = (node for node in seen if not _is_linear(node) and not _is_zero(node))
    return sorted(terms, key=lambda node: node.number)


def _is_linear(node: Node) -> bool:
    dtypes = {each.type.dtype.name for each in (node, *node.operands)}
    return node.name in _LINEAR and dtypes <= {*rules.FLOAT}


def _is_zero(node: Node) -> bool:
    while node.name == "broadcast_in_dim":
        (node,) = node.operands
    return node.value is not None and not np.any(node.value)
