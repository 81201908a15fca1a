"""Makes a kernel that has only a forward and a backward pass support every JAX transform.

    Transform             Computed by
    Evaluation            The kernel's forward pass
    Reverse mode          The kernel's backward pass, as the transpose rule of ``_Tangent``
    Forward mode          The definition's JVP, as the value of ``_Tangent``
    Higher derivatives    The definition, as the JVP rule of ``_Pass``
    vmap                  One larger batch if the weights are shared, or else a mapped kernel

The definition is traced only if one of those transforms needs it, or if the program is lowered for
a platform or a mesh where the kernel cannot run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from seqkit._base import compiling
from seqkit._base.arrays import PyTree, flatten, flatten_slots, varying_as
from seqkit._base.primitive import Axes, Leaves, Primitive, jvp, merge, pick, types_of
from seqkit.kernels.choice import Refusal, Unsupported
from seqkit.ragged import Ragged, assemble, layout

Call: TypeAlias = Any
"""An operation's arguments, as a named tuple and a pytree. Its options must be static."""
Result: TypeAlias = PyTree


class Definition(NamedTuple):
    """An operation's reference implementation.

    Attributes:
        name: The value of ``kernel=`` that selects it.
        run: ``call -> result``, in plain JAX.
        weights: The fields of a call that all sequences share. Every other array in the call and
            the result must have ``rows`` or ``num_segments`` as its leading axis.
    """

    name: str
    run: Callable[[Call], Result]
    weights: tuple[str, ...]


class Passes(NamedTuple):
    """A kernel's forward and backward passes.

    Attributes:
        forward: ``(keep, call) -> (result, residuals)``. Residuals are needed only if ``keep``.
        backward: ``(wanted, call, result, residuals, cotangents) -> gradients``. ``wanted`` and
            ``gradients`` have the structure of the call. ``wanted`` has a bool for each array,
            saying whether its gradient is needed. A zero cotangent is passed as None.
        cannot_lower: Returns why the kernel cannot be used in the program that is being lowered.
        active: ``(wanted, call, cotangents) -> wanted``, without the arrays that no cotangent
            reaches. Their gradients become symbolic zeros, as they would in plain JAX.
    """

    forward: Callable[[bool, Call], tuple[Result, PyTree]]
    backward: Callable[[Call, Call, Result, PyTree, Result], Call]
    cannot_lower: Callable[[mlir.LoweringRuleContext], Refusal | None]
    active: Callable[[Call, Call, Result], Call] = lambda wanted, call, cotangents: wanted


@functools.partial(compiling.jit, static_argnames=("definition", "passes", "asked"))
def run(definition: Definition, passes: Passes, asked: str, call: Call) -> Result:
    """Runs a call on a kernel. ``asked`` is the user's ``kernel=``: its name, or "auto"."""
    return run_uncached(definition, passes, asked, call)


def run_uncached(definition: Definition, passes: Passes, asked: str, call: Call) -> Result:
    """Like ``run``, but without ``jit``, for a call whose static parts are new each time."""
    # Under shard_map, this is where the gradients of shared weights are summed over devices.
    return _Kernel(definition, passes, asked)(varying_as(call, call))


def pull_back(function: Callable[[Call], Result], wanted: Call, call: Call, d: Result) -> Call:
    """Computes ``jax.vjp`` of ``function``, with the conventions of ``Passes.backward``."""
    leaves, structure = flatten(call)
    chosen = jax.tree.leaves(wanted)

    def used(*differentiated: Array) -> Result:
        result = function(structure.unflatten(merge(chosen, differentiated, leaves)))
        return jax.tree.map(lambda leaf, d_leaf: None if d_leaf is None else leaf, result, d)

    return structure.unflatten(merge(chosen, jax.vjp(used, *pick(chosen, leaves))[1](d)))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A kernel's passes and the definition, mapped over ``depth`` leading axes of every array."""

    definition: Definition
    passes: Passes
    asked: str
    depth: int = 0

    def __call__(self, call: Call) -> Result:
        forward = self._mapped(self.passes.forward, False)
        return _Operation(self).bind_like(lambda call: forward(call)[0], call)

    def plain(self, call: Call) -> Result:
        return self._mapped(self.definition.run)(call)

    def forward(self, keep: bool, call: Call) -> tuple[Result, PyTree]:
        kernel_pass = self._mapped(self.passes.forward, keep)

        def plain(call: Call) -> tuple[Result, PyTree]:
            # The backward pass also falls back to the definition, so the residuals are unused.
            _, residuals = types_of(kernel_pass, call)
            blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), residuals)
            return self.plain(call), varying_as(blank, call)

        return _Pass(self, kernel_pass, plain)(call)

    def backward(self, wanted: Call, *arguments: PyTree) -> Call:
        def kernel_pass(*arguments: PyTree) -> Call:
            gradients = self.passes.backward(wanted, *arguments)
            return jax.tree.map(lambda asked, leaf: leaf if asked else None, wanted, gradients)

        def plain(call: Call, result: Result, residuals: PyTree, d: Result) -> Call:
            return pull_back(self.plain, wanted, call, d)

        return _Pass(self, self._mapped(kernel_pass), plain)(*arguments)

    def _mapped(self, function: Callable[..., PyTree], *static: bool) -> Callable[..., PyTree]:
        function = functools.partial(function, *static)
        for _ in range(self.depth):
            function = jax.vmap(function)
        return function


