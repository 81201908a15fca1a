"""Recurrences that are linear in their state, and so can run in parallel over time."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import (
    align,
    common_dtype,
    wide,
)
from seqkit.ragged import Ragged, laid_out_like
from seqkit.rnn.arguments import stream_flags
from seqkit.rnn.backends import associative


def linear_recurrence(
    a: Ragged,
    b: Ragged,
    *,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    done: ArrayLike | None = None,
) -> tuple[Array, Ragged]:
    """Computes ``h = a[t] * h + b[t]`` along every sequence, in parallel over time.

    It multiplies runs of ``a`` together, so their product must stay finite, as it does for decays.
    The options, and what is returned, are as in ``dynamic_rnn``. The final state is float32 or
    wider.

    Args:
        a: ``[rows, time, ...]``, with the lengths of ``b``. Its step may be a scalar, or have
            axes of size 1.
        b: ``[rows, time, ...]``. The outputs are laid out like it.

    Examples:
        >>> rewards = sk.pack([[1.0, 0.0, 4.0], [2.0]], rows=1)
        >>> discount = rewards.with_values(jnp.full((1, 4), 0.5))
        >>> sk.linear_recurrence(discount, rewards, reverse=True)[1].values.tolist()
        [[2.0, 2.0, 4.0, 2.0]]
    """
    decay = checks.array("a.values", laid_out_like("a", a, "b", b).values)
    values = checks.array("b.values", b.values)
    checks.floats("a or b", (decay, values))
    decay = align(decay, values) if decay.ndim == 2 else decay
    if decay.ndim != values.ndim or any(
        n not in (1, m) for n, m in zip(decay.shape, values.shape, strict=True)
    ):
        raise ValueError(f"a has steps {decay.shape[2:]}. Pass scalars, or b's {values.shape[2:]}.")
    dtype = common_dtype(decay, values)
    initial: Any = initial_state
    if initial is not None:
        zero = jnp.zeros((b.num_segments, *values.shape[2:]), wide(dtype))
        initial = checks.array("initial_state", initial)
        initial = (
            jnp.full_like(zero, initial) if initial.ndim == 0 else jnp.asarray(initial, zero.dtype)
        )
        checks.shape("initial_state", initial, zero.shape, "[num_segments, ...]")
    x = b.with_values((decay.astype(wide(dtype)), values.astype(wide(dtype))))
    flags = stream_flags(b, reverse, reset, done)
    finals, states = associative.recur(x, initial, *flags, bool(reverse))
    return finals, b.with_values(states.astype(dtype))
