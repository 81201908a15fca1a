"""Casts NumPy's 64-bit data to the dtypes that JAX will use, and refuses to destroy it."""

import math
from typing import Any

import jax
import numpy as np

_FLOAT32_ROUNDING = 2.0**-24
_TOLERANCE = 0.01
"""The share of a feature's range, or of a change between steps, that rounding may alter."""
_UNIT = 1.001
"""Numbers up to this size, such as probabilities and cosines, keep 7 decimals and always pass."""
_LARGE = 2.0**14
"""Below this size, float32 tells apart numbers that differ by a thousandth."""
_LONGEST_DURATION = 2.0**28
"""About 8 years in seconds. A larger time is taken for a date rather than a duration."""


def narrowed(
    name: str, value: np.ndarray, step_axes: int | None = None, where: np.ndarray | None = None
) -> np.ndarray:
    """Casts to JAX's dtype. Integers that would wrap, and floats that would be destroyed, raise.

    Args:
        name: What errors call the array.
        value: The array to cast.
        step_axes: How many leading axes count steps, by default all. The rest count features.
        where: Booleans over those axes. The steps at which it is false are cast unchecked.
    """
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    with np.errstate(over="ignore"):
        result = value.astype(dtype)
    exact, rounded = value, result
    if where is not None:
        exact, rounded, step_axes = value[where], result[where], 1
    if value.dtype.kind in "iu" and (rounded != exact).any():
        raise ValueError(
            f"{name} holds {exact[rounded != exact][0]}, which does not fit {dtype}. "
            "Renumber the values, subtract an origin from times, or turn on jax_enable_x64."
        )
    if value.dtype.kind == "f" and exact.size:
        steps = math.prod(exact.shape[:step_axes])
        lost = _destroyed_number(exact.reshape(steps, -1), rounded.reshape(steps, -1))
        if lost is not None:
            raise ValueError(
                f"{name} holds float64 numbers that float32 cannot keep, such as {lost!r}. "
                "Subtract an origin first, such as the first time or the previous one, or turn "
                "on jax_enable_x64. If the rounding does no harm, cast them to float32 yourself."
            )
    return result


def unmasked(value: object) -> object:
    """A masked array as a plain one, with NaN, NaT or None where it is masked."""
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if not np.ma.is_masked(value):
        return value.data
    kind = value.dtype.kind
    gap: Any = np.nan if kind in "biufc" else np.array("NaT", value.dtype) if kind in "mM" else None
    return np.where(value.mask, gap, value.data)


def _destroyed_number(exact: np.ndarray, rounded: np.ndarray) -> float | None:
    """The worst number of the first feature of ``[steps, features]`` that rounding destroys."""
    with np.errstate(invalid="ignore", over="ignore"):
        low, high = np.fmin.reduce(exact), np.fmax.reduce(exact)
        size = np.maximum(-low, high)
        nearly_constant = (high > low) & (size * _FLOAT32_ROUNDING > _TOLERANCE * (high - low))
        for feature in np.flatnonzero((size > _LARGE) | (nearly_constant & (size > _UNIT))):
            finite = np.isfinite(exact[:, feature])
            before, after = exact[finite, feature], rounded[finite, feature].astype(exact.dtype)
            if (before != after).any() and _is_destroyed(before, after):
                return float(before[np.abs(before - after).argmax()])
    return None


def _is_destroyed(exact: np.ndarray, rounded: np.ndarray) -> bool:
    """Whether rounding one feature overflows, or alters its range, its steps or whole numbers."""
    size, spread, error = np.abs(exact).max(), np.ptp(exact), np.abs(exact - rounded).max()
    # A spread below 1e-14 of the size is float64's own rounding noise.
    if error == np.inf or error > _TOLERANCE * spread > 1e-14 * size:
        return True

    signed = np.diff(exact)
    changes, after = np.abs(signed), np.diff(rounded)
    moves = changes > 1e-3
    distorted = moves & (
        (after == 0) | (np.abs(after - signed) > np.maximum(_TOLERANCE * changes, 0.5))
    )
    # A feature that mostly runs one way is a time or a counter, and every interval matters.
    # In any other, a few changes are tiny by chance, and losing those does no harm.
    is_clock = 2 * abs(np.sign(signed[moves]).sum()) >= moves.sum()
    if distorted.sum() > (_TOLERANCE if is_clock else 0.25) * moves.sum():
        return True
    return not (is_clock and size < _LONGEST_DURATION) and _alters_whole_numbers(exact, rounded)


def _alters_whole_numbers(exact: np.ndarray, rounded: np.ndarray) -> bool:
    """Whether these are ids, counts or times that change. A round sentinel such as -1e12 may."""
    if np.abs(exact).max() >= 2**53 or (exact != np.rint(exact)).any():
        return False
    return any(float(f"{number:.3g}") != number for number in exact[exact != rounded])
