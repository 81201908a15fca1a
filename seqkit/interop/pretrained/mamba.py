"""Mamba."""

from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Mixer, Parts, norm
from seqkit.layers.combinators import Residual
from seqkit.layers.mamba import Mamba


def mixer(config: Config, names: Names) -> Mamba:
    config.require_silu()
    bias = config.get("use_bias", False)
    return Mamba(
        **names.linear("input", "in_proj", bias),
        **names.linear("conv", "conv1d", config.get("use_conv_bias", True)),
        **names.linear("step", "dt_proj", True),
        **names.linear("output", "out_proj", bias),
        selection_kernel=names.weight("x_proj"),
        log_rate=names.tensor("A_log"),
        skip=names.tensor("D"),
    )


def model(config: Config, mixer: Mixer = mixer, tied: bool = True) -> Parts:
    root, epsilon = Names("backbone."), config.get("layer_norm_epsilon", 1e-5)
    layers = (root / "layers" / i for i in range(config["num_hidden_layers"]))
    return Parts(
        "backbone.embeddings.weight",
        [[Residual([norm(n, "norm", epsilon), mixer(config, n / "mixer")])] for n in layers],
        norm(root, "norm_f", epsilon),
        tied=config.get("tie_word_embeddings", tied),
    )
