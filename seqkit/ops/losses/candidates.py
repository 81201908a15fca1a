"""The logits of a few classes out of many: the gather that every sampled loss shares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, meshes
from seqkit._base.arrays import (
    align,
    as_index,
    is_concrete,
    is_weight_type,
    multiply_dtype,
    select,
    wide,
    widen,
)
from seqkit.ops.matmul import take_rows

Arrays = Array | Sequence[Array]


class Classes(NamedTuple):
    """Some classes for each example. Every field broadcasts to ``[..., classes]``."""

    ids: Array
    logits: Array
    log_expected: Array
    """The log of each class's expected count among the noise samples: ``log(K * q)``."""


class Candidates(NamedTuple):
    """Each example's labels and noise samples, with their logits."""

    true: Classes
    noise: Classes
    counted: Array
    """``[..., num_true]``: which labels count, and are not padding."""
    active: Array
    """``[...]``: which examples have a loss."""
    faulty: Array
    """``[...]``: which examples name a class that does not exist."""

    def losses(self, values: Array) -> Array:
        """``values`` for good examples, NaN for faulty ones and zero for those left out."""
        return jnp.where(self.active, jnp.where(self.faulty, jnp.nan, values), 0)


class Request(NamedTuple):
    """The checked arguments of a sampled loss."""

    inputs: tuple[Array, ...]
    weights: tuple[Array, ...]
    bias: Array | None
    labels: Array
    counted: Array
    active: Array
    noise: Array
    noise_log_probs: Array | None


def request(
    inputs: Arrays,
    labels: Any,
    weights: Arrays,
    bias: ArrayLike | None,
    noise: Any,
    noise_log_probs: Any,
    label_mask: ArrayLike | None,
    where: ArrayLike | None,
) -> Request:
    """Checks the arguments of a sampled loss, and gives the labels an axis ``num_true``."""
    xs, ws, bias = check_output_layer(inputs, weights, bias)
    batch, size = xs[0].shape[:-1], ws[0].shape[0]
    labels, noise = checks.integers("labels", labels), checks.integers("noise", noise)
    if batch not in (labels.shape, labels.shape[:-1]):
        raise ValueError(
            f"labels has shape {labels.shape}, but the inputs are a batch of {batch}. "
            "Pass [...] or [..., num_true]."
        )
    if noise.ndim == 0 or noise.shape[-1] == 0 or noise.shape[:-1] not in ((), batch):
        raise ValueError(
            f"noise has shape {noise.shape}, but the inputs are a batch of {batch}. "
            "Pass [K] to share it or [..., K] for each example, with K at least 1."
        )
    counted = checks.mask("label_mask", label_mask, labels.shape, "the shape of labels")
    active = checks.mask("where", where, batch, "one flag for each example")
    counted = counted & align(active, counted)
    remedy = f"There are {size} classes. Leave padding out with where= or label_mask=."
    checks.in_range("labels", labels, size, remedy, where=counted)
    drawn = None if noise.ndim == 1 else active[..., None]
    checks.in_range("noise", noise, size, f"There are {size} classes.", where=drawn)
    if noise_log_probs is not None:
        noise_log_probs = _log_probs(noise_log_probs, size, noise, drawn)
    if labels.shape == batch:
        labels, counted = labels[..., None], counted[..., None]
    return Request(xs, ws, bias, labels, counted, active, noise, noise_log_probs)


def check_output_layer(
    inputs: Arrays, weights: Arrays, bias: Any
) -> tuple[tuple[Array, ...], tuple[Array, ...], Array | None]:
    """Checks inputs ``[..., D_i]`` against weights ``[V, D_i]``, and returns both as tuples."""
    xs, ws = as_tuple("inputs", inputs), as_tuple("weights", weights)
    if len(xs) != len(ws) or not xs:
        raise ValueError(
            f"There are {len(xs)} inputs and {len(ws)} weights. Pass one matrix for each input."
        )
    checks.floats("inputs", xs)
    checks.floats("weights", [jax.ShapeDtypeStruct((), w.dtype) for w in ws])
    for i, (x, w) in enumerate(zip(xs, ws, strict=True)):
        at = f"[{i}]" if len(xs) > 1 else ""
        if x.ndim == 0 or len(w.shape) != 2 or w.shape != (ws[0].shape[0], x.shape[-1]):
            raise ValueError(
                f"inputs{at} has shape {x.shape} and weights{at} {w.shape}. "
                "Pass [..., width] and [classes, width], with the same classes for all inputs."
            )
        checks.shape(f"inputs{at}", x, (*xs[0].shape[:-1], x.shape[-1]), "the batch of inputs[0]")
    if bias is not None:
        bias = checks.array("bias", bias)
        checks.shape("bias", bias, (ws[0].shape[0],), "[classes]")
    return xs, ws, bias


