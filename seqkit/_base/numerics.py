"""Formulas that need care to keep their gradients finite."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def logsumexp(scores: Array, axis: int) -> Array:
    """Unlike ``jax.nn.logsumexp``, has a finite gradient where every score is ``-inf``."""
    return logsumexp_by(
        lax.stop_gradient(scores).max(axis),
        lambda shift: jnp.exp(scores - jnp.expand_dims(shift, axis)).sum(axis),
    )


def logsumexp_by(largest: Array, total: Callable[[Array], Array]) -> Array:
    """The same for any groups of scores.

    Args:
        largest: Each group's largest score, with no gradient.
        total: From a shift for each group to its sum of ``exp(score - shift)``.
    """
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    summed = total(shift)
    return jnp.where(summed == 0, -jnp.inf, jnp.log(jnp.where(summed == 0, 1, summed)) + shift)


def rms_norm(z: Array, epsilon: float) -> Array:
    """``z`` over its root mean square along the last axis, with a sane derivative at zero.

    There the true slope is ``epsilon ** -0.5``, and it compounds over every step of a silence. So
    where the result is below a thousandth, the slope is taken as 1, as at an ordinary scale.
    """
    power = jnp.square(z).mean(axis=-1, keepdims=True)
    scaled = z * lax.rsqrt(power + epsilon)
    gentle = lax.stop_gradient(scaled) + (z - lax.stop_gradient(z))
    return jnp.where(power < 1e-6 * epsilon, gentle, scaled)
