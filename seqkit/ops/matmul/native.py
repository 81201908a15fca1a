"""``matmul`` in C++, for the few rows of a decoding step.

It reads the weights once, on every core, without copying or converting them first.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import at_most, widen
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Library
from seqkit.ops.matmul import xla
from seqkit.ops.matmul.call import Call, Options

LIBRARY = Library("matmul", interface=1)
# With more rows or fewer weights than these, XLA was measured to be faster.
MOST_ROWS, FEWEST_WEIGHTS = 32, 2**14


def declines(call: Call) -> Refusal | None:
    weights = call.weights
    if weights.ndim != 2 or weights.dtype.name not in ("float32", "bfloat16"):
        return Refusal(f"needs a matrix of float32 or bfloat16, but has {weights.dtype}", "Cast it")
    if at_most(weights.size, FEWEST_WEIGHTS - 1):
        return Refusal(f"is slower than XLA for fewer than {FEWEST_WEIGHTS:,} weights")
    if not at_most(call.rows, MOST_ROWS):
        return Refusal(f"is slower than XLA for more than {MOST_ROWS} rows")
    return native.cannot_take(LIBRARY, "auto", call, call.x.dtype)


def run(call: Call) -> Array:
    x, weights, options = call
    rows = widen(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    flat = Call(rows, weights, Options(options.transposed, np.float32))
    y = wrapper.run(_DEFINITION, _PASSES, "auto", flat)
    return y.reshape(*x.shape[:-1], y.shape[1]).astype(options.dtype)


def _forward(keep: bool, call: Call) -> tuple[Array, None]:
    x, weights, options = call
    if len(x) > MOST_ROWS:  # A user's vmap has added rows since the back end was chosen.
        return xla.run(call), None
    outputs = weights.shape[0 if options.transposed else 1]
    # The fields of Shape in native/matmul/kernel.cc.
    shape = *x.shape, outputs, weights.dtype == jnp.bfloat16, options.transposed, native.cores()
    result = native.Type((len(x), outputs), np.float32)
    return native.run_pass(LIBRARY, "forward", shape, [x, weights], [result])[0], None


def _backward(wanted: Call, call: Call, y: Array, residuals: None, d_y: Array) -> Call:
    return wrapper.pull_back(xla.run, wanted, call, d_y)


_DEFINITION = wrapper.Definition("xla", xla.run, weights=("weights",))
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
