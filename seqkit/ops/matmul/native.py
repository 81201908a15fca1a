"""``matmul`` in C++, for float32, bfloat16 and quantised weights.

The kernel has two passes. For the few rows of a decoding step, it streams the weights once, without
copying or converting them first. For many rows it packs blocks of them, and converts or dequantises
each block as it does so. A gradient is another product of the second kind.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import at_most, widen
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Library
from seqkit.ops.matmul import xla
from seqkit.ops.matmul.call import Call, Options, Stored
from seqkit.ops.matmul.quantized import Quantized

LIBRARY = Library("matmul", interface=2)
FEWEST_WEIGHTS = 2**14  # With fewer, XLA was measured to be faster.
# With more rows than these, packing the weights is faster than streaming them.
MOST_ROWS, MOST_QUANTIZED_ROWS = 32, 8
_NARROWEST = 64  # With fewer inputs or outputs, as in a LoRA adapter, packing costs too much.
_MOST_MATRICES = 3
_FLOATS = ("float32", "bfloat16")


def declines(call: Call) -> Refusal | None:
    matrices = call.matrices
    for weights in matrices:
        if refusal := _cannot_read(weights, call.options):
            return refusal
    if len(matrices) > _MOST_MATRICES or len({_bits(each) for each in matrices}) > 1:
        return Refusal(f"takes at most {_MOST_MATRICES} matrices, all in one format")
    if at_most(sum(math.prod(each.shape) for each in matrices), FEWEST_WEIGHTS - 1):
        return Refusal(f"is slower than XLA for fewer than {FEWEST_WEIGHTS:,} weights")
    if refusal := native.cannot_take(LIBRARY, "auto", call, call.x.dtype):
        return refusal
    if not at_most(call.rows, MOST_ROWS) and not _packing_pays(call):
        return Refusal(f"is not known to beat XLA for over {MOST_ROWS} rows by these weights")
    return None


def run(call: Call) -> Any:
    x, weights, options = call
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    flat = Call(rows, weights, Options(options.transposed, np.float32))
    results = wrapper.run(_DEFINITION, _PASSES, "auto", flat)
    return jax.tree.map(
        lambda y: y.reshape(*x.shape[:-1], y.shape[1]).astype(options.dtype), results
    )


def _cannot_read(weights: Stored, options: Options) -> Refusal | None:
    if len(weights.shape) != 2:
        return Refusal(f"needs a matrix, but the weights have shape {weights.shape}")
    if isinstance(weights, Quantized):
        if weights.axis != options.transposed:
            return Refusal("needs quantised weights whose groups lie along the inputs")
        if weights.scales.dtype != jnp.bfloat16:
            return Refusal(f"needs scales in bfloat16, but has {weights.scales.dtype}", "Cast them")
    elif weights.dtype.name not in _FLOATS:
        return Refusal(f"needs a matrix of float32 or bfloat16, but has {weights.dtype}", "Cast it")
    return None


def _packing_pays(call: Call) -> bool:
    """Whether the kernel is known to be faster than XLA for many rows."""
    weights, instructions = call.matrices[0], LIBRARY.chosen()
    if call.x.dtype.name not in _FLOATS or min(weights.shape) < _NARROWEST:
        return False
    if isinstance(weights, Quantized):  # XLA would first dequantise the whole matrix.
        return instructions != "portable"
    if instructions == "avx512bf16":  # XLA does not use the bfloat16 instructions.
        return call.x.dtype == jnp.bfloat16
    return instructions == "avx2" and jnp.bfloat16 in (call.x.dtype, weights.dtype)


def _forward(keep: bool, call: Call) -> tuple[Any, None]:
    x, matrices = call.x, call.matrices
    # A user's vmap may have added rows since the back end was chosen.
    if len(x) > MOST_ROWS and not _packing_pays(call):
        return xla.run(call), None
    quantized = isinstance(matrices[0], Quantized)
    transposed = quantized or call.options.transposed
    if len(x) <= (MOST_QUANTIZED_ROWS if quantized else MOST_ROWS):
        results = _multiply(widen(x), matrices, transposed, blocked=False)
    else:
        half = x.dtype == jnp.bfloat16
        left = x if half else widen(x)
        results = [_multiply(left, [each], transposed, half=half)[0] for each in matrices]
    return tuple(results) if isinstance(call.weights, tuple) else results[0], None


def _backward(wanted: Call, call: Call, y: Any, residuals: None, d_y: Any) -> Call:
    x, weights, options = call
    quantized, wants_weights = isinstance(weights, Quantized), any(jax.tree.leaves(wanted.weights))
    few = len(x) <= MOST_ROWS and not quantized
    if (
        few
        or isinstance(weights, tuple)
        or (quantized and wants_weights)
        or not _packing_pays(call)
    ):
        return wrapper.pull_back(xla.run, wanted, call, d_y)
    half, transposed = x.dtype == jnp.bfloat16, quantized or options.transposed
    # The wrapper discards a gradient that is not wanted, so the argument can stand in for it.
    if wanted.x:
        call = call._replace(
            x=_multiply(d_y, [weights], not transposed, half=half)[0].astype(x.dtype)
        )
    if wants_weights:
        left, right = (d_y, x) if transposed else (x, d_y)
        (d_weights,) = _multiply(left, [right], False, half=half, x_transposed=True)
        call = call._replace(weights=d_weights.astype(weights.dtype))
    return call


def _multiply(
    x: Array,
    matrices: Sequence[Stored],
    transposed: bool,
    *,
    blocked: bool = True,
    half: bool = False,
    x_transposed: bool = False,
) -> list[Array]:
    """One call of the kernel. The options are fields of ``Shape`` in ``native/matmul/call.h``."""
    rows, inputs = x.shape[::-1] if x_transposed else x.shape
    outputs = [_stored_shape(each)[0 if transposed else 1] for each in matrices]
    unused = [0] * (_MOST_MATRICES - len(matrices))
    sizes = rows, inputs, len(matrices), *outputs, *unused
    formats = _bits(x), _bits(matrices[0]), x_transposed, transposed
    shape = *sizes, *formats, blocked, half, native.cores()
    results = [native.Type((rows, width), np.float32) for width in outputs]
    return native.run_pass(LIBRARY, "forward", shape, [x, *jax.tree.leaves(matrices)], results)


def _stored_shape(matrix: Stored) -> tuple[int, ...]:
    return (len(matrix.values), matrix.inputs) if isinstance(matrix, Quantized) else matrix.shape


def _bits(matrix: Stored) -> int:
    return matrix.bits if isinstance(matrix, Quantized) else 8 * matrix.dtype.itemsize


_DEFINITION = wrapper.Definition("xla", xla.run, weights=("weights",))
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
