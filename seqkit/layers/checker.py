"""``check_layer``: tests a layer against the promises of the ``Layer`` protocol."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import (
    PyTree,
    flatten,
    invalid_marker,
    is_floating,
    is_half,
    mark_invalid,
    select,
    widen,
)
from seqkit._base.primitive import merge, pick
from seqkit.layers.combinators import require_layer
from seqkit.layers.protocol import Layer
from seqkit.ops.restructure import slice
from seqkit.ragged import Ragged, require_ragged

_Form = Callable[..., tuple[PyTree, PyTree]]
"""A way to run a layer: ``(layer, x, *more) -> (final states, the outputs' values)``."""


class _Results(NamedTuple):
    """Per-step arrays are ``[sequences, time, ...]``, so that any two layouts can be compared."""

    outputs: PyTree
    final_states: PyTree
    input_gradients: PyTree
    weight_gradients: PyTree


def check_layer(layer: Layer, x: Ragged, *, tolerance: float | None = None) -> None:
    """Tests a layer against the ``Layer`` protocol, in values and gradients.

    It builds padded, left-padded and packed batches from the steps of ``x``. Each sequence must get
    the results that it gets alone, even with NaN in the padding or in a neighbouring sequence.
    Running in pieces or step by step must match one whole call, with ``reset`` and ``done`` too.

    Pass a layer whose state decays slowly. A newly initialised layer may forget so fast that a leak
    between sequences does not show.

    Args:
        layer: The layer. It is compiled a few times.
        x: Inputs that it can take. Only its steps and its longest length are used.
        tolerance: The error to allow, relative to an array's largest entry. By default 2e-4, or
            0.05 in half precision.

    Raises:
        AssertionError: If a promise is broken. The message names the promise and the array.

    Examples:
        >>> sk.check_layer(sk.Stepwise(jnp.tanh), sk.pack([[1.0, 2.0, 3.0]]))
    """
    require_layer("layer", layer)
    require_ragged("x", x)
    if not x.mask.any():
        raise ValueError("x has no steps. Pass a batch with a sequence that the layer can take.")
    with jax.default_matmul_precision("highest"):
        trial = _Trial(layer, x, tolerance)
        _check_layouts(trial)
        _check_streaming(trial)


class _Trial:
    """Five sequences, in layouts that share a shape, so that each form is compiled once."""

    def __init__(self, layer: Layer, x: Ragged, tolerance: float | None) -> None:
        longest = max(int(x.lengths.max()), 6)
        self.lengths = np.array([longest // 2 + 1, longest, 0, 1, 2])
        self.time, self.layer = int(self.lengths.sum()) + 1, layer
        self.real = np.arange(self.time)[None] < self.lengths[:, None]
        steps = jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(x.mask)], x.values)
        picks = np.random.default_rng(0).integers(int(x.mask.sum()), size=self.real.shape)
        self.steps = jax.tree.map(lambda leaf: leaf[picks], steps)
        half = any(is_half(a.dtype) for a in jax.tree.leaves((layer, x)) if hasattr(a, "dtype"))
        self.tolerance = tolerance if tolerance is not None else 0.05 if half else 2e-4
        self.zero = layer.zero_state(5, dtype=_float_dtype(steps), max_length=self.time)
        self._compiled = functools.cache(lambda form: jax.jit(functools.partial(self._run, form)))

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

    def run(self, form: _Form, x: Ragged, *more: PyTree) -> _Results:
        results, at_padding = jax.device_get(self._compiled(form)(x, *more))
        if any(np.any(leaf != 0) for leaf in jax.tree.leaves(at_padding)):
            raise AssertionError("Padding is inert: but the outputs there are not zero.")
        return results

    def _run(self, form: _Form, x: Ragged, *more: PyTree) -> tuple[_Results, PyTree]:
        leaves, structure = flatten((self.layer, x.values))
        floats = [hasattr(leaf, "dtype") and is_floating(leaf) for leaf in leaves]

        def by_sequence(values: PyTree) -> PyTree:
            return (
                x.with_values(values).to_padded(self.time)[0] if jax.tree.leaves(values) else None
            )

        def loss(varied: list[Array]) -> tuple[Array, PyTree]:
            layer, values = structure.unflatten(merge(floats, varied, leaves))
            state, y = form(layer, x.with_values(values), *more)
            return _score(by_sequence(y)), (state, y)

        grads, (state, y) = jax.grad(loss, has_aux=True)(list(pick(floats, leaves)))
        d_layer, d_values = structure.unflatten(merge(floats, grads))
        results = _Results(by_sequence(y), state, by_sequence(d_values), d_layer)
        return results, select(~x.mask, y)

    def expect(self, promise: str, case: str, got: _Results, want: _Results) -> None:
        """Compares every field that ``want`` has."""
        for field, ours, theirs in zip(_Results._fields, got, want, strict=True):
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


def _check_layouts(trial: _Trial) -> None:
    alone = [trial.run(_whole, trial.batch("padded", only=i)) for i in range(5)]
    singles = [_of(results, i) for i, results in enumerate(alone)]
    want = jax.tree.map(lambda *leaves: np.stack(leaves), *singles)
    summed = jax.tree.map(lambda *leaves: sum(map(widen, leaves)), *(r[-1] for r in alone))
    want = want._replace(weight_gradients=summed)
    for layout in ("padded", "left-padded", "packed"):
        got = trial.run(_whole, trial.batch(layout))
        trial.expect("Layout does not matter", f"{layout} and not alone", got, want)
        got = trial.run(_whole, trial.batch(layout, junk=True))
        trial.expect("Padding is inert", f"{layout} with NaN there", got, want)

    packed = trial.batch("packed")
    with_nan = jax.tree.map(
        lambda a: mark_invalid(packed.segment_ids == 1, a) if is_floating(a) else a, packed.values
    )
    got, others = trial.run(_whole, packed.with_values(with_nan)), np.array([0, 2, 3, 4])
    trial.expect("Sequences are isolated", "beside a NaN", _of(got, others), _of(want, others))


def _check_streaming(trial: _Trial) -> None:
    x, zero, never = trial.batch("packed"), trial.zero, np.zeros_like(trial.real)
    agree = "Whole, in pieces and step by step agree"
    whole = trial.run(_from_state, x, zero)
    stateless = trial.run(_whole, x)._replace(final_states=None)
    trial.expect(agree, "from zero_state and not from None", whole, stateless)
    trial.expect(agree, "in pieces", trial.run(_in_pieces, x, zero), whole)
    padded = trial.batch("padded")
    trial.expect(agree, "by steps", trial.run(_by_steps, padded, zero, never, never), whole)

    # Flags fall on first steps, on last steps and side by side.
    marks = np.isin(np.arange(trial.time), (0, 3, 4, trial.lengths[1] - 1))[None] & trial.real
    marks[0, 0] = False
    flags = padded.with_values(marks)
    for name, each in (("reset", (marks, never)), ("done", (never, marks))):
        got = trial.run(_from_state, x, zero, {name: flags})
        want = trial.run(_by_steps, padded, zero, *each)
        trial.expect("A flag starts an episode afresh", f"with {name}", got, want)


def _whole(layer: Layer, x: Ragged) -> tuple[PyTree, PyTree]:
    return _from_state(layer, x, None)


def _from_state(
    layer: Layer, x: Ragged, state: PyTree, flags: dict[str, Any] | None = None
) -> tuple[PyTree, PyTree]:
    result = layer(x, initial_state=state, **(flags or {}))
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Ragged):
        raise AssertionError("A layer returns (state, Ragged): but this one does not.")
    return result[0], result[1].values


