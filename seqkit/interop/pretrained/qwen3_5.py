"""Qwen3.5's text model, by itself or beside a vision part. Its norms store their gain less 1."""

from typing import Any

import numpy as np

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts, norm
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual
from seqkit.layers.deltanet import GatedDeltaNet


def attention(config: Config, names: Names) -> Attention:
    """Each head's gates follow its queries."""
    config = Config({"head_dim": 256} | config)
    config.one_of("attn_output_gate", [True], True)
    heads, bias = config["num_attention_heads"], config.get("attention_bias", False)
    rows = np.arange(heads * 2 * config["head_dim"]).reshape(heads, 2, -1)
    return parts.attention(
        config,
        names,
        share=0.25,
        **names.linear("query", "q_proj", bias, rows[:, 0].ravel()),
        **names.linear("gate", "q_proj", bias, rows[:, 1].ravel()),
        query_gain=names.weight("q_norm", offset=1.0),
        key_gain=names.weight("k_norm", offset=1.0),
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
    )


def deltanet(config: Config, names: Names, input_kernel: Any = None) -> GatedDeltaNet:
    config.require_silu()
    qkv, z, b, a = (names.weight(f"in_proj_{part}") for part in ("qkv", "z", "b", "a"))
    return GatedDeltaNet(
        input_kernel=input_kernel or qkv + z + b + a,
        conv_kernel=names.weight("conv1d"),
        step_bias=names.tensor("dt_bias"),
        log_rate=names.tensor("A_log"),
        gain=names.weight("norm"),
        output_kernel=names.weight("out_proj"),
        key_heads=config.get("linear_num_key_heads", 16),
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
    )


_MIXERS: dict[str, tuple[parts.Mixer, str]] = {
    "full_attention": (attention, "self_attn"),
    "linear_attention": (deltanet, "linear_attn"),
}


def model(config: Config) -> Parts:
    root, epsilon = Names("model."), config.get("rms_norm_eps", 1e-6)

    def block(names: Names, kind: str) -> list[Residual]:
        make, name = _MIXERS[require_known("layer_types", kind, _MIXERS)]
        mixer, mlp = make(config, names / name), parts.mlp(config, names / "mlp")
        return [
            Residual([norm(names, "input_layernorm", epsilon, 1.0), mixer]),
            Residual([norm(names, "post_attention_layernorm", epsilon, 1.0), mlp]),
        ]

    period, layers = config.get("full_attention_interval", 4), range(config["num_hidden_layers"])
    older = ["linear_attention" if (i + 1) % period else "full_attention" for i in layers]
    return Parts(
        "model.embed_tokens.weight",
        [block(root / "layers" / i, kind) for i, kind in enumerate(parts.kinds(config, older))],
        norm(root, "norm", epsilon, 1.0),
        tied=config.get("tie_word_embeddings", False),
        ignored=["model.visual.*", "mtp.*"],
    )


def with_vision(config: Config) -> Parts:
    text = Config(config["text_config"])
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings", False)
    return model(text)._replace(tied=tied)
