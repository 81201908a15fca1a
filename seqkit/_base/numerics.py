"""Formulas that need care to keep their gradients finite."""

import functools
from collections.abc import Callable

import jax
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rms_norm(z: Array, epsilon: float) -> Array:
    """``z`` over its root mean square along the last axis, with a sane derivative at zero.

    There the true slope is ``epsilon ** -0.5``, and it compounds over every step of a silence. So
    where the result is below a thousandth, the slope is taken as 1, as at an ordinary scale.
    """
    return z * lax.rsqrt(_power(z) + epsilon)


@rms_norm.defjvp
def _rms_norm_jvp(
    epsilon: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (z,), (dz,) = primals, tangents
    power = _power(z)
    gentle, factor = power < 1e-6 * epsilon, lax.rsqrt(power + epsilon)
    along = (z * dz).mean(axis=-1, keepdims=True) * factor * factor * jnp.where(gentle, 0, factor)
    return z * factor, jnp.where(gentle, 1, factor) * dz - z * along


def _power(z: Array) -> Array:
    return jnp.square(z).mean(axis=-1, keepdims=True)
