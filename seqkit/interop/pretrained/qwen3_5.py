"""Qwen3.5's text model, alone or beside a vision encoder. Its norms store ``gain - 1``."""

from typing import Any

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.deltanet import GatedDeltaNet


def attention(config: Config, names: Names) -> Attention:
    config = Config({"head_dim": 256, "num_key_value_heads": 4} | config)
    config.one_of("attn_output_gate", [True], True)
    return parts.attention(
        config,
        names,
        rotary_fraction=0.25,
        gated=True,
        query_gain=names.weight("q_norm", offset=1.0),
        key_gain=names.weight("k_norm", offset=1.0),
        epsilon=config.number("rms_norm_eps", 1e-6, zero=True),
    )


def deltanet(config: Config, names: Names, input_kernel: Any = None) -> GatedDeltaNet:
    config.require_silu()
    width = config.size("hidden_size")
    key_heads = config.size("linear_num_key_heads", 16)
    heads, size = (
        config.size("linear_num_value_heads", 32),
        config.size("linear_value_head_dim", 128),
    )
    channels = 2 * key_heads * config.size("linear_key_head_dim", 128) + heads * size
    names.require(
        in_proj_qkv=(channels, width),
        in_proj_z=(heads * size, width),
        in_proj_b=(heads, width),
        in_proj_a=(heads, width),
        conv1d=(channels, 1, config.size("linear_conv_kernel_dim", 4)),
        out_proj=(width, heads * size),
    )
    qkv, z, b, a = (names.weight(f"in_proj_{part}") for part in ("qkv", "z", "b", "a"))
    return GatedDeltaNet(
        input_kernel=input_kernel or qkv + z + b + a,
        conv_kernel=names.weight("conv1d"),
        step_bias=names.tensor("dt_bias"),
        log_rate=names.tensor("A_log"),
        gain=names.weight("norm"),
        output_kernel=names.weight("out_proj"),
        key_heads=key_heads,
        epsilon=config.number("rms_norm_eps", 1e-6, zero=True),
    )


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    "full_attention": (attention, "self_attn"),
    "linear_attention": (deltanet, "linear_attn"),
}


def model(config: Config, root: Names) -> Parts:
    epsilon = config.number("rms_norm_eps", 1e-6, zero=True)

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        mixer, mlp = make(config, names / name), parts.mlp(config, names / "mlp")
        return [
            Residual([norm(names, "input_layernorm", epsilon, 1.0), mixer]),
            Residual([norm(names, "post_attention_layernorm", epsilon, 1.0), mlp]),
        ]

    period, layers = config.size("full_attention_interval", 4), parts.layers(config, root)
    numbers = range(1, len(layers) + 1)
    default = ["linear_attention" if n % period else "full_attention" for n in numbers]
    return Parts(
        list(map(block, layers, parts.layer_types(config, default))),
        norm(root, "norm", epsilon, 1.0),
        tied=config.get("tie_word_embeddings", False),
        ignored=["model.visual.*", "mtp.*"],
    )


def text_options(config: Config) -> Config:
    """The options of the text model that is beside a vision encoder."""
    text = Config(config["text_config"])
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return text.replace(tie_word_embeddings=tied)
