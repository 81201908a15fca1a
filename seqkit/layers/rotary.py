"""The rotary position embedding (RoPE, Su et al., 2021)."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def rotary_frequencies(
    rope: float | tuple[float, ...] | None, rope_size: int | None, head_size: int
) -> np.ndarray:
    """The frequencies in radians per step, one for each pair of rotary dimensions."""
    if rope is None:
        return np.zeros(0)
    if isinstance(rope, tuple):
        size = 2 * len(rope)
    else:
        size = head_size if rope_size is None else rope_size
    if size % 2 or not 0 <= size <= head_size:
        raise ValueError(
            f"rope would rotate {size} of a head's {head_size} dimensions, in pairs. Pass "
            "an even rope_size up to head_size, at most half as many frequencies, or rope=None."
        )
    if isinstance(rope, tuple):
        if not np.isfinite(rope).all():
            raise ValueError(f"rope is {rope}. Pass finite frequencies.")
        return np.array(rope, float)
    if not rope > 0:
        raise ValueError(f"rope is {rope}. Pass a base above 0, or None for no positions.")
    return rope ** (-np.arange(0, size, 2) / size)


def rotary_angles(position: Array, frequencies: np.ndarray, dtype: np.dtype) -> Array:
    """``position * frequencies``, less whole revolutions, to within the rounding of one revolution.

    A float32 product would be off by a radian at position 2e7. So each frequency is written in
    units of ``2 ** -32`` revolutions, as an integer plus a fraction. The product with the integer
    wraps around in int32, which drops the whole revolutions exactly. The product with the fraction
    is less than half a revolution, so floating point is accurate enough for it.
    """
    unit = 2 * np.pi / 2**32
    whole, fraction = np.divmod(frequencies / unit, 1)
    wrapped = position * (whole % 2**32).astype(np.uint32).view(np.int32)
    return (wrapped.astype(dtype) + position.astype(dtype) * fraction.astype(dtype)) * unit


def rotate(z: Array, angles: Array) -> Array:
    """Rotates ``[heads, head_size]``. Dimension ``i`` is paired with ``i + len(angles)``."""
    a, b, rest = jnp.split(z, [len(angles), 2 * len(angles)], axis=1)
    cos, sin = jnp.cos(angles)[None], jnp.sin(angles)[None]
    return jnp.hstack([a * cos - b * sin, b * cos + a * sin, rest])
