"""cuDNN's fused attention on packed sequences. This is the only file that imports it from JAX.

JAX has the packed layout only in a private module. We call the two passes that lie under its
``dot_product_attention``, because kernels/wrapper.py supplies the transforms. JAX's own rule for
``vmap`` does not handle offsets.
"""

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqkit.kernels.choice import Refusal

_MODULE = "jax._src.cudnn.fused_attention_stablehlo"
_ARRAYS = "query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
_OPTIONS = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
_PARAMETERS = {
    "_dot_product_attention_fwd_impl": f"{_ARRAYS} {_OPTIONS} is_training",
    "_dot_product_attention_bwd_impl": f"{_ARRAYS} activation fwd_output grad_output {_OPTIONS}",
}


class Packed(NamedTuple):
    """One row of sequences, in the form that JAX documents.

    Attributes:
        query: ``[1, slots, heads, width]``. ``key`` and ``value`` may have other slots and heads.
        q_seqlen: int32 ``[1, n]``, the length of each sequence and then -1. ``n`` is at least 2.
        q_offsets: int32 ``[1, n + 1]``, the first slot of each sequence and then -1.
    """

    query: Array
    key: Array
    value: Array
    q_seqlen: Array
    kv_seqlen: Array
    q_offsets: Array
    kv_offsets: Array


def unavailable() -> Refusal | None:
    """Why this version of JAX cannot be used, if its private module is not the one we know."""
    try:
        module = _module()
        _options(1, causal=True, window=None)
        for name, expected in _PARAMETERS.items():
            if list(inspect.signature(getattr(module, name)).parameters) != expected.split():
                raise TypeError(f"{name} has other parameters")
    except (ImportError, AttributeError, TypeError) as error:
        problem = f"needs a private module of JAX that has changed in {jax.__version__} ({error})"
        return Refusal(problem, "Upgrade seqkit")
    return None


def takes_grouped_heads() -> bool:
    """Older versions compute the keys' offsets from the number of query heads."""
    return jax.__version_info__ >= (0, 11, 2)


def forward(
    packed: Packed, *, causal: bool, window: int | None, training: bool
) -> tuple[Array, Array | None]:
    """The result and, if ``training``, the softmax statistics. Scores are scaled by width ** -0.5.

    Slots outside the sequences are not written.
    """
    options = _options(packed.query.shape[-1], causal, window) | {"is_training": training}

    @jax.custom_batching.sequential_vmap
    def run(packed: Packed) -> list[Array]:
        return list(_module()._dot_product_attention_fwd_impl(**_arrays(packed), **options))

    y, *statistics = run(packed)
    return y, statistics[0] if training else None


def backward(
    packed: Packed, y: Array, statistics: Array, d_y: Array, *, causal: bool, window: int | None
) -> tuple[Array, ...]:
    """The gradients of the query, the key and the value."""
    options = _options(packed.query.shape[-1], causal, window)

    @jax.custom_batching.sequential_vmap
    def run(packed: Packed, results: dict[str, Array]) -> tuple[Array, ...]:
        gradients = _module()._dot_product_attention_bwd_impl
        return tuple(gradients(**_arrays(packed), **results, **options))

    return run(packed, {"activation": statistics, "fwd_output": y, "grad_output": d_y})


@functools.cache
def _module() -> ModuleType:
    return importlib.import_module(_MODULE)


def _arrays(packed: Packed) -> dict[str, Array]:
    absent = jnp.zeros(0, packed.query.dtype)
    return dict.fromkeys(_ARRAYS.split(), absent) | packed._asdict()


def _options(width: int, causal: bool, window: int | None) -> dict[str, Any]:
    masks = _module().MaskType
    return {
        "scale": width**-0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # No bias, and no gradient for one.
        "mask_type": masks.CAUSAL if causal else masks.NO_MASK,
        "layout": _module().AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
