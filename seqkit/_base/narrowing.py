"""Casts NumPy's 64-bit data to the dtypes that JAX will use, and never loses it unannounced."""

import math
import os
import sys
import traceback
import warnings
from typing import Any

import jax
import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ROUNDING = 2.0**-24
_SHARE = 0.01
"""Of a feature's spread, or of its changes from one step to the next: more is not mere rounding."""
_LARGE = 2.0**14
"""Below this, float32 tells numbers apart that differ by a thousandth."""


def narrowed(name: str, value: np.ndarray, step_axes: int | None = None) -> np.ndarray:
    """Refuses integers that would wrap around, and warns of floats that would run together.

    The first ``step_axes`` axes, by default all, count steps. The rest count features.
    """
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    with np.errstate(over="ignore"):
        result = value.astype(dtype)
    if value.dtype.kind in "iu" and (result != value).any():
        raise ValueError(
            f"{name} holds {value[result != value][0]}, which does not fit {result.dtype}. "
            "Renumber the values, or turn on jax_enable_x64."
        )
    if value.dtype.kind == "f" and value.size:
        steps = math.prod(value.shape[:step_axes])
        if (lost := _lost(value.reshape(steps, -1), result.reshape(steps, -1))) is not None:
            _warn(
                f"{name} holds float64 numbers that float32 cannot keep, such as {lost!r}. "
                "Subtract an origin first, such as the first time, or turn on jax_enable_x64. "
                "If the rounding does no harm, cast them to float32 yourself."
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


def _lost(exact: np.ndarray, rounded: np.ndarray) -> float | None:
    """A number from a feature ``[steps, features]`` that rounding spoils, if there is one."""
    with np.errstate(invalid="ignore", over="ignore"):
        low, high = np.fmin.reduce(exact), np.fmax.reduce(exact)
        size = np.maximum(-low, high)
        suspect = (size > _LARGE) | (size * _ROUNDING > _SHARE * (high - low)) & (high > low)
        for feature in np.flatnonzero(suspect):
            finite = np.isfinite(exact[:, feature])
            before, after = exact[finite, feature], rounded[finite, feature]
            if (before != after).any() and _loses_precision(before, after):
                return float(before[np.abs(before - after).argmax()])
    return None


def _loses_precision(exact: np.ndarray, rounded: np.ndarray) -> bool:
    size, spread, error = np.abs(exact).max(), np.ptp(exact), np.abs(exact - rounded).max()
    changes = np.abs(np.diff(exact)) > 1e-3
    merged = changes & (np.diff(rounded) == 0)
    return bool(
        error == np.inf
        or (size < 2**53 and (exact == np.rint(exact)).all())  # Counts, ids or times.
        or error > _SHARE * spread > 1e-14 * size  # A spread below that is float64's own noise.
        or merged.sum() > _SHARE * changes.sum()
    )


def _warn(message: str) -> None:
    """Warns at the caller's own line, so that each such line is reported once."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    inside = [
        level for level, (frame, _) in frames if frame.f_code.co_filename.startswith(_PACKAGE)
    ]
    warnings.warn(message, RuntimeWarning, stacklevel=inside[-1] + 1)
