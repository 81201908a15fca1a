"""Gemma 3's text model, alone or beside a vision encoder. Its norms store ``gain - 1``."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.protocol import Layer

# The published configs leave out the options that have these values.
_DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256},
    **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072},
    **{"query_pre_attn_scalar": 256, "tie_word_embeddings": True},
}


def options(config: Config) -> Config:
    if config["model_type"] == "gemma3":
        tied = config.with_defaults(tie_word_embeddings=True).get("tie_word_embeddings")
        config = Config(config["text_config"]).replace(tie_word_embeddings=tied)
    return config.with_defaults(**_DEFAULTS)


def attention(config: Config, names: Names, index: int) -> Attention:
    config.one_of("use_bidirectional_attention", [False], False)
    config.one_of("attn_logit_softcapping", [None], None)
    slides = (index + 1) % config.size("sliding_window_pattern", 6) > 0
    kind = parts.layer_type(config, index, slides)
    # Each kind of layer has its own rotary options. Older configs have them under other names.
    for key in (by_kind := config.get("rope_parameters", {})):
        require_known("rope_parameters", key, ("full_attention", "sliding_attention"))
    rope = by_kind.get(kind) or {}
    if kind == "full_attention":
        rope, base = rope | config.get("rope_scaling", {}), config.number("rope_theta", 1e6)
    else:
        base = config.number("rope_local_base_freq", 1e4)
    return parts.attention(
        config.replace(rope_parameters=rope, rope_scaling=None, rope_theta=base),
        names,
        query_gain=names.weight("q_norm", offset=1.0),
        key_gain=names.weight("k_norm", offset=1.0),
        epsilon=config.number("rms_norm_eps", 1e-6, zero=True),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        window=parts.window(config, kind),
    )


def model(config: Config, root: Names) -> Parts:
    config.one_of("final_logit_softcapping", [None], None)
    epsilon = config.number("rms_norm_eps", 1e-6, zero=True)

    def block(index: int, names: Names) -> list[Residual]:
        def normed(before: str, layer: Layer, after: str) -> Residual:
            first, last = (norm(names, f"{n}_layernorm", epsilon, 1.0) for n in (before, after))
            return Residual([first, layer, last])

        mlp = parts.mlp(config, names / "mlp", option="hidden_activation")
        return [
            normed("input", attention(config, names / "self_attn", index), "post_attention"),
            normed("pre_feedforward", mlp, "post_feedforward"),
        ]

    return Parts(
        [block(*layer) for layer in enumerate(parts.layers(config, root))],
        norm(root, "norm", epsilon, 1.0),
        tied=config.get("tie_word_embeddings", False),
        scales=(config.size("hidden_size") ** 0.5, 1.0),
        uneven=True,
        ignored=["*vision_tower.*", "*multi_modal_projector.*"],
    )
