"""A jaxpr as a flat dataflow graph, with its calls inlined. JAX can evaluate any part of it."""

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from seqkit._base import jaxprs

T = TypeVar("T", bound=Any)

# The primitives that only call a jaxpr, with the parameter that holds it.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
# Inlining one of these drops its derivative rule, so that must wait until after differentiation.
CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class UntranslatableError(Exception):
    """The step must run on the scan. The arguments are those of a ``Refusal``."""


class Source(enum.Flag):
    """What a value depends on."""

    NOTHING = 0
    WEIGHTS = enum.auto()
    INPUT = enum.auto()
    STATE = enum.auto()
    CONTEXT = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """A jaxpr's equation, applied to nodes."""

    eqn: JaxprEqn
    operands: Sequence["Node"]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    def bind(self, *operands: Array) -> list[Array]:
        return jaxprs.bind(self.eqn, *operands)

    def results(self) -> list["Node"]:
        sources = functools.reduce(operator.or_, (o.sources for o in self.operands), Source.NOTHING)
        return [Node(v.aval, sources, self, i) for i, v in enumerate(self.eqn.outvars)]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Result number ``index`` of an equation, a constant with a ``value``, or else an argument."""

    type: Any
    sources: Source
    equation: Equation | None = dataclasses.field(default=None, repr=False)
    index: int = 0
    value: Any = None
    number: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def name(self) -> str:
        return self.equation.name if self.equation else ""

    @property
    def operands(self) -> Sequence["Node"]:
        return self.equation.operands if self.equation else ()

    @property
    def shared(self) -> bool:
        """Whether the value is loop-invariant, so that all tokens share it."""
        return self.sources in Source.WEIGHTS


class Inliner(NamedTuple):
    """Turns jaxprs into graphs.

    Attributes:
        calls: The primitives to inline, each with the parameter that holds its jaxpr.
        rewrite: Returns the nodes that replace an equation's results, or None to keep it.
    """

    calls: Mapping[str, str]
    rewrite: Callable[[Equation], Sequence[Node] | None]

    def __call__(
        self, jaxpr: Any, arguments: Sequence[Node], consts: Sequence[Node] | None = None
    ) -> list[Node]:
        return jaxprs.interpret(jaxpr, arguments, self._results, _constant, consts)

    def traced(self, function: Callable[..., Any], arguments: Sequence[Node]) -> list[Node]:
        return self(jax.make_jaxpr(function)(*(node.type for node in arguments)), arguments)

    def _results(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        if parameter := self.calls.get(eqn.primitive.name):
            return self(eqn.params[parameter], operands)
        equation = Equation(eqn, operands)
        return self.rewrite(equation) or equation.results()


def _constant(aval: Any, value: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise UntranslatableError("does not support a derivative rule that closes over a tracer")
    return Node(aval, Source.NOTHING, value=value)


def ancestors(roots: Iterable[T], stop_at: Container[T] = ()) -> list[T]:
    """The roots and all that they are computed from, in topological order.

    This serves nodes and buffers alike. Those in ``stop_at`` are left out, and not looked behind.
    """
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in stop_at:
            found.add(node)
            pending.extend(node.operands)
    return sorted(found, key=lambda node: node.number)


def descendants(order: Iterable[T], roots: Iterable[T]) -> set[T]:
    """The roots, and all in a topological ``order`` that is computed from one of them."""
    found = set(roots)
    for node in order:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def evaluate(outputs: Sequence[Node], known: Mapping[Node, Array]) -> list[Array]:
    """Computes some nodes in JAX, from the ``known`` values of others."""
    values, results = dict(known), dict[Equation, list[Array]]()
    for node in ancestors(outputs, known):
        if (equation := node.equation) is None:
            values[node] = node.value
            continue
        if equation not in results:
            results[equation] = equation.bind(*(values[operand] for operand in equation.operands))
        values[node] = results[equation][node.index]
    return [values[node] for node in outputs]
