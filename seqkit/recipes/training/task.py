"""The interface between a recipe and the training loop, the optimiser, and the training step."""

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
"""Results by name, in a form that JSON can store."""


class Tally(NamedTuple):
    """What a model reports for one batch, or one device's shard of it."""

    total: Array
    """A loss or a score, summed over the predictions."""
    predictions: Array
    tokens: Array
    counts: Array | None = None
    """Any other counts to sum over batches, such as those for span F1."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and its evaluation metric.

    Attributes:
        loss: ``(params, carry, batch, key) -> (Tally, carry)``.
        score: ``(params, carry, batch) -> (Tally, carry)``, for the dev and test sets.
        batches: ``(split, seed, **sharding)`` returns an epoch of "train", "dev" or "test".
            ``sharding`` is ``Devices.shares``.
        metric: The name of the result that selects the best epoch.
        results: Turns the mean score and the summed counts into named results. By default, the mean
            score is the metric.
        higher_is_better: Whether a higher metric is better.
        carry: The initial state for an epoch. It is passed from batch to batch, with no gradient.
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
    """The trained model and metrics that ``sk.recipes.train`` returns.

    Attributes:
        model: The model, with the weights of the epoch that did best on the dev set.
        metrics: The test and dev results and the history, as in ``metrics.json``.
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
    """AdamW with gradient clipping, a short warm-up, and linear decay to zero.

    Weight decay applies only to matrices, since a bias may hold log-probabilities, which must not
    be pulled towards zero.
    """
    warmup_steps = max(1, min(steps // 20, 200))
    rise = optax.linear_schedule(rate / warmup_steps, rate, warmup_steps)
    schedule = optax.join_schedules([rise, optax.linear_schedule(rate, 0, steps)], [warmup_steps])
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    update = optax.adamw(schedule, weight_decay=weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def training_step(
    task: Task, optimizer: optax.GradientTransformation, devices: Devices
) -> jax.stages.Wrapped:
    """Compiles ``(state, (carry, batch)) -> ((state, tally), carry)``.

    Devices communicate once a step, to sum their gradients and tallies. Dividing after that sum
    makes the loss the mean over all predictions, however unevenly they are spread over devices.
    """

    def total(params: PyTree, *arguments: PyTree) -> tuple[Array, PyTree]:
        tally, carry = task.loss(params, *arguments)
        return tally.total, (tally, carry)

    gradient = jax.value_and_grad(total, has_aux=True)
    if task.sparse is not None:
        gradient = sparse_value_and_grad(total, sparse=task.sparse, has_aux=True)
        optimizer = lazy(optimizer)

    def training_step(state: PyTree, per_device: PyTree) -> PyTree:
        params, opt_state, key = state
        key, step_key = jax.random.split(key)
        (_, (tally, carry)), grads = gradient(params, *per_device, step_key)
        grads, tally = devices.summed((grads, tally))
        count = jnp.maximum(tally.predictions, 1)
        grads = jax.tree.map(lambda g: g / count.astype(g.dtype) if is_floating(g) else g, grads)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return ((apply_updates(params, updates), opt_state, key), tally), carry

    return devices.compile(training_step, donate_argnums=0)