def _in_pieces(layer: Layer, x: Ragged, state: PyTree) -> tuple[PyTree, PyTree]:
    """Two of the sequences end with their first piece, so their second is empty."""
    cut = jnp.minimum(x.lengths, jnp.array([1, 4, 0, 1, 2], jnp.int32))
    first, second = slice(x, 0, cut), slice(x, cut)
    state, early = _from_state(layer, first, state)
    state, late = _from_state(layer, second, state)
    return state, select(first.mask, early, late)


def _by_steps(
    layer: Layer, x: Ragged, zero: PyTree, reset: Array, done: Array
) -> tuple[PyTree, PyTree]:
    """For a right-padded batch. At padding, a step runs on a real input and is discarded."""
    step = jax.vmap(layer.step)
    spare = jax.tree.map(lambda leaf: lax.stop_gradient(leaf[jnp.ones(5, int), 0]), x.values)
    after, _ = jax.eval_shape(step, zero, spare)
    zero = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), zero, after)

    def advance(state: PyTree, now: tuple[PyTree, Array, Array, Array]) -> tuple[PyTree, PyTree]:
        values, real, reset, done = now
        after, y = step(select(reset, zero, state), select(real, values, spare))
        return select(done, zero, select(real, after, state)), select(real, y)

    transposed = functools.partial(jax.tree.map, lambda leaf: leaf.swapaxes(0, 1))
    state, y = lax.scan(advance, zero, transposed((x.values, x.mask, reset, done)))
    return state, transposed(y)


def _of(results: _Results, index: int | np.ndarray) -> _Results:
    """The results of the sequences at ``index``. Weight gradients belong to no one sequence."""
    return jax.tree.map(lambda leaf: leaf[index], results._replace(weight_gradients=None))


def _score(tree: PyTree) -> Array:
    """A scalar loss that gives each number a different weight, so that errors do not cancel."""
    floats = [widen(leaf).real.ravel() for leaf in jax.tree.leaves(tree) if is_floating(leaf)]
    return sum(
        ((a * np.cos(np.arange(a.size)).astype(a.dtype)).sum() for a in floats), jnp.asarray(0.0)
    )


def _float_dtype(tree: PyTree) -> np.dtype | None:
    return next((leaf.dtype for leaf in jax.tree.leaves(tree) if is_floating(leaf)), None)
