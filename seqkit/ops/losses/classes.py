"""Goes through all classes a block at a time, so that no array ``[examples, classes]`` is made."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import compiling, hardware
from seqkit._base.arrays import (
    is_symbolic,
    multiply_dtype,
    varying_as,
    wide,
    widen,
)
from seqkit._base.numerics import logsumexp
from seqkit.ops.matmul import matmul

# How many logits a block has. A CPU needs its cache, and an accelerator few turns.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**21, 2**27
_FEWEST_CLASSES = 256
_Summary = tuple[Array, ...]


class Layer(NamedTuple):
    """The weights ``[classes, width]`` for each input, and the bias."""

    weights: tuple[Array, ...]
    bias: Array | None

    def logits(self, inputs: tuple[Array, ...]) -> Array:
        dtype = multiply_dtype(*inputs, *self.weights)
        product = functools.partial(matmul, transposed=True, dtype=wide(dtype))
        pairs = zip(inputs, self.weights, strict=True)
        total = functools.reduce(jnp.add, (product(x.astype(dtype), w) for x, w in pairs))
        if self.bias is None:
            return total
        return total + lax.expand_dims(self.bias.astype(total.dtype), range(total.ndim - 1))


@compiling.jit
def softmax_losses(layer: Layer, inputs: tuple[Array, ...], labels: Array) -> Array:
    def summary(logits: Array, first: Array) -> tuple[Array, Array]:
        own = (labels - first)[..., None] == _along_classes(logits)
        return logsumexp(logits, -1), jnp.where(own, logits, 0).sum(axis=-1)

    def merged(a: _Summary, b: _Summary) -> tuple[Array, Array]:
        return logsumexp(jnp.stack([a[0], b[0]]), 0), a[1] + b[1]

    total, own = _fold(layer, inputs, summary, merged)
    return total - own


@functools.partial(compiling.jit, static_argnames=("k", "sigmoid"))
def best_classes(
    layer: Layer, inputs: tuple[Array, ...], k: int, sigmoid: bool
) -> tuple[Array, Array]:
    def summary(logits: Array, first: Array) -> tuple[Array, Array, Array]:
        scores = jax.nn.log_sigmoid(logits) if sigmoid else logits
        best, classes = lax.top_k(scores, min(k, scores.shape[-1]))
        return logsumexp(scores, -1), best, classes + first

    def merged(a: _Summary, b: _Summary) -> tuple[Array, Array, Array]:
        best, places = lax.top_k(jnp.concatenate([a[1], b[1]], axis=-1), k)
        classes = jnp.take_along_axis(jnp.concatenate([a[2], b[2]], axis=-1), places, axis=-1)
        return logsumexp(jnp.stack([a[0], b[0]]), 0), best, classes

    total, best, classes = _fold(layer, inputs, summary, merged, fewest=k)
    return best - total[..., None], classes


def _along_classes(logits: Array) -> Array:
    return lax.expand_dims(jnp.arange(logits.shape[-1], dtype=jnp.int32), range(logits.ndim - 1))


def _fold(
    layer: Layer,
    inputs: tuple[Array, ...],
    summary: Callable[[Array, Array], _Summary],
    merged: Callable[[_Summary, _Summary], _Summary],
    fewest: int = 1,
) -> _Summary:
    """Merges the summaries of each block's logits, which the backward pass makes again."""
    classes, examples = len(layer.weights[0]), math.prod(inputs[0].shape[:-1])
    examples = 1024 if is_symbolic(examples) else max(examples, 1)
    logits = _CPU_LOGITS if hardware.on_cpu() else _ACCELERATOR_LOGITS
    size = max(logits // examples, _FEWEST_CLASSES, fewest)
    if classes < 2 * size:
        return summary(layer.logits(inputs), jnp.int32(0))
    # Gradients add up over blocks in the dtype that the inputs have here, and over devices here.
    dtypes = [x.dtype for x in inputs]
    layer, widened = varying_as((layer, widen(inputs)), (layer, inputs))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def summarised(block: Layer, first: Array) -> _Summary:
        return summary(block.logits(tuple(map(jnp.astype, widened, dtypes))), first)

    # The first block takes the classes that are left over.
    start = size + classes % size
    blocks = jax.tree.map(lambda a: a[start:].reshape(-1, size, *a.shape[1:]), layer)
    found = summarised(jax.tree.map(lambda a: a[:start], layer), jnp.int32(0))
    each = blocks, jnp.arange(start, classes, size, dtype=jnp.int32)
    return lax.scan(lambda found, block: (merged(found, summarised(*block)), None), found, each)[0]
