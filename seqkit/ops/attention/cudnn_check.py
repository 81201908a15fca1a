"""A small comparison of cuDNN with attention's definition, which runs once on the user's GPU."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import widen
from seqkit.ops.attention import xla
from seqkit.ops.attention.call import Call, Options
from seqkit.ragged import assemble

# Sequences end within cuDNN's tiles, one has no queries, and one is all NaN. Padding is NaN too.
_QUERIES, _KEYS, _NAN_SEQUENCE = (150, 0, 37, 70, 1), (131, 5, 37, 90, 3), 2
_HEADS, _KEY_HEADS, _TIME, _WINDOW = 4, 2, 160, 5
_TOLERANCE = 2**-5  # Of the largest entry: a few roundings in bfloat16.


@functools.cache
def failure(
    run: Callable[[Call], Array],
    device: Any,
    dtype: np.dtype,
    width: int,
    causal: bool,
    slides: bool,
) -> str | None:
    """How ``run`` fails on a call of this kind, or None if its values and gradients are right."""
    options = Options("cudnn", causal, _WINDOW if slides else None)
    # The caller is usually being traced. A new thread is outside its traces and its mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        comparison = thread.submit(_compare, run, device, dtype, width, options)
    if (error := comparison.exception()) is not None:
        return f"it raised {type(error).__name__}: {str(error)[:200]}"
    return comparison.result()


def _compare(
    run: Callable[[Call], Array], device: Any, dtype: np.dtype, width: int, options: Options
) -> str | None:
    rng = np.random.default_rng(0)
    query_ids, key_ids = (
        np.where(np.arange(_TIME) < np.array(n)[:, None], np.arange(len(n))[:, None], -1)
        for n in (_QUERIES, _KEYS)
    )
    clean = [(ids >= 0) & (ids != _NAN_SEQUENCE) for ids in (query_ids, key_ids)]

    def random(clean: np.ndarray, heads: int) -> np.ndarray:
        steps = rng.normal(size=(*clean.shape, heads, width))
        return np.where(clean[..., None, None], steps, np.nan).astype(dtype)

    def results(run: Callable[[Call], Array], d_y: Array, *arrays: Array) -> list[Array]:
        def attend(q: Array, k: Array, v: Array) -> Array:
            in_use = jnp.ones(len(_QUERIES), bool)
            batches = (
                assemble(q, jnp.int32(query_ids), in_use),
                assemble((k, v), jnp.int32(key_ids), in_use),
            )
            return run(Call(*batches, jnp.float32(width**-0.5), options))

        y, pull_back = jax.vjp(attend, *arrays)
        return [y, *pull_back(d_y)]

    arrays = [random(clean[0], _HEADS) for _ in range(2)]
    arrays += [random(clean[1], _KEY_HEADS) for _ in range(2)]
    with jax.default_device(device):
        got = jax.jit(functools.partial(results, run))(*arrays)
        with jax.default_matmul_precision("highest"):
            want = jax.jit(functools.partial(results, xla.run))(*widen(arrays))

    names = "the results", "the queries' gradients", "the keys' gradients", "the values' gradients"
    for i, name in enumerate(names):
        ours, right = (
            np.asarray(each[i]).astype(np.float32)[clean[i // 2]] for each in (got, want)
        )
        if np.isnan(ours).any():
            return f"{name} have a NaN from another sequence"
        if (error := np.abs(ours - right).max() / np.abs(right).max()) > _TOLERANCE:
            return f"{name} are off by {error:.0%} of the largest one"
    return None
