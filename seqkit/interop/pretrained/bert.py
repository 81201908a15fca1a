"""BERT, and the models that share its layout, such as MiniLM and E5. A norm follows each sum."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, layer_norm
from seqkit.interop.pretrained.token_types import TypedEmbedding
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.embedding import Embedding
from seqkit.layers.protocol import Layer

# The masked language model's head, which is not loaded, has a row for each token in these.
PER_TOKEN = "cls.predictions.bias", "cls.predictions.decoder.bias"


def attention(config: Config, names: Names) -> Attention:
    config.one_of("position_embedding_type", ["absolute"], "absolute")
    modules = {name: f"self.{name}" for name in ("query", "key", "value")}
    modules["output"] = "output.dense"
    names.require(**dict.fromkeys(modules.values(), (config.size("hidden_size"),) * 2))
    fields = {k: v for pair in modules.items() for k, v in names.linear(*pair, True).items()}
    return Attention(**fields, heads=parts.even_heads(config), rope=None, causal=False)


def model(config: Config, root: Names) -> Parts:
    config.one_of("is_decoder", [False], False)
    config.one_of("add_cross_attention", [False], False)
    config = config.with_defaults(hidden_act="gelu")
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    epsilon = config.number("layer_norm_eps", 1e-12)
    dropout = config.number("hidden_dropout_prob", 0.1, zero=True)

    def block(names: Names) -> list[Layer]:
        mlp = parts.ungated_mlp(config, names, "intermediate.dense", "output.dense", hidden)
        return [
            Residual([attention(config, names / "attention")], dropout=dropout),
            layer_norm(names, "attention.output.LayerNorm", epsilon),
            Residual([mlp], dropout=dropout),
            layer_norm(names, "output.LayerNorm", epsilon),
        ]

    names = root / "embeddings"
    names.require(
        position_embeddings=(config.size("max_position_embeddings", 512), width),
        token_type_embeddings=(config.size("type_vocab_size", 2), width),
    )
    words, positions, types = (
        names.weight(f"{kind}_embeddings", transposed=False)
        for kind in ("word", "position", "token_type")
    )
    embedding = TypedEmbedding(Embedding(words, positions), types)
    return Parts(
        [block(layer) for layer in parts.layers(config, root / "encoder", "layer")],
        norm=None,
        tied=config.get("tie_word_embeddings", True),
        first=[embedding, layer_norm(names, "LayerNorm", epsilon)],
        ignored=["classifier.*", "qa_outputs.*"],
        unneeded=["bert.pooler.*", "cls.*"],
        buffers=["*.position_ids", "*.token_type_ids"],
    )
