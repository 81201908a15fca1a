"""The exact softmax loss and the top k, computed over blocks of classes with an online softmax.

No array ``[examples, classes]`` is ever made. The backward pass recomputes each block's logits.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import (
    PyTree,
    is_symbolic,
    multiply_dtype,
    varying_as,
    wide,
    widen,
)
from seqkit._base.numerics import logsumexp
from seqkit.ops.matmul import matmul, row_blocks

# The number of logits in a block. A CPU needs it to fit the cache, and an accelerator few launches.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**21, 2**27
_FEWEST_CLASSES = 256
_Summary = tuple[Array, ...]


class Layer(NamedTuple):
    """The weights ``[classes, width]`` for each input, and the bias."""

    weights: tuple[Array, ...]
    bias: Array | None

    def logits(self, inputs: tuple[Array, ...]) -> Array:
        dtype = multiply_dtype(*inputs, *self.weights)
        # float16 is left out, since it has too little range for the logits' small cotangents.
        rounded = dtype == jnp.bfloat16 and not hardware.on_cpu()
        multiply = _matmul_with_rounded_derivative if rounded else _matmul
        pairs = zip(inputs, self.weights, strict=True)
        total = functools.reduce(jnp.add, (multiply(x.astype(dtype), w) for x, w in pairs))
        if self.bias is None:
            return total
        return total + lax.expand_dims(self.bias.astype(total.dtype), range(total.ndim - 1))


class Pairs(NamedTuple):
    """Some classes of some examples, as two arrays of indices. Negative ones name nothing."""

    examples: Array
    classes: Array


def _matmul(x: Array, weights: Array) -> Array:
    return matmul(x, weights, transposed=True, dtype=wide(x.dtype))


@jax.custom_jvp
def _matmul_with_rounded_derivative(x: Array, weights: Array) -> Array:
    """Has a float32 result, whose cotangent is rounded to the dtype of ``x``.

    With a float32 cotangent, a GPU would run the two backward products in TF32, at half the rate.
    """
    return _matmul(x, weights)


@_matmul_with_rounded_derivative.defjvp
def _matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    logits = _matmul_with_rounded_derivative(*primals)
    d_logits = jax.jvp(functools.partial(matmul, transposed=True), primals, tangents)[1]
    return logits, d_logits.astype(logits.dtype)


def softmax(smooth: bool, layer: Layer, inputs: tuple[Array, ...], labels: Array) -> _Summary:
    """The largest logit, then the ``_sums`` of the logits.

    The largest logit is only a shift, which cancels in the loss, so it counts as a constant.
    """
    if _block_size(layer, inputs) is not None:
        return _online_softmax(smooth, layer, inputs, labels)
    logits = layer.logits(inputs)
    largest = lax.stop_gradient(logits).max(axis=-1)
    return largest, *_sums(smooth, logits, largest, _select_logit(logits, labels))


def _sums(smooth: bool, logits: Array, largest: Array, target: Array) -> _Summary:
    """The sum of ``exp(logits - largest)``, the label's logit, and if asked, the logits' sum."""
    total = jnp.exp(logits - shift(largest)[..., None]).sum(axis=-1)
    return (total, target, logits.sum(axis=-1)) if smooth else (total, target)


def shift(largest: Array) -> Array:
    """What is subtracted from the logits before they are exponentiated."""
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _select_logit(logits: Array, index: Array) -> Array:
    """The logit at ``index``, or zero if that is out of range. Its gradient needs no scatter."""
    return jnp.where(index[..., None] == _along_classes(logits), logits, 0).sum(axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _online_softmax(
    smooth: bool, layer: Layer, inputs: tuple[Array, ...], labels: Array
) -> _Summary:
    """``softmax``, in blocks."""

    def summary(logits: Array, first: Array) -> _Summary:
        largest, index = logits.max(axis=-1), (labels - first)[..., None]
        # This pass is never differentiated, so it can gather, and need not read the block again.
        target = jnp.take_along_axis(logits, jnp.maximum(index, 0), -1, "fill", fill_value=0)
        return largest, *_sums(smooth, logits, largest, jnp.where(index < 0, 0, target)[..., 0])

    def merged(a: _Summary, b: _Summary) -> _Summary:
        largest = jnp.maximum(a[0], b[0])
        old, new = (each[1] * jnp.exp(each[0] - shift(largest)) for each in (a, b))
        return largest, old + new, *_added(a[2:], b[2:])

    return _fold(layer, inputs, summary, merged)


@_online_softmax.defjvp
def _online_softmax_jvp(
    smooth: bool, primals: PyTree, tangents: PyTree
) -> tuple[_Summary, _Summary]:
    """With the maximum known, the backward pass reads each recomputed block only once."""
    found = _online_softmax(smooth, *primals)
    labels, largest = primals[2], lax.stop_gradient(found[0])

    def summary(logits: Array, first: Array) -> _Summary:
        return _sums(smooth, logits, largest, _select_logit(logits, labels - first))

    def sums(layer: Layer, inputs: tuple[Array, ...]) -> _Summary:
        return _fold(layer, inputs, summary, _added)

    return found, (jnp.zeros_like(largest), *jax.jvp(sums, primals[:2], tangents[:2])[1])


def _added(a: _Summary, b: _Summary) -> _Summary:
    return tuple(map(jnp.add, a, b))


def best(
    layer: Layer, inputs: tuple[Array, ...], k: int, sigmoid: bool, excluded: Pairs | None
) -> _Summary:
    """The ``logsumexp`` of each example's scores, up to ``k`` of the best, and their classes."""

    def summary(logits: Array, first: Array) -> tuple[Array, Array, Array]:
        scores = allowed = jax.nn.log_sigmoid(logits) if sigmoid else logits
        if excluded is not None:
            at = scores.at[excluded.examples, excluded.classes - first]
            allowed = at.set(-jnp.inf, mode="drop", wrap_negative_indices=False)
        top, classes = lax.top_k(allowed, min(k, scores.shape[-1]))
        return logsumexp(scores, -1), top, classes + first

    def merged(a: _Summary, b: _Summary) -> tuple[Array, Array, Array]:
        scores, classes = (jnp.concatenate([a[i], b[i]], axis=-1) for i in (1, 2))
        return logsumexp(jnp.stack([a[0], b[0]]), 0), *highest(k, scores, classes)

    return _fold(layer, inputs, summary, merged, fewest=k)


