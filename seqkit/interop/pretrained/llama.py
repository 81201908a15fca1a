"""Llama, and the models that share its layout, such as SmolLM2."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import NumberedMixer, Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual


def attention(config: Config, names: Names, index: int) -> Attention:
    return parts.attention(config, names)


def model(config: Config, root: Names, attention: NumberedMixer = attention) -> Parts:
    epsilon = config.number("rms_norm_eps", 1e-6, zero=True)

    def block(index: int, names: Names) -> list[Residual]:
        mixer = attention(config, names / "self_attn", index)
        mlp = parts.mlp(config, names / "mlp", config.get("mlp_bias", False))
        return [
            Residual([norm(names, "input_layernorm", epsilon), mixer]),
            Residual([norm(names, "post_attention_layernorm", epsilon), mlp]),
        ]

    return Parts(
        [block(*layer) for layer in enumerate(parts.layers(config, root))],
        norm(root, "norm", epsilon),
        tied=config.get("tie_word_embeddings", False),
        ignored=["*.rotary_emb.inv_freq"],
    )
