"""Refusals that must wait: for the platform that is compiled for, or for a transform to happen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from seqkit._arrays import PyTree, flatten
from seqkit.rnn.fused.support import Unsupported


def on_hopper_only(flags: Array) -> Array:
    """The same flags, in a program that compiles for no other kind of device."""
    return _on_hopper.bind(flags)


def transposed_only(
    pull_back: Callable[..., PyTree], outputs: list[Array], kept: PyTree, tangents: PyTree
) -> list[Array]:
    """The tangents of ``outputs``, which may be transposed, as ``grad`` does, but not computed.

    It does the work of a ``custom_vjp``, whose own refusal of forward mode names no remedy.

    Args:
        pull_back: ``(outputs, kept, cotangents) -> gradients``. A zero cotangent is None.
        outputs: The function's results.
        kept: Whatever else ``pull_back`` needs.
        tangents: Those of the function's arguments, laid out like the gradients.
    """
    leaves, structure = flatten((outputs, kept, tangents))
    return _tangents.bind(*leaves, structure=structure, pull_back=pull_back)


def with_no_derivative(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """For a kernel, which only a second derivative would differentiate."""

    def refuse(*_: Any) -> Any:
        raise Unsupported("has no second derivatives")

    guarded = jax.custom_jvp(lambda *arguments: function(*arguments))
    guarded.defjvp(refuse)
    return guarded


def _require_hopper(context: Any, value: Any) -> list[Any]:
    if others := [platform for platform in context.module_context.platforms if platform != "cuda"]:
        raise Unsupported(f"needs an NVIDIA Hopper GPU, but this is compiled for {others[0]!r}")
    # Like Mosaic, this assumes Hopper when compiling on a machine that has no GPU.
    device = jax.extend.backend.get_default_device()
    if not getattr(device, "compute_capability", "9.0").startswith("9."):
        raise Unsupported(f"needs a Hopper GPU (H100 or H200), but this is {device.device_kind}")
    return [value]


def _refuse_forward_mode(*_: Any, **__: Any) -> Any:
    raise Unsupported("has no forward-mode derivative (jvp, jacfwd, linearize)")


def _transpose(cotangents: Any, *leaves: Any, structure: Any, pull_back: Any) -> list[Any]:
    outputs, kept, _ = structure.unflatten(leaves)
    given = [None if isinstance(d, ad.Zero) else d for d in cotangents]
    gradients = jax.tree.leaves(pull_back(outputs, kept, given))
    pairs = zip(leaves, [None] * (len(leaves) - len(gradients)) + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(leaf) else None for leaf, gradient in pairs]


def _batch(axis: Any, leaves: Any, places: Any, *, structure: Any, pull_back: Any) -> Any:
    if mapped := any(place is not None for place in places):
        pull_back = jax.vmap(pull_back)
        leaves = [
            lax.broadcast(leaf, [axis.size]) if place is None else jnp.moveaxis(leaf, place, 0)
            for leaf, place in zip(leaves, places, strict=True)
        ]
    results = _tangents.bind(*leaves, structure=structure, pull_back=pull_back)
    return results, [0 if mapped else None] * len(results)


_on_hopper = jax.extend.core.Primitive("seqkit_on_hopper")
_on_hopper.def_abstract_eval(lambda flags: flags)
_on_hopper.def_impl(lambda flags: flags)  # Only without jit, where Pallas refuses for itself.
batching.defvectorized(_on_hopper)
mlir.register_lowering(_on_hopper, _require_hopper)

_tangents = jax.extend.core.Primitive("seqkit_transposed_only")
_tangents.multiple_results = True
_tangents.def_abstract_eval(lambda *types, structure, pull_back: structure.unflatten(types)[0])
_tangents.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangents, _refuse_forward_mode)
ad.primitive_jvps[_tangents] = _refuse_forward_mode
ad.primitive_transposes[_tangents] = _transpose
batching.fancy_primitive_batchers[_tangents] = _batch
