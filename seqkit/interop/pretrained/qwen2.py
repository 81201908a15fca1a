"""Qwen2 and Qwen2.5: Llama with biases on the queries, the keys and the values."""

from seqkit.interop.pretrained import llama, parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts
from seqkit.layers.attention import Attention


def window(config: Config, index: int) -> int | None:
    """With ``use_sliding_window``, the layers from ``max_window_layers`` on have one."""
    slides = bool(config.get("use_sliding_window")) and "sliding_window" not in config.nulls
    kind = parts.layer_type(config, index, slides and index >= config.get("max_window_layers", 28))
    if kind == "sliding_attention":
        config.one_of("use_sliding_window", [True], False)
    return parts.window(config, kind)


def attention(config: Config, names: Names, index: int) -> Attention:
    config = config.replace(attention_bias=True)
    return parts.attention(config, names, output_bias=None, window=window(config, index))


def model(config: Config, root: Names) -> Parts:
    return llama.model(config.replace(mlp_bias=False), root, attention)
