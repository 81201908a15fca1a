"""Granite 4.0-H, without experts."""

from seqkit.interop.pretrained import mamba2, parts
from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.mamba2 import Mamba2
from seqkit.layers.stateless import MLP


def attention(config: Config, names: Names) -> Attention:
    scale = config.number("attention_multiplier", 1)
    if config.one_of("position_embedding_type", ("rope", "nope"), "nope") == "nope":
        return parts.attention(config, names, scale=scale, rope=None)
    return parts.attention(config, names, scale=scale)


def _mamba(config: Config, names: Names) -> Mamba2:
    """Granite's Mamba-2 has the usual options under other names."""
    options = {
        "n_groups": config.size("mamba_n_groups", 1),
        "state_size": config.size("mamba_d_state", 256),
        "num_heads": config.size("mamba_n_heads", 128),
        "head_dim": None if config.get("mamba_d_head") == "auto" else config.get("mamba_d_head"),
        "conv_kernel": config.size("mamba_d_conv", 4),
        "expand": config.get("mamba_expand"),
        "use_bias": config.get("mamba_proj_bias"),
        "use_conv_bias": config.get("mamba_conv_bias"),
        "layer_norm_epsilon": config.get("rms_norm_eps", 1e-6),
    }
    return mamba2.mixer(Config(config | options), names)


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    **dict.fromkeys(("attention", "full_attention"), (attention, "self_attn")),
    **dict.fromkeys(("mamba", "linear_attention"), (_mamba, "mamba")),
}


def model(config: Config, root: Names) -> Parts:
    config.one_of("num_local_experts", [0], 8)
    epsilon = config.number("rms_norm_eps", 1e-6, zero=True)
    width, hidden = config.size("hidden_size"), config.size("shared_intermediate_size")
    scale = config.number("residual_multiplier", 1)

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        shared = names / "shared_mlp"
        shared.require(input_linear=(2 * hidden, width), output_linear=(width, hidden))
        mlp = MLP(
            shared.weight("input_linear", slice(hidden, None)),
            shared.weight("output_linear"),
            shared.weight("input_linear", slice(hidden)),
            activation=parts.activation(config),
        )
        mixer = make(config, names / name)
        return [
            Residual([norm(names, "input_layernorm", epsilon), mixer], scale=scale),
            Residual([norm(names, "post_attention_layernorm", epsilon), mlp], scale=scale),
        ]

    layers = parts.layers(config, root)
    kinds = parts.layer_types(config, config.get("layers_block_type", ["mamba"] * len(layers)))
    return Parts(
        list(map(block, layers, kinds)),
        norm(root, "norm", epsilon),
        tied=config.get("tie_word_embeddings", False),
        scales=(config.number("embedding_multiplier", 1), 1 / config.number("logits_scaling", 1)),
    )
