"""Mamba, whose layout of layers Mamba-2 shares."""

from seqkit.interop.pretrained import parts
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Mixer, Parts, norm
from seqkit.layers.combinators import Residual
from seqkit.layers.mamba import Mamba


def mixer(config: Config, names: Names) -> Mamba:
    config.require_silu()
    width, bias = config.size("hidden_size"), config.get("use_bias", False)
    inner = config.size("intermediate_size", int(config.number("expand", 2) * width))
    automatic = config.get("time_step_rank", "auto") == "auto"
    rank = -(-width // 16) if automatic else config.size("time_step_rank")
    names.require(
        in_proj=(2 * inner, width),
        conv1d=(inner, 1, config.size("conv_kernel", 4)),
        x_proj=(rank + 2 * config.size("state_size", 16), inner),
        dt_proj=(inner, rank),
        out_proj=(width, inner),
    )
    return Mamba(
        **names.linear("input", "in_proj", bias),
        **names.linear("conv", "conv1d", config.get("use_conv_bias", True)),
        **names.linear("step", "dt_proj", True),
        **names.linear("output", "out_proj", bias),
        selection_kernel=names.weight("x_proj"),
        log_rate=names.tensor("A_log"),
        skip=names.tensor("D"),
    )


def model(config: Config, root: Names, mixer: Mixer = mixer, tied: bool = True) -> Parts:
    epsilon = config.number("layer_norm_epsilon", 1e-5, zero=True)
    layers = parts.layers(config, root)
    return Parts(
        [[Residual([norm(n, "norm", epsilon), mixer(config, n / "mixer")])] for n in layers],
        norm(root, "norm_f", epsilon),
        tied=config.get("tie_word_embeddings", tied),
    )
