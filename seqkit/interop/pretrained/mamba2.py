"""Mamba-2."""

import math

from seqkit.interop.pretrained import mamba
from seqkit.interop.pretrained.config import Config, decode_float
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Parts
from seqkit.layers.mamba2 import Mamba2


def mixer(config: Config, names: Names) -> Mamba2:
    """``in_proj`` begins with the gates, and ``input_kernel`` with the convolution's channels."""
    config.require_silu()
    config.one_of("rms_norm", [True], True)
    groups, bias = config.size("n_groups", 8), config.get("use_bias", False)
    width, heads = config.size("hidden_size"), config.size("num_heads", 128)
    inner = int(config.number("expand", 2) * width)
    end = 2 * inner + 2 * groups * config.size("state_size", 128)
    names.require(
        in_proj=(end + heads, width),
        conv1d=(end - inner, 1, config.size("conv_kernel", 4)),
        norm=(heads * config.size("head_dim", inner // heads or 1),),
        out_proj=(width, inner),
    )
    low, high = map(decode_float, config.get("time_step_limit", (0, math.inf)))
    return Mamba2(
        **names.linear("input", "in_proj", bias, slice(inner, end), slice(inner), slice(end, None)),
        **names.linear("conv", "conv1d", config.get("use_conv_bias", True)),
        **names.linear("output", "out_proj", bias),
        step_bias=names.tensor("dt_bias"),
        log_rate=names.tensor("A_log"),
        skip=names.tensor("D"),
        gain=names.weight("norm"),
        groups=groups,
        epsilon=config.number("layer_norm_epsilon", 1e-5, zero=True),
        step_limits=(low, high),
    )


def model(config: Config, root: Names) -> Parts:
    return mamba.model(config, root, mixer, tied=False)
