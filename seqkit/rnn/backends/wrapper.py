"""Gives a kernel, which has only a forward and a backward pass, every transform of the scan.

    A value               The kernel's forward pass
    Reverse mode          Its backward pass, which is the transpose of ``_Tangent``
    Forward mode          The scan's, which is the value of ``_Tangent``
    Higher derivatives    The scan's, which are the derivatives of either ``_Pass``
    vmap                  One larger batch if the weights are shared, or else a mapped kernel

The scan is traced only if one of those needs it, or if the program is lowered for a place where
the kernel cannot run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from seqkit._base.arrays import PyTree, flatten, flatten_slots, varying_as, widen
from seqkit._base.primitive import Axes, Leaves, Primitive, jvp, merge, pick, types_of
from seqkit.ragged import assemble
from seqkit.rnn.backends import scan
from seqkit.rnn.backends.call import Call, Refusal, Result, Unsupported


class Passes(NamedTuple):
    """What a kernel brings.

    Attributes:
        forward: ``(keep, call) -> (result, residuals)``. Residuals are needed only if ``keep``.
        backward: ``(wanted, call, result, residuals, cotangents) -> gradients``. ``wanted`` is
            the call with a bool for each array, and ``gradients`` the call with a gradient for
            each that is wanted. A cotangent of zero is None.
        cannot_lower: Why it cannot be a part of the program that is being lowered.
    """

    forward: Callable[[bool, Call], tuple[Result, PyTree]]
    backward: Callable[[Call, Call, Result, PyTree, Result], Call]
    cannot_lower: Callable[[mlir.LoweringRuleContext], Refusal | None]


@functools.partial(jax.jit, static_argnums=0)
def run(passes: Passes, call: Call) -> Result:
    # Gradients add up in the dtype that the weights have here, and over devices at this place.
    call = varying_as(call._replace(cell=widen(call.cell)), call)
    return _Kernel(passes, call.options.kernel)(call)


def pull_back(function: Callable[[Call], Result], wanted: Call, call: Call, d: Result) -> Call:
    """``jax.vjp``, with the arguments and the result of a backward pass."""
    leaves, structure = flatten(call)
    chosen = jax.tree.leaves(wanted)

    def used(*own: Array) -> Result:
        result = function(structure.unflatten(merge(chosen, own, leaves)))
        return jax.tree.map(lambda leaf, twin: None if twin is None else leaf, result, d)

    return structure.unflatten(merge(chosen, jax.vjp(used, *pick(chosen, leaves))[1](d)))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A kernel's passes and the scan, mapped over ``depth`` leading axes of every array."""

    passes: Passes
    asked: str
    depth: int = 0

    def __call__(self, call: Call) -> Result:
        forward = self._mapped(self.passes.forward, False)
        return _Layer(self).bind_like(lambda call: forward(call)[0], call)

    def scan(self, call: Call) -> Result:
        return self._mapped(scan.run)(call)

    def forward(self, keep: bool, call: Call) -> tuple[Result, PyTree]:
        own = self._mapped(self.passes.forward, keep)

        def by_scan(call: Call) -> tuple[Result, PyTree]:
            # The backward pass will be the scan's too, so nothing reads the residuals.
            blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), types_of(own, call)[1])
            return self.scan(call), varying_as(blank, call)

        return _Pass(self, own, by_scan)(call)

    def backward(self, wanted: Call, *arguments: PyTree) -> Call:
        def own(*arguments: PyTree) -> Call:
            gradients = self.passes.backward(wanted, *arguments)
            return jax.tree.map(lambda asked, leaf: leaf if asked else None, wanted, gradients)

        def by_scan(call: Call, result: Result, residuals: PyTree, d: Result) -> Call:
            return pull_back(self.scan, wanted, call, d)

        return _Pass(self, self._mapped(own), by_scan)(*arguments)

    def _mapped(self, function: Callable[..., PyTree], *static: bool) -> Callable[..., PyTree]:
        function = functools.partial(function, *static)
        for _ in range(self.depth):
            function = jax.vmap(function)
        return function


class _Layer(Primitive):
    """The whole of a call."""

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
        if self.kernel.depth or jax.tree.leaves(call_axes.cell):
            return dataclasses.replace(self.kernel, depth=self.kernel.depth + 1)(calls)
        flat = jax.tree.leaves(
            self.kernel(_joined(calls._replace(cell=None))._replace(cell=call.cell))
        )
        return self.result.unflatten(
            a.reshape(size, *like.shape) for a, like in zip(flat, self.types, strict=True)
        )


class _Tangent(Primitive):
    """``(call, result, residuals, tangents)``: the result's tangents, linear in the call's."""

    def __init__(self, kernel: _Kernel) -> None:
        self.kernel = kernel

    def value(self, *arguments: PyTree) -> Leaves:
        call, _, _, tangents = arguments
        leaves, structure = flatten(call)
        return jvp(
            lambda *own: jax.tree.leaves(self.kernel.scan(structure.unflatten(own))),
            leaves,
            tangents,
        )[1]

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        call, result, residuals, tangents = self.arguments.unflatten(leaves)
        wanted = flatten(call)[1].unflatten(map(ad.is_undefined_primal, tangents))
        d = flatten(result)[1].unflatten(cotangents)
        gradients = self.kernel.backward(wanted, call, result, residuals, d)
        return merge(list(map(ad.is_undefined_primal, leaves)), jax.tree.leaves(gradients))


class _Pass(Primitive):
    """One pass of the kernel, beside the scan's way to the same."""

    def __init__(
        self, kernel: _Kernel, own: Callable[..., PyTree], by_scan: Callable[..., PyTree]
    ) -> None:
        self.kernel, self.own, self.by_scan = kernel, own, by_scan

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.bind_like(self.own, *arguments)

    def value(self, *arguments: PyTree) -> PyTree:
        return self.own(*arguments)

    def compiled_as(self, context: mlir.LoweringRuleContext) -> Callable[..., PyTree]:
        refusal = self.kernel.passes.cannot_lower(context)
        if refusal and self.kernel.asked != "auto":
            raise Unsupported(self.kernel.asked, refusal)
        return self.by_scan if refusal else self.own

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        again = _Pass(self.kernel, self.flat(self.own), self.flat(self.by_scan))
        return again(*leaves), jvp(self.flat(self.by_scan), leaves, tangents)[1]

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> Leaves:
        own, by_scan = (jax.vmap(self.flat(f), tuple(axes)) for f in (self.own, self.by_scan))
        return _Pass(self.kernel, own, by_scan)(*leaves)


def _joined(calls: Call) -> Call:
    """A stack of batches as one, with the ids of each moved up past those before it."""
    ids, (count, each) = calls.x.segment_ids, calls.x.segment_mask.shape
    moved = ids + each * lax.broadcasted_iota(jnp.int32, ids.shape, 0)
    # An id that is out of range must stay so, or it would name a sequence of the next batch.
    ids = jnp.where(ids < 0, -1, jnp.where(ids < each, moved, count * each))
    return flatten_slots(calls._replace(x=assemble(calls.x.values, ids, calls.x.segment_mask)))
