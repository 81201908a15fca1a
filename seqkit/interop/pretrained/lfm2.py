"""LFM2, a hybrid of gated short convolutions and attention."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.shortconv import ShortConv
from seqkit.layers.stateless import MLP


def attention(config: Config, names: Names) -> Attention:
    return parts.attention(
        config,
        names,
        rope_base=1e6,
        output="out_proj",
        query_gain=names.weight("q_layernorm"),
        key_gain=names.weight("k_layernorm"),
        epsilon=config.number("norm_eps", 1e-5, zero=True),
    )


def convolution(config: Config, names: Names) -> ShortConv:
    width, bias = config.size("hidden_size"), config.get("conv_bias", False)
    window = config.size("conv_L_cache", 3)
    names.require(in_proj=(3 * width, width), conv=(width, 1, window), out_proj=(width, width))
    return ShortConv(
        **names.linear("input", "in_proj", bias),
        **names.linear("conv", "conv", bias),
        **names.linear("output", "out_proj", bias),
    )


def _mlp(config: Config, names: Names) -> MLP:
    hidden = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim", True):
        hidden = 2 * hidden // 3
        if "block_ffn_dim_multiplier" not in config.nulls:
            hidden = int(config.number("block_ffn_dim_multiplier", 1) * hidden)
            hidden += -hidden % config.size("block_multiple_of", 256)
    shape = hidden, config.size("hidden_size")
    names.require(w1=shape, w2=shape[::-1], w3=shape)
    return MLP(names.weight("w3"), names.weight("w2"), gate_kernel=names.weight("w1"))


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    "full_attention": (attention, "self_attn"),
    "conv": (convolution, "conv"),
}


def model(config: Config, root: Names) -> Parts:
    epsilon = config.number("norm_eps", 1e-5, zero=True)

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        mlp = _mlp(config, names / "feed_forward")
        return [
            Residual([norm(names, "operator_norm", epsilon), make(config, names / name)]),
            Residual([norm(names, "ffn_norm", epsilon), mlp]),
        ]

    layers = parts.layers(config, root)
    attending = config.get("full_attn_idxs", range(len(layers)))
    default = ["full_attention" if i in attending else "conv" for i in range(len(layers))]
    return Parts(
        list(map(block, layers, parts.layer_types(config, default))),
        norm(root, "embedding_norm", epsilon),
        tied=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    )
