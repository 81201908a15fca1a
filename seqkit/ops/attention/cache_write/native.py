"""``cache_write`` in C++, for bfloat16 on a CPU, where XLA converts and copies the whole array."""

import jax.numpy as jnp
from jax import Array

from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Library
from seqkit.ops.attention.cache_write import xla
from seqkit.ops.attention.cache_write.xla import Call

LIBRARY = Library("cache_write", interface=1)


def declines(call: Call) -> Refusal | None:
    if not call.cached.dtype == call.step.dtype == jnp.bfloat16:
        return Refusal("needs bfloat16")
    return native.cannot_take(LIBRARY, "auto", call, call.cached.dtype)


def run(call: Call) -> Array:
    return wrapper.run(_DEFINITION, _PASSES, "auto", call)


def _forward(keep: bool, call: Call) -> tuple[Array, None]:
    cached, step, entry = call
    arrays, results = (
        [cached, step, entry.astype(jnp.int32)],
        [native.Type(cached.shape, cached.dtype)],
    )
    return native.run_pass(LIBRARY, "forward", cached.shape, arrays, results, in_place=True)[
        0
    ], None


def _backward(wanted: Call, call: Call, result: Array, residuals: None, d_result: Array) -> Call:
    return wrapper.pull_back(xla.run, wanted, call, d_result)


_DEFINITION = wrapper.Definition("xla", xla.run, weights=())
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