class _Operation(Primitive):
    """The primitive for a whole call. Its JVP rule runs the forward pass and saves residuals."""

    def __init__(self, kernel: _Kernel) -> None:
        self.kernel = kernel

    def value(self, *arguments: Call) -> Result:
        return self.kernel.forward(False, *arguments)[0]

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        (call,) = self.arguments.unflatten(leaves)
        result, residuals = self.kernel.forward(True, call)
        d = _Tangent(self.kernel).bind(self.types, call, result, residuals, tangents)
        return jax.tree.leaves(result), d

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> Result:
        (call,), (call_axes,) = self.arguments.unflatten(leaves), self.arguments.unflatten(axes)
        calls = jax.tree.map(lambda a, axis: batching.bdim_at_front(a, axis, size), call, call_axes)
        weights = {name: getattr(call, name) for name in self.kernel.definition.weights}
        if self.kernel.depth or jax.tree.leaves([getattr(call_axes, name) for name in weights]):
            return dataclasses.replace(self.kernel, depth=self.kernel.depth + 1)(calls)
        stacked = calls._replace(**dict.fromkeys(weights))
        joined = jax.tree.map(
            _merge_mapped_axis, stacked, is_leaf=lambda node: isinstance(node, Ragged)
        )
        flat = jax.tree.leaves(self.kernel(joined._replace(**weights)))
        return self.result.unflatten(
            a.reshape(size, *like.shape) for a, like in zip(flat, self.types, strict=True)
        )


class _Tangent(Primitive):
    """Maps ``(call, result, residuals, tangents)`` to output tangents, linearly in ``tangents``."""

    def __init__(self, kernel: _Kernel) -> None:
        self.kernel = kernel

    def value(self, *arguments: PyTree) -> Leaves:
        call, _, _, tangents = arguments
        leaves, structure = flatten(call)
        return jvp(
            lambda *primals: jax.tree.leaves(self.kernel.plain(structure.unflatten(primals))),
            leaves,
            tangents,
        )[1]

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        call, result, residuals, tangents = self.arguments.unflatten(leaves)
        wanted = flatten(call)[1].unflatten(map(ad.is_undefined_primal, tangents))
        d = flatten(result)[1].unflatten(cotangents)
        wanted = self.kernel.passes.active(wanted, call, d)
        gradients = self.kernel.backward(wanted, call, result, residuals, d)
        d_tangents = merge(jax.tree.leaves(wanted), jax.tree.leaves(gradients))
        given = [
            gradient for gradient, t in zip(d_tangents, tangents, strict=True) if t is not None
        ]
        return [None] * (len(leaves) - len(given)) + given


class _Pass(Primitive):
    """One pass of the kernel, with its plain JAX equivalent for derivatives and as a fallback."""

    def __init__(
        self, kernel: _Kernel, kernel_pass: Callable[..., PyTree], plain: Callable[..., PyTree]
    ) -> None:
        self.kernel, self.kernel_pass, self.plain = kernel, kernel_pass, plain

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.bind_like(self.kernel_pass, *arguments)

    def value(self, *arguments: PyTree) -> PyTree:
        return self.kernel_pass(*arguments)

    def compiled_as(self, context: mlir.LoweringRuleContext) -> Callable[..., PyTree]:
        refusal = self.kernel.passes.cannot_lower(context)
        if refusal and self.kernel.asked != "auto":
            raise Unsupported(self.kernel.asked, refusal, self.kernel.definition.name)
        return self.plain if refusal else self.kernel_pass

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        again = _Pass(self.kernel, self.flat(self.kernel_pass), self.flat(self.plain))
        return again(*leaves), jvp(self.flat(self.plain), leaves, tangents)[1]

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> Leaves:
        kernel_pass, plain = (
            jax.vmap(self.flat(f), tuple(axes)) for f in (self.kernel_pass, self.plain)
        )
        return _Pass(self.kernel, kernel_pass, plain)(*leaves)


def _merge_mapped_axis(stack: Ragged | Array) -> Ragged | Array:
    """Merges the mapped axis into the rows or the segment ids, as ``sk.join`` would."""
    if isinstance(stack, Ragged):
        count, each = stack.segment_mask.shape
        offsets = each * jnp.arange(count, dtype=jnp.int32)[:, None, None]
        ids = layout.offset_ids(stack.segment_ids, each, offsets)
        stack = assemble(stack.values, ids, stack.segment_mask)
    return flatten_slots(stack)
