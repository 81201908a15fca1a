"""What all C++ kernels share: the reasons to decline a call, and the call through XLA's FFI."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.interpreters import mlir
from jax.sharding import AxisType

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, is_symbolic, varying_as, wide
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Direction, Library

Type = ShapeDtypeStruct
_DIVIDED = Refusal("cannot be divided among devices by jit", "Call it inside jax.shard_map")


def cannot_take(library: Library, asked: str, call: PyTree, dtype: np.dtype) -> Refusal | None:
    """Returns why a CPU kernel that computes in float32 cannot run a call in ``dtype``."""
    if asked == "auto" and not hardware.on_cpu():
        return Refusal("runs only on a CPU")
    if wide(dtype) != np.float32:
        return Refusal(f"needs float32 or half precision, but this call is in {dtype}", "Cast it")
    return cannot_trace(library, call)


def cannot_trace(library: Library, call: PyTree) -> Refusal | None:
    """Returns why no C++ kernel can take these arrays: their shapes, sharding or the library."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(call)]
    if any(is_symbolic(*each.shape) for each in types):
        return Refusal("needs fixed shapes, but these are symbolic")
    for mesh in {each.sharding.mesh for each in types}:
        axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
        if any(kind == AxisType.Explicit or (kind == AxisType.Auto and n > 1) for n, kind in axes):
            return _DIVIDED
    return library.unavailable()


def cannot_lower(context: mlir.LoweringRuleContext) -> Refusal | None:
    module = context.module_context
    if others := [platform for platform in module.platforms if platform != "cpu"]:
        return Refusal(f"runs only on a CPU, but this is compiled for {others[0]!r}")
    if module.lowering_parameters.for_export:
        return Refusal("cannot be exported, since the program must run without seqkit")
    # Inside shard_map the context has a mesh instead, and each device calls the kernel itself.
    if getattr(module.axis_context, "num_devices", 1) > 1:
        return _DIVIDED
    return None


def run_pass(
    library: Library,
    direction: Direction,
    attributes: Sequence[int],
    arguments: Sequence[Array | None],
    results: Sequence[ShapeDtypeStruct | None],
    *,
    in_place: bool = False,
) -> list[Any]:
    """Calls ``operation::Run``. XLA has no optional arrays, so None is passed as an empty one.

    With ``in_place``, the first result takes over the first argument's memory.
    """
    empty = jnp.zeros(0, np.uint8)
    workspace = ShapeDtypeStruct((library.workspace_bytes(direction, attributes),), np.uint8)
    nothing = ShapeDtypeStruct(empty.shape, empty.dtype)
    types = [*(nothing if each is None else each for each in results), workspace]
    # Each call already uses every core, so a sequential vmap loses little.
    kernel = jax.ffi.ffi_call(
        library.target(direction),
        types,
        vmap_method="sequential",
        input_output_aliases={0: 0} if in_place else None,
    )
    *made, _ = kernel(
        *varying_as([empty if array is None else array for array in arguments], arguments),
        attributes=np.array(attributes, np.int64),
    )
    pairs = zip(varying_as(made, arguments), results, strict=True)
    return [None if each is None else array for array, each in pairs]


def types_if(wanted: Sequence[object], arrays: Sequence[Array | None]) -> list[Type | None]:
    """Returns a backward pass's result types: float32 for each gradient that is wanted."""
    pairs = zip(wanted, arrays, strict=True)
    return [Type(a.shape, np.float32) if asked and a is not None else None for asked, a in pairs]


def cores() -> int:
    """Returns the number of usable cores, which is also the size of XLA's thread pool."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
