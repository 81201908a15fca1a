"""Converts single sequence-mixing layers from Hugging Face's ``transformers``."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqkit.interop import weights
from seqkit.interop.pretrained import (
    gemma3,
    gpt2,
    granite,
    lfm2,
    links,
    mamba,
    mamba2,
    mistral,
    parts,
    qwen2,
    qwen3,
    qwen3_5,
)
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.layers.protocol import Layer


def from_transformers(module: Any) -> Layer:
    """Converts one sequence-mixing module of ``transformers`` to the equivalent seqkit layer.

    Args:
        module: An attention, Mamba, DeltaNet or convolution module of a family that
            ``load_pretrained`` supports, or a ``Qwen3NextGatedDeltaNet``. Pass the module itself,
            such as ``model.layers[0].mixer``, because a ``state_dict`` lacks its options.
    """
    if (convert := _converter(module)) is None:
        named = module.named_modules() if hasattr(module, "named_modules") else ()
        inner = next((name for name, each in named if _converter(each)), None)
        remedy = f"Pass one, such as module.get_submodule({inner!r})." if inner else "Pass one."
        raise TypeError(
            f"module is a {type(module).__name__}, and only these convert, if forward is not "
            f"overridden: {', '.join(_CONVERTERS)}. {remedy}"
        )
    saved = {name: np.asarray(weights.read(name, a)) for name, a in module.state_dict().items()}
    for name, inner in module.named_modules():
        if type(inner).__name__ == "Conv1D":  # GPT-2's linear layer, which is stored transposed.
            saved[f"{name}.weight"] = saved[f"{name}.weight"].T
    plan, shapes = convert(module), {name: tensor.shape for name, tensor in saved.items()}
    if unused := sorted(saved.keys() - links.used(plan, shapes, "module")):
        raise ValueError(f"module holds {links.listed(unused)} too. Merge in any adapters first.")
    return jax.tree.map(lambda link: jnp.asarray(link.read(saved.__getitem__, None)), plan)


def _converter(module: Any) -> Callable[[Any], Layer] | None:
    """A subclass converts too, unless it overrides ``forward``."""
    owner = next((kind for kind in type(module).__mro__ if "forward" in vars(kind)), None)
    return None if owner is None else _CONVERTERS.get(owner.__name__)


def _by_config(mixer: parts.Mixer) -> Callable[[Any], Layer]:
    def convert(module: Any) -> Layer:
        config = Config(module.config.to_dict())
        config.require_causal()
        return mixer(config, Names())

    return convert


def _by_index(mixer: parts.NumberedMixer) -> Callable[[Any], Layer]:
    return lambda module: _by_config(lambda c, n: mixer(c, n, module.layer_idx))(module)


def _mistral(module: Any) -> Layer:
    """Unlike Ministral's, this class has its window in every layer, whatever the config lists."""
    return _by_config(lambda c, n: mistral.attention(c.replace(layer_types=None), n, 0))(module)


def _gpt2(module: Any) -> Layer:
    if module.is_cross_attention:
        raise ValueError("module is a cross-attention. Pass GPT-2's self-attention.")
    return _by_index(lambda c, *others: gpt2.attention(gpt2.options(c), *others))(module)


def _mamba2(module: Any) -> Layer:
    inner, groups = module.intermediate_size, module.n_groups
    if getattr(module.norm, "group_size", inner) * groups != inner:
        raise ValueError(
            f"module has n_groups={groups}, but its norm is not grouped, as in older releases of "
            "transformers. Upgrade that."
        )
    options = {
        "hidden_act": module.activation,
        "hidden_size": inner,
        "expand": 1,
        "n_groups": groups,
        "state_size": module.ssm_state_size,
        "use_bias": module.in_proj.bias is not None,
        "use_conv_bias": module.conv1d.bias is not None,
        "time_step_limit": module.time_step_limit,
        "layer_norm_epsilon": module.norm.variance_epsilon,
    }
    return mamba2.mixer(Config(options), Names())


def _deltanet(module: Any, input_kernel: Any = None) -> Layer:
    options = {
        "hidden_act": module.activation,
        "hidden_size": module.hidden_size,
        "linear_num_key_heads": module.num_k_heads,
        "rms_norm_eps": module.norm.variance_epsilon,
    }
    return qwen3_5.deltanet(Config(options), Names(), input_kernel)


def _qwen3_next(module: Any) -> Layer:
    """Qwen3-Next orders its projection's rows by key head, and seqkit by kind: q, k, v, z, b, a."""
    groups, keys = module.num_k_heads, module.head_k_dim
    values, heads = module.value_dim // groups, module.num_v_heads // groups

    def by_kind(name: str, *sizes: int) -> Any:
        rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
        return Names().weight(name, *map(np.ravel, np.split(rows, np.cumsum(sizes)[:-1], axis=1)))

    first = by_kind("in_proj_qkvz", keys, keys, values, values)
    return _deltanet(module, first + by_kind("in_proj_ba", heads, heads))


_CONVERTERS: dict[str, Callable[[Any], Layer]] = {
    "LlamaAttention": _by_config(parts.attention),
    "MistralAttention": _mistral,
    "MinistralAttention": _by_index(mistral.attention),
    "Qwen2Attention": _by_index(qwen2.attention),
    "Qwen3Attention": _by_index(qwen3.attention),
    "Gemma3Attention": _by_index(gemma3.attention),
    "GPT2Attention": _gpt2,
    "MambaMixer": _by_config(mamba.mixer),
    "Mamba2Mixer": _mamba2,
    "Qwen3_5Attention": _by_config(qwen3_5.attention),
    "Qwen3_5GatedDeltaNet": _deltanet,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "GraniteMoeHybridAttention": _by_config(granite.attention),
    "GraniteMoeHybridMambaLayer": _mamba2,
    "Lfm2Attention": _by_config(lfm2.attention),
    "Lfm2ShortConv": _by_config(lfm2.convolution),
}
