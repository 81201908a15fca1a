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
    """``logsumexp`` over arbitrary groups of scores.

    Args:
        largest: Each group's largest score, with no gradient.
        total: Takes a shift for each group, and returns its sum of ``exp(score - shift)``.
    """
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    summed = total(shift)
    return jnp.where(summed == 0, -jnp.inf, jnp.log(jnp.where(summed == 0, 1, summed)) + shift)


def _mean(z: Array) -> Array:
    return z.mean(axis=-1, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def rms_norm(z: Array, epsilon: float, mean: Callable[[Array], Array] = _mean) -> Array:
    """RMS normalisation along the last axis, with a bounded derivative at zero.

    The true derivative at zero is ``epsilon ** -0.5``, which a recurrence compounds over every step
    of an all-zero input. So where the result's root mean square is below a thousandth, the
    derivative is taken as 1, as it is for inputs of ordinary size.

    An axis that is divided among devices needs a ``mean`` that covers all of them.
    """
    return z * lax.rsqrt(mean(jnp.square(z)) + epsilon)


@rms_norm.defjvp
def _rms_norm_jvp(
    epsilon: float, mean: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (z,), (dz,) = primals, tangents
    mean_square = mean(jnp.square(z))
    near_zero, factor = mean_square < 1e-6 * epsilon, lax.rsqrt(mean_square + epsilon)
    along = mean(z * dz) * factor * factor * jnp.where(near_zero, 0, factor)
    return z * factor, jnp.where(near_zero, 1, factor) * dz - z * along
