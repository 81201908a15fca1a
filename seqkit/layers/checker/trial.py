"""The batches that ``check_layer`` runs a layer on, and the comparison of its results."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import (
    PyTree,
    flatten,
    invalid_marker,
    is_floating,
    is_half,
    select,
    widen,
)
from seqkit._base.primitive import merge, pick
from seqkit.layers.checker.forms import Form, Inputs
from seqkit.layers.protocol import Layer
from seqkit.ragged import Ragged, require_ragged


class Results(NamedTuple):
    """Per-step arrays are ``[sequences, time, ...]``, so that any two layouts can be compared."""

    outputs: PyTree
    final_states: PyTree
    input_gradients: PyTree
    context_gradients: PyTree
    weight_gradients: PyTree


class _Sequences:
    """Five sequences, in layouts that share a shape, so that each form is compiled once."""

    def __init__(self, name: str, x: Ragged, order: list[int]) -> None:
        require_ragged(name, x)
        if not x.mask.any():
            raise ValueError(
                f"{name} has no steps. Pass a batch with a sequence that the layer can take."
            )
        longest = max(int(x.lengths.max()), 6)
        self.lengths = np.array([longest // 2 + 1, longest, 0, 1, 2])[order]
        self.time = int(self.lengths.sum()) + 1
        self.real = np.arange(self.time)[None] < self.lengths[:, None]
        steps = jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(x.mask)], x.values)
        picks = np.random.default_rng(0).integers(int(x.mask.sum()), size=self.real.shape)
        self.steps = jax.tree.map(lambda leaf: leaf[picks], steps)

    def batch(self, layout: str, *, only: int | None = None, junk: bool = False) -> Ragged:
        """With ``only``, all other sequences are empty. ``junk`` fills the padding with NaN."""
        rows, starts = np.arange(5), np.zeros(5, int)
        if layout == "left-padded":
            starts = self.time - self.lengths
        if layout == "packed":
            rows, starts = np.full(5, 1), np.cumsum(self.lengths) - self.lengths
        ids = np.full(self.real.shape, -1, np.int32)
        for i in range(5) if only is None else [only]:
            ids[rows[i], starts[i] : starts[i] + self.lengths[i]] = i
        x = Ragged(None, jnp.asarray(ids), jnp.ones(5, bool))

        def placed(leaf: np.ndarray) -> np.ndarray:
            filler = np.full_like(leaf, invalid_marker(leaf.dtype) if junk else 0)
            filler[ids >= 0] = leaf[ids, np.asarray(x.positions)][ids >= 0]
            return filler

        return x.with_values(jax.tree.map(placed, self.steps))


class Trial:
    """Runs a layer on the five sequences, and compares the results."""

    def __init__(
        self, layer: Layer, x: Ragged, context: Ragged | None, tolerance: float | None
    ) -> None:
        self.layer, self.x = layer, _Sequences("x", x, [0, 1, 2, 3, 4])
        # The first sequence has an empty context, and the empty sequence has a context.
        self.context = None if context is None else _Sequences("context", context, [2, 1, 4, 0, 3])
        arrays = [a for a in jax.tree.leaves((layer, x, context)) if hasattr(a, "dtype")]
        half = any(is_half(a.dtype) for a in arrays)
        self.tolerance = tolerance if tolerance is not None else 0.05 if half else 2e-4
        self._compiled = functools.cache(lambda form: jax.jit(functools.partial(self._run, form)))

    def batch(self, layout: str, **options: Any) -> Inputs:
        """The context takes another layout than the inputs, so that the two share no rows."""
        apart = {"padded": "packed", "packed": "left-padded", "left-padded": "padded"}[layout]
        context = None if self.context is None else self.context.batch(apart, **options)
        return Inputs(self.x.batch(layout, **options), context)

    def run(self, form: Form, inputs: Inputs, *more: PyTree) -> Results:
        results, at_padding = jax.device_get(self._compiled(form)(inputs, *more))
        if any(np.any(leaf != 0) for leaf in jax.tree.leaves(at_padding)):
            raise AssertionError("Padding is inert: but the outputs there are not zero.")
        return results

    def _run(self, form: Form, inputs: Inputs, *more: PyTree) -> tuple[Results, PyTree]:
        x, context = inputs
        memory = None if context is None else context.values
        leaves, structure = flatten((self.layer, x.values, memory))
        floats = [hasattr(leaf, "dtype") and is_floating(leaf) for leaf in leaves]

        def loss(varied: list[Array]) -> tuple[Array, PyTree]:
            layer, values, memory = structure.unflatten(merge(floats, varied, leaves))
            memory = None if context is None else context.with_values(memory)
            state, y = form(layer, Inputs(x.with_values(values), memory), *more)
            return _score(_by_sequence(x, y)), (state, y)

        grads, (state, y) = jax.grad(loss, has_aux=True)(list(pick(floats, leaves)))
        d_layer, d_values, d_memory = structure.unflatten(merge(floats, grads))
        d_inputs = _by_sequence(x, d_values), _by_sequence(context, d_memory)
        return Results(_by_sequence(x, y), state, *d_inputs, d_layer), select(~x.mask, y)

    def expect(self, promise: str, case: str, got: Results, want: Results) -> None:
        """Compares every field that ``want`` has."""
        for field, ours, theirs in zip(Results._fields, got, want, strict=True):
            wanted = [np.asarray(a).astype(np.complex128) for a in jax.tree.leaves(theirs)]
            # A gradient that should be zero still has rounding errors on the scale of the others.
            floor = 0.01 * max((np.abs(a).max(initial=0) for a in wanted), default=0)
            floor *= field == "weight_gradients"
            pairs = zip(jax.tree.leaves_with_path(ours), wanted, strict=True) if wanted else []
            for (path, leaf), twin in pairs:
                where = f"the {field.replace('_', ' ')}{jax.tree_util.keystr(path)}"
                if leaf.shape != twin.shape:
                    raise AssertionError(f"{promise}: but {case}, {where} have another shape.")
                error = np.abs(leaf.astype(np.complex128) - twin).max(initial=0)
                scale = max(np.abs(twin).max(initial=0), floor)
                if not error <= self.tolerance * scale:
                    raise AssertionError(
                        f"{promise}: but {case}, {where} are off by {error:.2g} in {scale:.2g}."
                    )


def _by_sequence(like: Ragged | None, values: PyTree) -> PyTree:
    if like is None or not jax.tree.leaves(values):
        return None
    return like.with_values(values).to_padded(like.segment_ids.shape[1])[0]


def _score(tree: PyTree) -> Array:
    """A scalar loss that gives each number a different weight, so that errors do not cancel."""
    floats = [widen(leaf).real.ravel() for leaf in jax.tree.leaves(tree) if is_floating(leaf)]
    return sum(
        ((a * np.cos(np.arange(a.size)).astype(a.dtype)).sum() for a in floats), jnp.asarray(0.0)
    )
