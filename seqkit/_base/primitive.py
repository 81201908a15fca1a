"""Defines a JAX primitive by writing a class.

Only one primitive is registered with JAX. It takes a ``Primitive`` instance as its parameter, and
each of its rules (lowering, JVP, transpose and batching) calls a method of that instance.
"""

import abc
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, TypeAlias

import jax
import jax.extend
from jax import Array
from jax.interpreters import ad, batching, mlir

from seqkit._base.arrays import PyTree, flatten

Leaves: TypeAlias = Sequence[Any]
"""Arrays, or what JAX's rules are given in their place."""
Axes: TypeAlias = Sequence[int | None]


class Primitive(abc.ABC):
    """A function of pytrees that JAX sees as one operation. Use a new instance for each call.

    By default, each transform gives what it would give for ``value``.
    """

    effects: Set[object] = frozenset()

    @abc.abstractmethod
    def value(self, *arguments: PyTree) -> PyTree: ...

    def bind(self, like: PyTree, *arguments: PyTree) -> PyTree:
        """Applies the primitive. ``like`` holds the ``jax.typeof`` of each array of the result."""
        leaves, self.arguments = flatten(arguments)
        self.types, self.result = flatten(like)
        return self.result.unflatten(_primitive.bind(*leaves, rules=self))

    def bind_like(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Applies the primitive, with the result types and the effects that ``function`` has."""
        like, self.effects = _traced(function, *arguments)
        return self.bind(like, *arguments)

    def flat(self, function: Callable[..., PyTree]) -> Callable[..., Leaves]:
        """Wraps a function of this call's arguments so that it takes and returns flat leaves."""
        return lambda *leaves: jax.tree.leaves(function(*self.arguments.unflatten(leaves)))

    def compiled_as(self, context: mlir.LoweringRuleContext) -> Callable[..., PyTree]:
        """The function to lower for the context's platform."""
        return self.value

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """The JVP rule. A zero tangent is None, here and in ``transpose``."""
        return jvp(self.flat(self.value), leaves, tangents)

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        raise NotImplementedError(
            "A kernel's backward pass has no linear_transpose. Use jax.vjp, or the plain back end."
        )

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> PyTree:
        """The ``vmap`` rule. It returns the result with the mapped axis first."""
        return jax.vmap(self.flat(self.value), tuple(axes))(*leaves)

    def __repr__(self) -> str:
        return type(self).__name__.strip("_")


def types_of(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """``jax.eval_shape``, but with the ``shard_map`` axes over which each array varies."""
    return _traced(function, *arguments)[0]


def _traced(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[PyTree, Set[object]]:
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.unflatten(flatten(shapes)[1], jaxpr.out_avals), jaxpr.effects


def jvp(function: Callable[..., Leaves], leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
    """``jax.jvp`` with respect to the leaves whose tangent is not None."""
    moving = [tangent is not None for tangent in tangents]
    return jax.jvp(
        lambda *picked: function(*merge(moving, picked, leaves)),
        pick(moving, leaves),
        pick(moving, tangents),
    )


def pick(chosen: Sequence[bool], leaves: Leaves) -> Leaves:
    return [leaf for leaf, keep in zip(leaves, chosen, strict=True) if keep]


def merge(chosen: Sequence[bool], picked: Iterable[Any], rest: Leaves | None = None) -> list[Any]:
    """Undoes ``pick``. The other places are filled from ``rest``, or with None."""
    picked, rest = iter(picked), rest or [None] * len(chosen)
    return [next(picked) if keep else other for keep, other in zip(chosen, rest, strict=True)]


def _without_zeros(tangents: Leaves) -> Leaves:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


def _lower(context: mlir.LoweringRuleContext, *leaves: mlir.ir.Value, rules: Primitive) -> Leaves:
    return mlir.lower_fun(rules.flat(rules.compiled_as(context)))(context, *leaves)


def _batch(
    axis: Any, leaves: Sequence[Array], axes: Axes, *, rules: Primitive
) -> tuple[Leaves, Axes]:
    if all(place is None for place in axes):
        return _primitive.bind(*leaves, rules=rules), [None] * len(rules.types)
    return jax.tree.leaves(rules.batch(axis.size, leaves, axes)), [0] * len(rules.types)


_primitive = jax.extend.core.Primitive("seqkit_kernel")
_primitive.multiple_results = True
_primitive.def_effectful_abstract_eval(lambda *_, rules: (rules.types, rules.effects))
_primitive.def_impl(lambda *leaves, rules: rules.flat(rules.value)(*leaves))
mlir.register_lowering(_primitive, _lower)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = lambda leaves, d, rules: rules.jvp(leaves, _without_zeros(d))
ad.primitive_transposes[_primitive] = lambda d, *leaves, rules: rules.transpose(
    _without_zeros(d), leaves
)
