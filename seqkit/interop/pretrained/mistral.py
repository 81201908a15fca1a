"""Mistral and Ministral: Llama with a sliding window, in every layer or in some."""

from seqkit.interop.pretrained import llama, parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts
from seqkit.layers.attention import Attention


def attention(config: Config, names: Names, index: int) -> Attention:
    kind = parts.layer_type(config, index, "sliding_window" not in config.nulls)
    config = config.with_defaults(num_key_value_heads=8).replace(attention_bias=False)
    return parts.attention(config, names, window=parts.window(config, kind))


def model(config: Config, root: Names) -> Parts:
    return llama.model(config.replace(mlp_bias=False), root, attention)