def highest(k: int, scores: Array, classes: Array) -> tuple[Array, Array]:
    top, places = lax.top_k(scores, k)
    return top, jnp.take_along_axis(classes, places, axis=-1)


def _along_classes(logits: Array) -> Array:
    return lax.expand_dims(jnp.arange(logits.shape[-1], dtype=jnp.int32), range(logits.ndim - 1))


def _block_size(layer: Layer, inputs: tuple[Array, ...], fewest: int = 1) -> int | None:
    """The number of classes in a block, or None if there are too few for two blocks."""
    examples = math.prod(inputs[0].shape[:-1])
    examples = 1024 if is_symbolic(examples) else max(examples, 1)
    logits = _CPU_LOGITS if hardware.on_cpu() else _ACCELERATOR_LOGITS
    size = max(logits // examples, _FEWEST_CLASSES, fewest)
    return None if layer.weights[0].shape[0] < 2 * size else size


def _fold(
    layer: Layer,
    inputs: tuple[Array, ...],
    summary: Callable[[Array, Array], _Summary],
    merged: Callable[[_Summary, _Summary], _Summary],
    fewest: int = 1,
) -> _Summary:
    """Merges the summaries of the blocks' logits, with gradient checkpointing for each block."""
    classes, size = layer.weights[0].shape[0], _block_size(layer, inputs, fewest)
    if size is None:
        return summary(layer.logits(inputs), jnp.int32(0))
    # Outside the loop, the inputs are widened so that their gradients accumulate in float32, and
    # marked as varying so that gradients are summed over devices once and not in every iteration.
    dtypes = [x.dtype for x in inputs]
    layer, widened = varying_as((layer, widen(inputs)), (layer, inputs))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def summarised(block: Layer, first: Array) -> _Summary:
        return summary(block.logits(tuple(map(jnp.astype, widened, dtypes))), first)

    # The first block takes the classes that are left over.
    start = size + classes % size
    leading, blocks = row_blocks(layer, start, size)
    found = summarised(leading, jnp.int32(0))
    each = blocks, jnp.arange(start, classes, size, dtype=jnp.int32)
    return lax.scan(lambda found, block: (merged(found, summarised(*block)), None), found, each)[0]
