"""GPT-2, which has learned positions, and one matrix for the queries, keys and values."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, layer_norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.embedding import Positions

CONV1D = "*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"
_SIZES = {
    **{"hidden_size": "n_embd", "num_hidden_layers": "n_layer"},
    **{"num_attention_heads": "n_head", "max_position_embeddings": "n_positions"},
}


def options(config: Config) -> Config:
    sizes = {usual: config.size(own) for usual, own in _SIZES.items() if usual not in config}
    return config.replace(**sizes).with_defaults(activation_function="gelu_new")


def attention(config: Config, names: Names, index: int) -> Attention:
    width, heads = config.size("hidden_size"), parts.even_heads(config)
    names.require(c_attn=(3 * width, width), c_proj=(width, width))
    fields = names.linear("output", "c_proj", True)
    for i, name in enumerate(("query", "key", "value")):
        fields |= names.linear(name, "c_attn", True, slice(i * width, (i + 1) * width))
    scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    scale /= index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
    return Attention(**fields, heads=heads, rope=None, scale=scale)


def model(config: Config, root: Names) -> Parts:
    config.one_of("add_cross_attention", [False], False)
    width, epsilon = config.size("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
    hidden = config.size("n_inner", 4 * width)
    dropout = config.number("resid_pdrop", 0.1, zero=True)

    def block(index: int, names: Names) -> list[Residual]:
        mixer = attention(config, names / "attn", index)
        mlp = parts.ungated_mlp(
            config, names / "mlp", "c_fc", "c_proj", hidden, "activation_function"
        )
        return [
            Residual([layer_norm(names, "ln_1", epsilon), mixer], dropout=dropout),
            Residual([layer_norm(names, "ln_2", epsilon), mlp], dropout=dropout),
        ]

    root.require(wpe=(config.size("max_position_embeddings"), width))
    return Parts(
        [block(*layer) for layer in enumerate(parts.layers(config, root, "h"))],
        layer_norm(root, "ln_f", epsilon),
        tied=config.get("tie_word_embeddings", True),
        first=[Positions(root.weight("wpe", transposed=False))],
        buffers=["*.attn.bias", "*.attn.masked_bias"],
    )
