"""Takes rows or columns of a weight matrix of any type, or turns it into an array."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import hardware
from seqkit._base.arrays import PyTree, is_half, is_weight_type, take, take_with_repeats, wide
from seqkit.ops.matmul import custom
from seqkit.ops.matmul.lora import Adapter, LoRA
from seqkit.ops.matmul.quantized import Quantized, stored_rows


def has_weight_types(tree: PyTree) -> bool:
    return any(map(is_weight_type, jax.tree.leaves(tree, is_leaf=is_weight_type)))


def as_arrays(tree: PyTree) -> PyTree:
    """The tree with an array in place of every other type of weight."""
    if not has_weight_types(tree):
        return tree
    return jax.tree.map(_as_array, tree, is_leaf=is_weight_type)


def _as_array(weights: Any) -> Array:
    if isinstance(weights, Quantized):
        rows = stored_rows(weights, weights.dtype)
        return rows if weights.axis else rows.mT
    if isinstance(weights, LoRA):
        return _updated(_as_array(weights.base), weights.adapter.a, weights.adapter)
    return custom.as_array(weights) if is_weight_type(weights) else weights


def _updated(rows: Array, a: Array, adapter: Adapter) -> Array:
    """Adds the adapter's update to some rows of the base, given the same rows of ``a``."""
    dtype = wide(rows.dtype)
    update = jnp.matmul(a.astype(dtype), adapter.b.astype(dtype), precision="highest")
    return (rows.astype(dtype) + adapter.scale * update).astype(rows.dtype)


def take_rows(weights: Any, index: Array) -> Array:
    """``weights[index]`` as an array, with zeros where the index is negative or too large."""
    if (
        not index.ndim
        and hardware.on_cpu()
        and any(is_half(a.dtype) for a in jax.tree.leaves(weights))
    ):
        # Otherwise XLA converts the whole table to float32, ahead of a decoding loop.
        weights, index = jax.lax.optimization_barrier((weights, index))
    if isinstance(weights, Quantized) and weights.axis:
        return stored_rows(take(weights, index), weights.dtype)
    if isinstance(weights, LoRA):
        a = take_rows(weights.adapter.a, index)
        return _updated(take_rows(weights.base, index), a, weights.adapter)
    if is_weight_type(weights) and custom.has_few_rows(weights, index):
        return custom.take_rows(weights, index)
    return (take_with_repeats if index.ndim else take)(_as_array(weights), index)


def split_columns(weights: Any, at: Sequence[int]) -> list[Any]:
    """The weights ``[inputs, outputs]`` as narrower ones, with a new one at each column ``at``."""
    if isinstance(weights, Quantized) and not weights.axis:
        pairs = zip(jnp.split(weights.values, at), jnp.split(weights.scales, at), strict=True)
        return [dataclasses.replace(weights, values=v, scales=s) for v, s in pairs]
    if isinstance(weights, LoRA):
        adapter = weights.adapter
        pairs = zip(split_columns(weights.base, at), split_columns(adapter.b, at), strict=True)
        return [LoRA(base, dataclasses.replace(adapter, b=b)) for base, b in pairs]
    return jnp.split(_as_array(weights), at, axis=1)


def row_blocks(tree: PyTree, first: int, size: int) -> tuple[PyTree, PyTree]:
    """The ``first`` rows of each weight, and the others stacked in blocks ``[blocks, size, ...]``.

    An output head scans over the blocks, so that it never holds the logits of all classes at once.
    """

    def leading(weights: Any) -> Any:
        return _map_rows(lambda a: a[:first], lambda b: b, weights)

    def blocks(weights: Any) -> Any:
        count = (weights.shape[0] - first) // size
        return _map_rows(
            lambda a: a[first:].reshape(count, size, *a.shape[1:]),
            lambda b: jnp.broadcast_to(b, (count, *b.shape)),
            weights,
        )

    return (
        jax.tree.map(leading, tree, is_leaf=is_weight_type),
        jax.tree.map(blocks, tree, is_leaf=is_weight_type),
    )


def _map_rows(
    rows: Callable[[Array], Array], shared: Callable[[Array], Array], weights: Any
) -> Any:
    """Applies ``rows`` to the arrays that have a row for each of the matrix's, else ``shared``."""
    if isinstance(weights, Quantized) and weights.axis:
        return jax.tree.map(rows, weights)
    if isinstance(weights, LoRA):
        old = weights.adapter
        adapter = Adapter(rows(old.a), shared(old.b), old.scale)
        return LoRA(_map_rows(rows, shared, weights.base), adapter)
    return rows(_as_array(weights))
