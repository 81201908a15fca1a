"""Computes segment ids from lengths, masks, per-row ids and offsets.

Each function raises if its input is concrete and invalid. A traced input cannot raise, so each also
returns which rows are bad. It gives those rows steps, so that the caller can set them to NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks, compiling
from seqkit._base.arrays import as_index, as_int32, is_concrete
from seqkit.ragged import layout


def _row_ids(mask: Array) -> Array:
    return jnp.where(mask, jnp.arange(mask.shape[0], dtype=jnp.int32)[:, None], -1)


def ids_from_lengths(lengths: Any, rows: int, time: int) -> tuple[Array, Array]:
    lengths = checks.integers(
        "lengths", lengths, remedy="Pass whole numbers of steps, or pass a boolean mask as mask=."
    )
    checks.shape("lengths", lengths, (rows,), "one length for each row")
    checks.in_range("lengths", lengths, time + 1, f"Pass lengths from 0 to time={time}.")
    return _from_lengths(lengths, time)


@functools.partial(compiling.jit, static_argnums=1)
def _from_lengths(lengths: Array, time: int) -> tuple[Array, Array]:
    lengths, bad = as_index(lengths, time + 1)
    steps = jnp.arange(time, dtype=jnp.int32)
    return _row_ids((steps[None] < lengths[:, None]) | bad[:, None]), bad


def ids_from_mask(mask: Any, rows: int, time: int) -> tuple[Array, Array]:
    invalid, mask = checks.invalid_flags(mask), checks.flags("mask", mask)
    checks.shape("mask", mask, (rows, time), "[rows, time]")
    if is_concrete(mask):
        gaps = layout.starts(np.where(np.asarray(mask), 0, -1)).sum(axis=1) > 1
        if gaps.any():
            raise ValueError(
                f"mask[{np.argmax(gaps)}] has padding between its steps. A sequence must be "
                "contiguous: close the gap, or use Ragged.from_packed for several in a row."
            )
    return _from_mask(mask, invalid)


@compiling.jit
def _from_mask(mask: Array, invalid: Array | None) -> tuple[Array, Array]:
    bad = layout.starts(_row_ids(mask)).sum(axis=1) > 1
    if invalid is not None:
        bad |= invalid.any(axis=1)
    return _row_ids(mask | bad[:, None]), bad


def ids_from_packed(local: Any, rows: int, time: int, max_per_row: int) -> tuple[Array, Array]:
    local = checks.integers("row_segment_ids", local)
    checks.shape("row_segment_ids", local, (rows, time), "[rows, time]")
    if is_concrete(local):
        _check_packed(np.asarray(local).astype(np.int64), max_per_row)
    return _from_packed(local, max_per_row)


@functools.partial(compiling.jit, static_argnums=1)
def _from_packed(local: Array, max_per_row: int) -> tuple[Array, Array]:
    local = as_int32(local)
    repeated = jax.vmap(lambda row: layout.runs(row[None] - 1, max_per_row).max() > 1)(local)
    bad = repeated | ((local < 0) | (local > max_per_row)).any(axis=1)
    local = jnp.where(bad[:, None], 1, local)
    first = jnp.arange(local.shape[0], dtype=jnp.int32)[:, None] * max_per_row
    return jnp.where(local > 0, first + local - 1, -1), bad


def _check_packed(local: np.ndarray, max_per_row: int) -> None:
    checks.in_range(
        "row_segment_ids",
        local,
        max_per_row + 1,
        f"Use 0 for padding and 1 to max_per_row={max_per_row} for sequences, "
        "or raise max_per_row.",
    )
    row, step = np.nonzero(layout.starts(local - 1))
    count = np.bincount(row * max_per_row + local[row, step] - 1)
    if (count > 1).any():
        bad_row, bad_id = divmod(int(np.argmax(count > 1)), max_per_row)
        raise ValueError(
            f"row_segment_ids[{bad_row}] has id {bad_id + 1} in several places. "
            "Keep each sequence contiguous."
        )


def ids_from_offsets(offsets: Any, total: int, name: str = "offsets") -> tuple[Array, Array]:
    offsets = checks.integers(name, offsets)
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(
            f"{name} has shape {offsets.shape}. Pass one level of offsets, such as [0, 2, 5, 7]."
        )
    if not is_concrete(offsets):
        return _from_offsets(offsets, total)
    # LoD batches all differ in shape, so JAX would compile anew for each.
    offsets = np.asarray(offsets).astype(np.int64)
    _check_offsets(name, offsets, total)
    ids = np.repeat(np.arange(offsets.shape[0] - 1, dtype=np.int32), np.diff(offsets))
    return jax.device_put((ids[None], np.zeros(1, bool)))


@functools.partial(compiling.jit, static_argnums=1)
def _from_offsets(offsets: Array, total: int) -> tuple[Array, Array]:
    offsets = as_int32(offsets)
    bad = (offsets[0] != 0) | (offsets[-1] != total) | (jnp.diff(offsets) < 0).any()
    passed = jnp.zeros(total, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    # With bad offsets, each sequence gets a step, so that NaN reaches as many as possible.
    one_each = jnp.minimum(jnp.arange(total, dtype=jnp.int32), offsets.shape[0] - 2)
    return jnp.where(bad, one_each, jnp.cumsum(passed, dtype=jnp.int32))[None], bad[None]


def _check_offsets(name: str, offsets: np.ndarray, total: int) -> None:
    if offsets[0] != 0 or offsets[-1] != total:
        raise ValueError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to {total}, "
            "the number of items that it divides. For lengths, pass np.cumsum([0, *lengths])."
        )
    falls = np.diff(offsets, prepend=0) < 0
    checks.refuse(name, offsets, falls, "That is less than the one before. Offsets cannot fall.")
