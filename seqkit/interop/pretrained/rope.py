"""Rotary positions, as the frequencies that each kind of scaling leads to."""

import math

import numpy as np

from seqkit.interop.pretrained.config import Config, require_known


def rotary(
    config: Config, head_size: int, base: float, share: float | None
) -> tuple[float | tuple[float, ...], int | None, float]:
    """``Attention``'s ``rope`` and ``rope_size``, and a factor for its scale.

    ``base`` is the family's default, and ``share`` that of a head which it turns, if not all.
    """
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = Config({**config, "rope_type": own.get("type"), **Config(own)})
    kind = rope.one_of("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    if share is None:
        rope.one_of("partial_rotary_factor", [1], 1)
    base = float(rope.get("rope_theta", base))
    size = int(head_size * rope.get("partial_rotary_factor", share or 1))
    if kind == "default":
        return base, None if size == head_size else size, 1.0

    frequencies, gain = base ** (-np.arange(0, size, 2) / size), 1.0
    kept = np.zeros_like(frequencies)  # How far each escapes being slowed down.
    if kind != "linear":
        name = "original_max_position_embeddings"
        context = config.get(name) or rope.get(name) or config["max_position_embeddings"]
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clip(0, 1)
    elif kind == "yarn":
        kept, gain = _yarn(rope, size, base, context)
        if size != head_size:
            require_known("attention_factor", gain, [1])
    return tuple((frequencies * (kept + (1 - kept) / rope["factor"])).tolist()), None, gain**2


def _yarn(rope: Config, size: int, base: float, context: int) -> tuple[np.ndarray, float]:
    """YaRN (Peng et al., 2023) blends between the pairs that turn these two numbers of times."""
    turns = np.array([rope.get("beta_fast", 32), rope.get("beta_slow", 1)])
    low, high = size * np.log(context / (2 * math.pi * turns)) / (2 * math.log(base))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    kept = 1 - ((np.arange(size // 2) - low) / (high - low or 1e-3)).clip(0, 1)
    if "mscale" in rope and "mscale_all_dim" in rope:
        require_known("mscale", rope["mscale"], [None])
    return kept, rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))
