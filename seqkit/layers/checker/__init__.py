"""``check_layer``: tests a layer against the promises of the ``Layer`` protocol."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import PyTree, is_floating, mark_invalid, select, widen
from seqkit.layers.checker import forms
from seqkit.layers.checker.forms import Inputs
from seqkit.layers.checker.trial import Results, Trial
from seqkit.layers.combinators import Sequential, require_layer, require_reader
from seqkit.layers.protocol import Layer, looks_ahead
from seqkit.layers.stacked import StackedRNN
from seqkit.ragged import Ragged


def check_layer(
    layer: Layer, x: Ragged, *, tolerance: float | None = None, context: Ragged | None = None
) -> None:
    """Tests a layer against the ``Layer`` protocol, in values and gradients.

    It builds padded, left-padded and packed batches from the steps of ``x``. Each sequence must get
    the results that it gets alone, even with NaN in the padding or in a neighbouring sequence.
    Running in pieces or step by step must match one whole call, with ``reset`` and ``done`` too.

    No output may depend on a later step, unless the layer has ``looks_ahead = True``. Such a layer
    must refuse ``step`` and ``initial_state`` instead, with a ``ValueError``. It may refuse flags
    too, and otherwise must treat each episode as a sequence.

    Pass a layer whose state decays slowly. A newly initialised layer may forget so fast that a leak
    between sequences does not show.

    Args:
        layer: The layer. It is compiled a few times.
        x: Inputs that it can take. Only its steps and its longest length are used.
        tolerance: The error to allow, relative to an array's largest entry. By default 2e-4, or
            0.05 in half precision.
        context: A context that the layer can take, if it reads one. It is laid out apart from the
            inputs, and one is empty. Later pieces and steps must find it in the state.

    Raises:
        AssertionError: If a promise is broken. The message names the promise and the array.

    Examples:
        >>> sk.check_layer(sk.Stepwise(jnp.tanh), sk.pack([[1.0, 2.0, 3.0]]))
    """
    require_layer("layer", layer)
    if context is not None:
        require_reader(layer)
    with jax.default_matmul_precision("highest"):
        trial = Trial(layer, x, context, tolerance)
        _check_layouts(trial)
        if looks_ahead(layer):
            _check_refusals(trial)
            _check_episodes(trial)
        else:
            _check_causality(trial)
            _check_streaming(trial)


def _check_layouts(trial: Trial) -> None:
    alone = [trial.run(forms.whole, trial.batch("padded", only=i)) for i in range(5)]
    singles = [_of(results, i) for i, results in enumerate(alone)]
    want = jax.tree.map(lambda *leaves: np.stack(leaves), *singles)
    summed = jax.tree.map(lambda *leaves: sum(map(widen, leaves)), *(r[-1] for r in alone))
    want = want._replace(weight_gradients=summed)
    for layout in ("padded", "left-padded", "packed"):
        got = trial.run(forms.whole, trial.batch(layout))
        trial.expect("Layout does not matter", f"{layout} and not alone", got, want)
        got = trial.run(forms.whole, trial.batch(layout, junk=True))
        trial.expect("Padding is inert", f"{layout} with NaN there", got, want)

    def with_nan(x: Ragged) -> Ragged:
        def marked(leaf: Array) -> Array:
            return mark_invalid(x.segment_ids == 1, leaf) if is_floating(leaf) else leaf

        return x.with_values(jax.tree.map(marked, x.values))

    inputs = jax.tree.map(with_nan, trial.batch("packed"), is_leaf=lambda x: isinstance(x, Ragged))
    got, others = trial.run(forms.whole, inputs), np.array([0, 2, 3, 4])
    trial.expect("Sequences are isolated", "beside a NaN", _of(got, others), _of(want, others))


def _check_causality(trial: Trial) -> None:
    """The beginning of a sequence gets the same outputs without the rest of it."""
    inputs = trial.batch("padded")
    whole = trial.run(forms.whole, inputs).outputs
    for count in (1, trial.x.lengths[1] - 1):
        early = jnp.broadcast_to(np.arange(trial.x.time) < count, trial.x.real.shape)
        x = inputs.x
        x = Ragged(x.values, jnp.where(early, x.segment_ids, -1), x.segment_mask)
        want = Results(select(early, whole), None, None, None, None)
        promise = "No output depends on a later step, unless the layer has looks_ahead = True"
        trial.expect(promise, "cut short", trial.run(forms.whole, inputs._replace(x=x)), want)


def _check_streaming(trial: Trial) -> None:
    packed, padded = trial.batch("packed"), trial.batch("padded")
    real, time = trial.x.real, trial.x.time
    zero = trial.layer.zero_state(5, dtype=_float_dtype(trial.x.steps), max_length=time)
    agree, never = "Whole, in pieces and step by step agree", np.zeros_like(real)
    whole = trial.run(forms.from_state, packed, zero)
    stateless = trial.run(forms.whole, packed)._replace(final_states=None)
    trial.expect(agree, "from zero_state and not from None", whole, stateless)
    trial.expect(agree, "in pieces", trial.run(forms.in_pieces, packed, zero), whole)
    trial.expect(agree, "by steps", trial.run(forms.by_steps, padded, zero, never, never), whole)

    # Flags fall on first steps, on last steps and side by side.
    marks = np.isin(np.arange(time), (0, 3, 4, trial.x.lengths[1] - 1))[None] & real
    marks[0, 0] = False
    flags = padded.x.with_values(marks)
    for name, each in (("reset", (marks, never)), ("done", (never, marks))):
        got = trial.run(forms.from_state, packed, zero, {name: flags})
        want = trial.run(forms.by_steps, padded, zero, *each)
        trial.expect("A flag starts an episode afresh", f"with {name}", got, want)


def _check_refusals(trial: Trial) -> None:
    layer, inputs = trial.layer, trial.batch("padded")
    state = trial.run(forms.whole, inputs).final_states
    first = jax.tree.map(lambda a: a[0], state), jax.tree.map(lambda a: a[0, 0], trial.x.steps)
    promise = "A layer that looks ahead cannot stream"
    if not _is_refused(lambda: layer.step(*first)):
        raise AssertionError(f"{promise}: but its step raises no ValueError.")
    given = () if state is None else state
    if _refuses_state(layer) and not _is_refused(lambda: forms.from_state(layer, inputs, given)):
        raise AssertionError(f"{promise}: but an initial_state raises no ValueError.")


def _is_refused(call: Callable[[], PyTree]) -> bool:
    try:
        jax.eval_shape(call)
    except ValueError:
        return True
    return False


def _refuses_state(layer: Layer) -> bool:
    """A bidirectional RNN does take an ``initial_state``: where each of its directions starts."""
    if isinstance(layer, Sequential):
        return any(map(_refuses_state, layer.layers))
    return looks_ahead(layer) and not isinstance(layer, StackedRNN)


def _check_episodes(trial: Trial) -> None:
    """The packed sequences, made into episodes of one sequence, keep their results."""
    x, context = trial.batch("packed")
    if context is not None:  # Episodes share a context, so each sequence gets the same one.
        values, lengths = context.to_padded(context.segment_ids.shape[1])
        same = np.ones(5, int)
        context = Ragged.from_padded(jax.tree.map(lambda a: a[same], values), lengths[same])
    inputs = Inputs(x, context)
    want = trial.run(forms.whole, inputs)._replace(final_states=None, context_gradients=None)
    last = x.lengths[x.segment_ids] - 1
    for name, position in (("reset", 0), ("done", last)):
        flags = {name: x.mask & (x.positions == position)}
        if not _is_refused(functools.partial(forms.as_episodes, trial.layer, inputs, flags)):
            got = trial.run(forms.as_episodes, inputs, flags)
            trial.expect("A flag starts an episode afresh", f"with {name}", got, want)


def _of(results: Results, index: int | np.ndarray) -> Results:
    """The results of the sequences at ``index``. Weight gradients belong to no one sequence."""
    return jax.tree.map(lambda leaf: leaf[index], results._replace(weight_gradients=None))


def _float_dtype(tree: PyTree) -> np.dtype | None:
    return next((leaf.dtype for leaf in jax.tree.leaves(tree) if is_floating(leaf)), None)
