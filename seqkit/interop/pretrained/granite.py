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
    turns = config.one_of("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    scale = float(config.get("attention_multiplier", 1))
    if not turns:
        return parts.attention(config, names, scale=scale, rope=None)
    return parts.attention(config, names, scale=scale)


def _mamba(config: Config, names: Names) -> Mamba2:
    own = {
        "n_groups": config.get("mamba_n_groups", 1),
        "state_size": config.get("mamba_d_state", 256),
        "expand": config.get("mamba_expand"),
        "use_bias": config.get("mamba_proj_bias"),
        "use_conv_bias": config.get("mamba_conv_bias"),
        "layer_norm_epsilon": config.get("rms_norm_eps", 1e-6),
    }
    return mamba2.mixer(Config(config | own), names)


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    **dict.fromkeys(("attention", "full_attention"), (attention, "self_attn")),
    **dict.fromkeys(("mamba", "linear_attention"), (_mamba, "mamba")),
}


def model(config: Config) -> Parts:
    config.one_of("num_local_experts", [0], 8)
    root, epsilon = Names("model."), config.get("rms_norm_eps", 1e-6)
    hidden, scale = config["shared_intermediate_size"], float(config.get("residual_multiplier", 1))

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        mlp = MLP(
            names.weight("shared_mlp.input_linear", slice(hidden, None)),
            names.weight("shared_mlp.output_linear"),
            names.weight("shared_mlp.input_linear", slice(hidden)),
            activation=parts.activation(config),
        )
        mixer = make(config, names / name)
        return [
            Residual([norm(names, "input_layernorm", epsilon), mixer], scale=scale),
            Residual([norm(names, "post_attention_layernorm", epsilon), mlp], scale=scale),
        ]

    older = config.get("layers_block_type", ["mamba"] * config["num_hidden_layers"])
    return Parts(
        "model.embed_tokens.weight",
        [block(root / "layers" / i, kind) for i, kind in enumerate(parts.kinds(config, older))],
        norm(root, "norm", epsilon),
        tied=config.get("tie_word_embeddings", False),
        scales=(config.get("embedding_multiplier", 1), 1 / config.get("logits_scaling", 1)),
    )
