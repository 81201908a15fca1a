"""A jaxpr as one flat graph, any part of which can be evaluated again."""

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import Literal, Primitive

T = TypeVar("T", bound=Any)

# The primitives that only call a jaxpr, with the parameter that holds it.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
CALLS_WITH_RULES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class UntranslatableError(Exception):
    """Its arguments are those of a ``Refusal``."""


class Source(enum.Flag):
    """What a value depends on."""

    NOTHING = 0
    WEIGHTS = enum.auto()
    INPUT = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    primitive: Primitive
    params: Mapping[str, Any]
    operands: Sequence["Node"]

    def bind(self, *operands: Array) -> Any:
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Result number ``index`` of an equation, a constant with a ``value``, or else an argument."""

    type: Any
    sources: Source
    equation: Equation | None = None
    index: int = 0
    value: Any = None
    number: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else ""

    @property
    def operands(self) -> Sequence["Node"]:
        return self.equation.operands if self.equation else ()

    @property
    def shared(self) -> bool:
        """Whether it is the same for every token."""
        return self.sources in Source.WEIGHTS


class Inliner(NamedTuple):
    """Makes graphs of jaxprs.

    Attributes:
        calls: The primitives to look inside.
        rewrite: The nodes that stand for an equation's results, or None to keep it.
    """

    calls: Mapping[str, str]
    rewrite: Callable[[Equation], Sequence[Node] | None]

    def __call__(
        self, jaxpr: Any, arguments: Sequence[Node], consts: Sequence[Node] | None = None
    ) -> list[Node]:
        if consts is None:
            consts = [_constant(jax.typeof(c), c) for c in getattr(jaxpr, "consts", ())]
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atom: Any) -> Node:
            return _constant(atom.aval, atom.val) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            equation = Equation(eqn.primitive, eqn.params, operands)
            results: Sequence[Node] | None
            if eqn.primitive.name in self.calls:
                results = self(eqn.params[self.calls[eqn.primitive.name]], operands)
            elif (results := self.rewrite(equation)) is None:
                sources = functools.reduce(operator.or_, (o.sources for o in operands), Source(0))
                results = [Node(v.aval, sources, equation, i) for i, v in enumerate(eqn.outvars)]
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def traced(self, function: Callable[..., Any], arguments: Sequence[Node]) -> list[Node]:
        return self(jax.make_jaxpr(function)(*(node.type for node in arguments)), arguments)


def _constant(kind: Any, value: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise UntranslatableError("cannot follow a derivative's rule that closes over a tracer")
    return Node(kind, Source.NOTHING, value=value)


def ancestors(ends: Iterable[T], known: Container[T] = ()) -> list[T]:
    """All that ``ends`` are made from, themselves included, in order, and back to the ``known``."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending.extend(node.operands)
    return sorted(found, key=lambda node: node.number)


def evaluate(ends: Sequence[Node], known: Mapping[Node, Array]) -> list[Array]:
    values, made = dict(known), dict[Equation, Any]()
    for node in ancestors(ends, known):
        if (equation := node.equation) is None:
            values[node] = node.value
            continue
        if equation not in made:
            made[equation] = equation.bind(*(values[operand] for operand in equation.operands))
        several = equation.primitive.multiple_results
        values[node] = made[equation][node.index] if several else made[equation]
    return [values[node] for node in ends]
