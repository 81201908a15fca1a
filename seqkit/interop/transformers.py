"""The Mamba-2 and gated DeltaNet layers of Hugging Face's ``transformers``."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from seqkit.interop import weights
from seqkit.layers.deltanet import GatedDeltaNet
from seqkit.layers.mamba2 import Mamba2


def from_transformers(module: Any) -> Mamba2 | GatedDeltaNet:
    """The layer that computes what a ``Mamba2Mixer`` or a ``Qwen3NextGatedDeltaNet`` does.

    Args:
        module: The mixer itself, such as ``model.layers[0].mixer`` of a ``Mamba2Model``, or
            ``model.layers[0].linear_attn`` of a ``Qwen3NextModel``. It holds the sizes too, which a
            ``state_dict`` does not.
    """
    kind = type(module).__name__
    if kind not in _CONVERTERS:
        named = module.named_modules() if hasattr(module, "named_modules") else ()
        inner = next((name for name, each in named if type(each).__name__ in _CONVERTERS), None)
        remedy = f"Pass one, such as module.get_submodule({inner!r})." if inner else "Pass one."
        raise TypeError(
            f"module is a {kind}, and only a {' or '.join(_CONVERTERS)} converts. {remedy}"
        )
    if module.activation not in ("silu", "swish"):
        raise ValueError(f"module has hidden_act={module.activation!r}. Only 'silu' converts.")
    saved = {name: weights.read(name, value) for name, value in module.state_dict().items()}
    shared = {
        "conv_kernel": saved["conv1d.weight"][:, 0].T,
        "step_bias": saved["dt_bias"],
        "log_rate": saved["A_log"],
        "gain": saved["norm.weight"],
        "output_kernel": saved["out_proj.weight"].T,
        "epsilon": float(module.norm.variance_epsilon),
    }
    return _CONVERTERS[kind](module, saved, shared)


def _mamba2(module: Any, saved: dict[str, Array], shared: dict[str, Any]) -> Mamba2:
    def reordered(rows: Array) -> Array:
        inner = module.intermediate_size
        z, channels, dt = jnp.split(rows, [inner, inner + module.conv_dim])
        return jnp.concatenate([channels, z, dt]).T

    low, high = module.time_step_limit
    return Mamba2(
        **shared,
        input_kernel=reordered(saved["in_proj.weight"]),
        input_bias=reordered(saved["in_proj.bias"]) if "in_proj.bias" in saved else None,
        conv_bias=saved.get("conv1d.bias"),
        skip=saved["D"],
        output_bias=saved.get("out_proj.bias"),
        groups=module.n_groups,
        step_limits=(float(low), float(high)),
    )


def _deltanet(module: Any, saved: dict[str, Array], shared: dict[str, Any]) -> GatedDeltaNet:
    """Qwen3-Next keeps all that belongs to one key head together, where we keep each kind."""
    groups, key_size = module.num_k_heads, module.head_k_dim
    bounds = [key_size, 2 * key_size, 2 * key_size + module.value_dim // groups]
    qkvz, ba = (
        saved[f"in_proj_{name}.weight"].reshape(groups, -1, module.hidden_size)
        for name in ("qkvz", "ba")
    )
    parts = [*jnp.split(qkvz, bounds, axis=1), *jnp.split(ba, 2, axis=1)]
    rows = jnp.concatenate([part.reshape(-1, module.hidden_size) for part in parts])
    return GatedDeltaNet(**shared, input_kernel=rows.T, key_heads=groups)


_CONVERTERS: dict[str, Callable[..., Mamba2 | GatedDeltaNet]] = {
    "Mamba2Mixer": _mamba2,
    "Qwen3NextGatedDeltaNet": _deltanet,
}
