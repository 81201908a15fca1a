"""Qwen3: Llama with an RMS norm of each query and key."""

from seqkit.interop.pretrained import llama, parts, qwen2
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts
from seqkit.layers.attention import Attention


def attention(config: Config, names: Names, index: int) -> Attention:
    return parts.attention(
        config.with_defaults(head_dim=128),
        names,
        query_gain=names.weight("q_norm"),
        key_gain=names.weight("k_norm"),
        epsilon=config.number("rms_norm_eps", 1e-6, zero=True),
        window=qwen2.window(config, index),
    )


def model(config: Config, root: Names) -> Parts:
    return llama.model(config.replace(mlp_bias=False), root, attention)
