"""Mamba-2."""

import math

from seqkit.interop.pretrained import mamba
from seqkit.interop.pretrained.config import Config, number
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts
from seqkit.layers.mamba2 import Mamba2


def mixer(config: Config, names: Names) -> Mamba2:
    """Their projection begins with the gates, and ours with the convolution's channels."""
    config.require_silu()
    config.one_of("rms_norm", [True], True)
    groups, bias = config.get("n_groups", 8), config.get("use_bias", False)
    inner = int(config.get("expand", 2) * config["hidden_size"])
    end = 2 * inner + 2 * groups * config.get("state_size", 128)
    low, high = map(number, config.get("time_step_limit", (0, math.inf)))
    return Mamba2(
        **names.linear("input", "in_proj", bias, slice(inner, end), slice(inner), slice(end, None)),
        **names.linear("conv", "conv1d", config.get("use_conv_bias", True)),
        **names.linear("output", "out_proj", bias),
        step_bias=names.tensor("dt_bias"),
        log_rate=names.tensor("A_log"),
        skip=names.tensor("D"),
        gain=names.weight("norm"),
        groups=groups,
        epsilon=float(config.get("layer_norm_epsilon", 1e-5)),
        step_limits=(low, high),
    )


def model(config: Config) -> Parts:
    return mamba.model(config, mixer, tied=False)
