"""What a recipe tells the training loop, its optimiser, and one step of training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from seqkit._base.arrays import PyTree, is_floating
from seqkit.optim.gradients import sparse_value_and_grad
from seqkit.optim.lazy import lazy
from seqkit.optim.rows import apply_updates
from seqkit.packing.batching import Epoch
from seqkit.recipes.training.devices import Devices

Metrics: TypeAlias = dict[str, Any]
"""Results by name, as JSON holds them."""


class Tally(NamedTuple):
    """What a model reports for one batch, or one device's shard of it."""

    total: Array
    """A loss or a score, summed over the predictions."""
    predictions: Array
    tokens: Array
    counts: Array | None = None
    """Anything else that the results need summed."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and how to judge it.

    Attributes:
        loss: ``(params, carry, batch, key) -> (Tally, carry)``.
        score: ``(params, carry, batch) -> (Tally, carry)``, for the dev and test sets.
        batches: ``(split, seed, **shares)``: an epoch of "train", "dev" or "test".
        metric: The name of the result that picks the epoch.
        results: Turns the mean score and the summed counts into results by name. By default, the
            mean is the metric.
        higher_is_better: Which way the result improves.
        carry: Handed to the first batch of an epoch, and then on with no gradient.
        sparse: Which parameters get sparse gradients, as in ``sk.sparse_value_and_grad``.
    """

    loss: Callable[[PyTree, PyTree, PyTree, Array], tuple[Tally, PyTree]]
    score: Callable[[PyTree, PyTree, PyTree], tuple[Tally, PyTree]]
    batches: Callable[..., Epoch[PyTree]]
    metric: str
    results: Callable[[float, np.ndarray], Metrics] | None = None
    higher_is_better: bool = True
    carry: PyTree = None
    sparse: PyTree = None


@dataclasses.dataclass(frozen=True)
class Result:
    """What a recipe returns.

    Attributes:
        model: Ready to predict, with the weights of the epoch that did best on the dev set.
        metrics: What ``metrics.json`` holds: the test and dev results, and the history.
    """

    model: Any
    metrics: Metrics

    @property
    def params(self) -> PyTree:
        """The model's weights."""
        return self.model.params

    @property
    def history(self) -> list[Metrics]:
        """For each epoch: its number, loss, dev result and tokens a second."""
        return self.metrics["history"]

    def __repr__(self) -> str:
        scores = (f"{k}={v:.4g}" for k, v in self.metrics.items() if isinstance(v, int | float))
        return f"Result({', '.join(scores)})"


def adam(rate: float, steps: int, *, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """AdamW on clipped gradients, with a short warm-up and then a linear fall to zero.

    Only matrices decay. A bias that holds log-probabilities must not be pulled towards zero.
    """
    warm = max(1, min(steps // 20, 200))
    rise = optax.linear_schedule(rate / warm, rate, warm)
    schedule = optax.join_schedules([rise, optax.linear_schedule(rate, 0, steps)], [warm])
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    update = optax.adamw(schedule, weight_decay=weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def training_step(
    task: Task, optimizer: optax.GradientTransformation, devices: Devices
) -> jax.stages.Wrapped:
    """Compiles ``(state, (carry, batch)) -> ((state, tally), carry)``.

    The devices exchange one thing: the sums of their gradients and tallies. Dividing only then
    makes the loss the mean over all real predictions, however unevenly they fall.
    """

    def total(params: PyTree, *arguments: PyTree) -> tuple[Array, PyTree]:
        tally, carry = task.loss(params, *arguments)
        return tally.total, (tally, carry)

    gradient = jax.value_and_grad(total, has_aux=True)
    if task.sparse is not None:
        gradient = sparse_value_and_grad(total, sparse=task.sparse, has_aux=True)
        optimizer = lazy(optimizer)

    def training_step(state: PyTree, own: PyTree) -> PyTree:
        params, moments, key = state
        key, drawn = jax.random.split(key)
        (_, (tally, carry)), grads = gradient(params, *own, drawn)
        grads, tally = devices.summed((grads, tally))
        count = jnp.maximum(tally.predictions, 1)
        grads = jax.tree.map(lambda g: g / count.astype(g.dtype) if is_floating(g) else g, grads)
        updates, moments = optimizer.update(grads, moments, params)
        return ((apply_updates(params, updates), moments, key), tally), carry

    return devices.compile(training_step, donate_argnums=0)
