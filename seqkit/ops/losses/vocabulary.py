"""The output head's exact operations, divided among devices by vocabulary.

Each device runs the loop of ``classes`` over its own rows of the batch and its own share of the
classes, as in Megatron-LM's vocabulary-parallel cross-entropy. Only after the loop do the devices
exchange anything: a few numbers for each example. On one device there is one share.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import compiling, meshes
from seqkit._base.arrays import PyTree
from seqkit._base.meshes import Names
from seqkit._base.numerics import logsumexp
from seqkit.ops.losses import classes
from seqkit.ops.losses.classes import Layer, Pairs
from seqkit.ops.matmul import shares

Inputs = tuple[Array, ...]


class _Share(NamedTuple):
    """One device's classes, and the mesh axes along which the others lie."""

    layer: Layer
    axes: Names

    @property
    def first(self) -> Array | int:
        return lax.axis_index(self.axes) * self.layer.weights[0].shape[0] if self.axes else 0

    def gathered(self, array: Array) -> Array:
        """Every share's array, side by side along the last axis."""
        if not self.axes:
            return array
        return lax.all_gather(array, self.axes, axis=array.ndim - 1, tiled=True, to="invarying")


def logits(layer: Layer, inputs: Inputs) -> Array:
    """The logits of all classes. Devices exchange their logits, and not their weights."""

    def local(share: _Share, inputs: Inputs) -> Array:
        return share.gathered(share.layer.logits(inputs))

    return _on_shares(_axes(layer, inputs), local, layer, inputs)


@compiling.jit
def softmax_losses(
    layer: Layer, inputs: Inputs, labels: Array, smoothing: Array | float | None = None
) -> Array:
    """The cross-entropy of each example's label, with ``smoothing`` of its mass on all classes."""

    def local(share: _Share, inputs: Inputs, labels: Array) -> tuple[Array, ...]:
        smooth, labels = smoothing is not None, labels - share.first
        own, total, *sums = classes.softmax(smooth, share.layer, inputs, labels)
        if not share.axes:
            return own, total, *sums
        own = lax.stop_gradient(own)
        largest = lax.pmax(own, share.axes)
        total *= jnp.exp(own - classes.shift(largest))
        return largest, *lax.psum((total, *sums), share.axes)

    largest, total, target, *summed = _on_shares(_axes(layer, inputs), local, layer, inputs, labels)
    if smoothing is not None:
        weight, mean = jnp.asarray(smoothing, target.dtype), summed[0] / layer.weights[0].shape[0]
        # A logit may be -inf, which a weight of zero must not turn into NaN.
        target = (1 - weight) * jnp.where(weight == 1, 0, target)
        target += weight * jnp.where(weight == 0, 0, mean)
    return classes.shift(largest) - target + jnp.log(total)


@functools.partial(compiling.jit, static_argnames=("k", "sigmoid"))
def top_k(
    layer: Layer, inputs: Inputs, k: int, sigmoid: bool, excluded: Pairs | None = None
) -> tuple[Array, Array]:
    """The ``k`` highest log-probabilities of each example, and their classes."""

    def local(share: _Share, inputs: Inputs, excluded: Pairs | None) -> tuple[Array, Array]:
        if excluded is not None:
            excluded = excluded._replace(classes=excluded.classes - share.first)
        total, best, found = classes.best(share.layer, inputs, k, sigmoid, excluded)
        if share.axes:
            total = logsumexp(share.gathered(total[..., None]), -1)
            best, found = classes.highest(k, *map(share.gathered, (best, found + share.first)))
        return best - total[..., None], found

    axes = _axes(layer, inputs)
    if excluded is not None and axes is not None:
        # Each device gets all the pairs, with the examples counted from its own first.
        count = meshes.size_of(axes.mesh, axes.rows)
        firsts = jnp.arange(count, dtype=jnp.int32)[:, None] * (inputs[0].shape[0] // count)
        examples = excluded.examples[None] - firsts
        excluded = Pairs(examples, jnp.broadcast_to(excluded.classes, examples.shape))
    best, found = _on_shares(axes, local, layer, inputs, excluded)
    return best, found if excluded is None else jnp.where(best == -jnp.inf, -1, found)


def _axes(layer: Layer, inputs: Inputs) -> shares.Axes | None:
    batch = inputs[0] if inputs[0].ndim > 1 else None
    # Sharded rows count too, or the weights' gradient would be all-reduced for every block.
    rows = batch if batch is not None and meshes.row_axes(batch) else None
    axes = shares.find((layer.weights, rows), 0, batch)
    if axes is None or all(shares.divides(weight, 0, axes.parts) for weight in layer.weights):
        return axes
    return axes._replace(tensor=())


def _on_shares(
    axes: shares.Axes | None, function: Callable[..., PyTree], layer: Layer, *rows: PyTree
) -> PyTree:
    if axes is None:
        return function(_Share(layer, ()), *rows)
    return shares.run(
        axes, lambda own, *rows: function(_Share(own, axes.tensor), *rows), layer, *rows
    )