def as_tuple(name: str, arrays: object) -> tuple[Array, ...]:
    parts = [arrays] if is_weight_type(arrays) else arrays
    if isinstance(parts, list | tuple) and any(map(is_weight_type, parts)):
        return tuple(part if is_weight_type(part) else checks.array(name, part) for part in parts)
    arrays = checks.arrays(name, arrays)
    if not isinstance(arrays, list | tuple) and not hasattr(arrays, "dtype"):
        raise TypeError(
            f"{name} is a {type(arrays).__name__}. Pass an array or a tuple of arrays. "
            "For a Ragged x, pass x.values and where=x.mask."
        )
    return tuple(arrays) if isinstance(arrays, list | tuple) else (arrays,)


def _log_probs(log_probs: Array, size: int, noise: Array, drawn: Array | None) -> Array:
    log_probs = checks.array("noise_log_probs", log_probs)
    checks.shape("noise_log_probs", log_probs, (size,), "[classes]")
    if is_concrete(log_probs):
        data = np.asarray(log_probs)
        checks.refuse("noise_log_probs", data, ~(data <= 0), "Pass logarithms of probabilities.")
        if is_concrete((noise, drawn)):
            ids = np.asarray(noise)
            never = (data.take(ids, mode="clip") == -np.inf) & (drawn is None or np.asarray(drawn))
            checks.refuse("noise", ids, never, "Its probability is 0. Draw from noise_log_probs.")
    return log_probs


def gather(request: Request) -> Candidates:
    """Scores each example's labels and noise, touching only their rows of the weights."""
    size, num_true = request.weights[0].shape[0], request.labels.shape[-1]
    labels, bad_labels = as_index(request.labels, size)
    noise, bad_noise = as_index(request.noise, size)
    labels = jnp.where(request.counted, labels, -1)
    shared = noise.ndim == 1
    if not shared:
        noise = jnp.where(request.active[..., None], noise, -1)

    def rows_of(table: Array) -> tuple[Array, Array]:
        table = table if is_weight_type(table) else widen(table)
        if meshes.first_sharding((labels, noise)):
            return take_rows(table, labels), take_rows(table, noise)
        # One gather, so that the gradient is one scatter into one array of the table's size.
        rows = take_rows(table, jnp.concatenate([labels.ravel(), noise.ravel()]))
        labelled, drawn = jnp.split(rows, [labels.size])
        return labelled.reshape(labels.shape + table.shape[1:]), drawn.reshape(
            noise.shape + table.shape[1:]
        )

    dtype = multiply_dtype(*request.inputs, *request.weights)
    shape = labels.shape[:-1]
    true = jnp.zeros((*shape, num_true), wide(dtype))
    false = jnp.zeros((*shape, noise.shape[-1]), wide(dtype))
    for x, weights in zip(request.inputs, request.weights, strict=True):
        x = select(request.active, x).astype(dtype)
        labelled, drawn = (rows.astype(dtype) for rows in rows_of(weights))
        true += (widen(x)[..., None, :] * widen(labelled)).sum(axis=-1)
        product = "...d,kd->...k" if shared else "...d,...kd->...k"
        false += jnp.einsum(product, x, drawn, preferred_element_type=wide(dtype))

    def per_candidate(table: Array | None) -> list[Array]:
        parts = (jnp.zeros(()),) * 2 if table is None else rows_of(table)
        pairs = zip(parts, (true, false), strict=True)
        return [lax.expand_dims(a.astype(b.dtype), range(b.ndim - a.ndim)) for a, b in pairs]

    bias, log_q, log_k = (
        per_candidate(request.bias),
        per_candidate(request.noise_log_probs),
        math.log(noise.shape[-1]),
    )
    return Candidates(
        Classes(labels, true + bias[0], log_q[0] + log_k),
        Classes(jnp.broadcast_to(noise, false.shape), false + bias[1], log_q[1] + log_k),
        request.counted,
        request.active,
        (bad_labels & request.counted).any(axis=-1) | bad_noise.any(axis=-1),
    )
