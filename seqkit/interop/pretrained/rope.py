"""Rotary position embeddings (RoPE): the frequencies that each kind of scaling gives."""

import math

import numpy as np

from seqkit.interop.pretrained.config import Config, require_known


def rotary(
    config: Config, head_size: int, base: float, fraction: float | None
) -> tuple[float | tuple[float, ...], int | None, float]:
    """Reads a config's rotary options.

    Args:
        config: The model's options.
        head_size: The dimensions of each head.
        base: The family's default for ``rope_theta``.
        fraction: The family's default for ``partial_rotary_factor``, or None if the family always
            rotates every dimension.

    Returns:
        ``Attention``'s ``rope`` and ``rope_size``, and the factor by which YaRN multiplies the
        rotary dimensions' part of the attention scores.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = Config({**config, "rope_type": given.get("type"), **Config(given)})
    kind = rope.one_of("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    if fraction is None:
        rope.one_of("partial_rotary_factor", [1], 1)
    base = rope.number("rope_theta", base)
    if (fraction := rope.number("partial_rotary_factor", fraction or 1, zero=True)) > 1:
        raise ValueError(f"config.json has partial_rotary_factor={fraction}. The most is 1.")
    size = int(head_size * fraction)
    if kind == "default":
        return base, None if size == head_size else size, 1.0

    frequencies, gain = base ** (-np.arange(0, size, 2) / size), 1.0
    # For each frequency: 1 leaves it unchanged, 0 divides it by the factor, and others blend.
    kept = np.zeros_like(frequencies)
    if kind != "linear":
        name = "original_max_position_embeddings"
        holder = config if name in config else rope
        context = holder.number(name if name in holder else "max_position_embeddings")
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clip(0, 1)
    elif kind == "yarn":
        kept, gain = _yarn(rope, size, base, context)
    scaled = frequencies * (kept + (1 - kept) / rope.number("factor"))
    return tuple(scaled.tolist()), None, gain**2


def _yarn(rope: Config, size: int, base: float, context: float) -> tuple[np.ndarray, float]:
    """YaRN (Peng et al., 2023): how much of each frequency is kept, and the attention factor.

    Pairs that make more than ``beta_fast`` rotations in the original context are unchanged, and
    those that make fewer than ``beta_slow`` are fully interpolated.
    """
    rotations = np.array([rope.number("beta_fast", 32), rope.number("beta_slow", 1)])
    low, high = size * np.log(context / (2 * math.pi * rotations)) / (2 * math.log(base))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    kept = 1 - ((np.arange(size // 2) - low) / (high - low or 1e-3)).clip(0, 1)
    if "mscale" in rope and "mscale_all_dim" in rope:
        require_known("mscale", rope["mscale"], [None])
    return kept, rope.number("attention_factor", 1 + 0.1 * math.log(max(rope.number("factor"), 1)))
