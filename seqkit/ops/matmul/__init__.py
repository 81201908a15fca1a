"""Matrix multiplication by weights: the only code that reads a projection's matrix.

Layers, cells and output heads may look at the ``shape`` and ``dtype`` of such a matrix. To multiply
by it, or to take a part of it, they call a function of this package. How the weights are stored is
therefore known in this folder alone. Back ends read arrays and ``Quantized`` matrices. LoRA and
users' types are dealt with here, before a back end is chosen.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import at_most, is_weight_type, multiply_dtype, wide, widen
from seqkit.kernels.choice import Backends
from seqkit.ops.matmul import custom, shares, xla
from seqkit.ops.matmul.call import Call, Options
from seqkit.ops.matmul.lora import LoRA
from seqkit.ops.matmul.parts import (
    as_arrays,
    has_weight_types,
    row_blocks,
    split_columns,
    take_rows,
)
from seqkit.ops.matmul.quantized import Quantized

__all__ = [
    "affine",
    "affine_parts",
    "affines",
    "as_arrays",
    "has_weight_types",
    "matmul",
    "plain_matmul",
    "row_blocks",
    "split_columns",
    "take_rows",
]

BACKENDS = Backends("matmul", __name__)
# With more rows than this, the cost of a call is too small a part of it to be worth sharing.
_MOST_ROWS_TO_SHARE = 32


def matmul(
    x: ArrayLike, weight: Any, *, transposed: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """``x @ weight``, for any type of weight. Every layer and output head multiplies with this.

    A half-precision ``x`` is multiplied in its own dtype, so float32 weights give mixed precision.
    Otherwise the product is in the dtype that the two promote to.

    Args:
        x: Floats ``[..., inputs]``.
        weight: ``[inputs, outputs]``: an array, a weight from ``quantize`` or ``with_lora``, or
            your own pytree that has ``shape``, ``dtype`` and ``__rmatmul__``.
        transposed: The weight is ``[outputs, inputs]``, and the result is ``x @ weight.T``.
        dtype: The dtype of the result. By default, that of the product.

    Examples:
        >>> weight = sk.quantize(jnp.full((4, 2), 0.5), bits=4)
        >>> sk.matmul(jnp.ones(4), weight).tolist()
        [2.0, 2.0]
    """
    return _product(_on_best_back_end, *_checked(x, weight, transposed, dtype))


def plain_matmul(x: Array, weight: Any) -> Array:
    """``matmul`` in plain JAX, for a loop that another operation compiles, such as a cell's."""
    return _product(xla.run, *_checked(x, weight))


def affine(x: Array, weights: Any, bias: Array | None) -> Array:
    """``x @ weights + bias`` for one step, in the dtype of ``x``. The sum is float32 or wider."""
    return _plus(matmul(x, weights, dtype=x.dtype), bias)


def affines(x: Array, projections: Sequence[tuple[Any, Array | None]]) -> list[Array]:
    """``affine`` for each pair of weights and bias. A decoding step is one kernel call for all."""
    matrices, biases = zip(*projections, strict=True)
    call = Call(x, matrices, Options(False, x.dtype))
    if _can_share(call) and BACKENDS.choose("auto", call).kernel != BACKENDS.names[-1]:
        return list(map(_plus, _on_best_back_end(call), biases))
    return [affine(x, *projection) for projection in projections]


def affine_parts(x: Array, weights: Any, bias: Array | None, at: Sequence[int]) -> list[Array]:
    """``jnp.split(affine(x, weights, bias), at)``, for a fused projection of one step.

    Splitting makes a copy, so this splits whichever is smaller: the results of all the slots that
    it is mapped over, or an array of weights.
    """
    if is_weight_type(weights) or at_most(_checked(x, weights).rows, weights.shape[0]):
        return jnp.split(affine(x, weights, bias), at, axis=-1)
    biases = [None] * (len(at) + 1) if bias is None else jnp.split(bias, at)
    return [affine(x, *part) for part in zip(split_columns(weights, at), biases, strict=True)]


def _on_best_back_end(call: Call) -> Any:
    return BACKENDS.run("auto", call)


def _product(run: Callable[[Call], Any], x: Array, weights: Any, options: Options) -> Array:
    if isinstance(weights, LoRA):
        adapter = weights.adapter
        first, second = (adapter.b, adapter.a) if options.transposed else (adapter.a, adapter.b)
        hidden = run(Call(x, first, Options(options.transposed, x.dtype)))
        update = run(Call(hidden * adapter.scale, second, options))
        return _product(run, x, weights.base, options) + update
    if _is_custom(weights):
        return custom.multiply(x, weights, options.transposed).astype(options.dtype)
    return run(Call(x, weights, options))


def _is_custom(weights: object) -> bool:
    return is_weight_type(weights) and not isinstance(weights, Quantized | LoRA)


def _plus(y: Array, bias: Array | None) -> Array:
    return y if bias is None else (widen(y) + bias.astype(wide(y.dtype))).astype(y.dtype)


def _can_share(call: Call) -> bool:
    """Whether the matrices are all stored alike, in a form that a back end reads."""
    matrices, x = call.matrices, call.x
    if len(matrices) < 2 or not at_most(call.rows, _MOST_ROWS_TO_SHARE):
        return False
    if not all(isinstance(w, jax.Array | Quantized) for w in matrices):
        return False
    kinds = {(w.dtype, w.shape[:-1], isinstance(w, Quantized) and w.bits) for w in matrices}
    fits = matrices[0].shape[:-1] == x.shape[-1:] and multiply_dtype(x, matrices[0]) == x.dtype
    return len(kinds) == 1 and fits


def _checked(x: Any, weight: Any, transposed: bool = False, dtype: DTypeLike | None = None) -> Call:
    if hasattr(x, "segment_ids"):
        raise TypeError(
            "x is a Ragged. Pass an array, as in x.map(lambda v: sk.matmul(v, weight))."
        )
    x = checks.array("x", x)
    checks.floats("x", x)
    if not is_weight_type(weight):
        if hasattr(weight, "__rmatmul__") and not hasattr(weight, "__array__"):
            raise TypeError(
                f"weight is a {type(weight).__name__}. Give it a shape and a dtype, and register "
                "it as a pytree, for example with jax.tree_util.register_dataclass."
            )
        weight = checks.array("weight", weight)
    axis, axes = (1, "[outputs, inputs]") if transposed else (0, "[inputs, outputs]")
    if len(weight.shape) != 2 or x.shape[-1:] != (weight.shape[axis],):
        raise ValueError(
            f"x has shape {x.shape} and the weights {weight.shape}, which cannot be multiplied. "
            f"Pass [..., inputs] and {axes}."
        )
    x = jnp.asarray(x, multiply_dtype(x, weight))
    if any(shares.spec_of(weight)):
        x, weight = shares.for_product(x, weight, axis)
    return Call(
        x, weight, Options(bool(transposed), jnp.dtype(x.dtype if dtype is None else dtype))
    )
