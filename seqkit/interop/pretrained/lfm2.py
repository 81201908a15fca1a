"""LFM2."""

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
        base=1e6,
        output_kernel=names.weight("out_proj"),
        query_gain=names.weight("q_layernorm"),
        key_gain=names.weight("k_layernorm"),
        epsilon=float(config.get("norm_eps", 1e-5)),
    )


def convolution(config: Config, names: Names) -> ShortConv:
    bias = config.get("conv_bias", False)
    return ShortConv(
        **names.linear("input", "in_proj", bias),
        **names.linear("conv", "conv", bias),
        **names.linear("output", "out_proj", bias),
    )


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    "full_attention": (attention, "self_attn"),
    "conv": (convolution, "conv"),
}


def model(config: Config) -> Parts:
    root, epsilon = Names("model."), config.get("norm_eps", 1e-5)

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        mlp = MLP(*(names.weight(f"feed_forward.w{i}") for i in (3, 2, 1)))
        return [
            Residual([norm(names, "operator_norm", epsilon), make(config, names / name)]),
            Residual([norm(names, "ffn_norm", epsilon), mlp]),
        ]

    layers = range(config["num_hidden_layers"])
    older = [
        "full_attention" if i in config.get("full_attn_idxs", layers) else "conv" for i in layers
    ]
    return Parts(
        "model.embed_tokens.weight",
        [block(root / "layers" / i, kind) for i, kind in enumerate(parts.kinds(config, older))],
        norm(root, "embedding_norm", epsilon),
        tied=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    )
