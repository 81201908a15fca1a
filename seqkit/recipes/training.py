"""The training loop that every recipe shares."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from seqkit._arrays import PyTree
from seqkit.batching import Epoch
from seqkit.recipes import report
from seqkit.recipes.devices import AXIS, Devices
from seqkit.recipes.meter import Meter
from seqkit.recipes.options import RunOptions

_TRACED_STEPS = 3


class Tally(NamedTuple):
    """What a model reports for one batch, or one device's shard of it."""

    total: Array
    """A loss or a score, summed over the predictions."""
    predictions: Array
    tokens: Array


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and how to judge it.

    Attributes:
        loss: ``(params, carry, batch, key) -> (Tally, carry)``.
        score: ``(params, carry, batch) -> (Tally, carry)``, for the dev and test sets.
        batches: ``(split, seed, **shares)``: an epoch of "train", "dev" or "test".
        metric: The name of the result.
        from_mean: Turns the mean score into that result.
        higher_is_better: Which way the result improves.
        carry: Handed to the first batch of an epoch, and then on with no gradient.
    """

    loss: Callable[[PyTree, PyTree, Any, Array], tuple[Tally, PyTree]]
    score: Callable[[PyTree, PyTree, Any], tuple[Tally, PyTree]]
    batches: Callable[..., Epoch[Any]]
    metric: str
    from_mean: Callable[[float], float] = float
    higher_is_better: bool = True
    carry: PyTree = None


class Result(NamedTuple):
    """The parameters of the epoch that did best on the dev set, and what ``metrics.json`` holds."""

    params: PyTree
    metrics: dict[str, Any]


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


def fit(
    task: Task,
    params: PyTree,
    optimizer: optax.GradientTransformation,
    epochs: int,
    options: RunOptions,
) -> Result:
    """Trains on every device, keeps the epoch with the best dev result, and tests that one."""
    loop = _Loop(task, optimizer, options)
    state = loop.devices.replicate(
        (params, optimizer.init(params), jax.random.PRNGKey(options.seed))
    )
    history: list[dict[str, Any]] = []
    dev, sign = f"dev_{task.metric}", 1 if task.higher_is_better else -1
    for epoch in range(1, epochs + 1):
        state, record = loop.train(state, epoch, f"epoch {epoch}/{epochs}")
        record[dev] = loop.evaluate(state[0], "dev")
        report.log(
            options,
            f"epoch {epoch}/{epochs}: loss {record['loss']:.4f}, dev {task.metric} "
            f"{record[dev]:.4f}, {record['tokens_per_second']:,.0f} tokens/s",
        )
        if all(sign * record[dev] >= sign * earlier[dev] for earlier in history):
            best, params = record, jax.tree.map(np.array, state[0])
        history.append(record)
    test = loop.evaluate(loop.devices.replicate(params), "test")
    metrics = {f"test_{task.metric}": test, dev: best[dev], "best_epoch": best["epoch"]}
    return Result(jax.tree.map(jnp.asarray, params), {**metrics, "history": history})


def training_step(task: Task, optimizer: optax.GradientTransformation, devices: Devices) -> Any:
    """Compiles ``(state, (carry, batch)) -> ((state, tally), carry)``.

    The devices exchange one thing: the sums of their gradients and tallies. Dividing only then
    makes the loss the mean over all real predictions, however unevenly they fall.
    """

    def total(params: PyTree, *arguments: Any) -> tuple[Array, PyTree]:
        tally, carry = task.loss(params, *arguments)
        return tally.total, (tally, carry)

    def training_step(state: PyTree, own: PyTree) -> PyTree:
        params, moments, key = state
        key, drawn = jax.random.split(key)
        grads, (tally, carry) = jax.grad(total, has_aux=True)(params, *own, drawn)
        grads, tally = jax.lax.psum((grads, tally), AXIS)
        grads = jax.tree.map(lambda g: g / jnp.maximum(tally.predictions, 1).astype(g.dtype), grads)
        updates, moments = optimizer.update(grads, moments, params)
        return ((optax.apply_updates(params, updates), moments, key), tally), carry

    return devices.compile(training_step, donate_argnums=0)


class _Loop:
    def __init__(self, task: Task, optimizer: optax.GradientTransformation, options: RunOptions):
        def scoring_step(params: PyTree, own: PyTree) -> PyTree:
            tally, carry = task.score(params, *own)
            return jax.lax.psum(tally, AXIS), carry

        self.task, self.options, self.devices = task, options, Devices()
        self._train = training_step(task, optimizer, self.devices)
        self._score = self.devices.compile(scoring_step)

    def train(self, state: PyTree, epoch: int, title: str) -> tuple[PyTree, dict[str, Any]]:
        batches = self.task.batches(
            "train", self.options.seed * 1000 + epoch, **self.devices.shares
        )
        carry = self.devices.one_each(self.task.carry)
        # A trace of a whole run would take gigabytes, so it covers a few steps after the first.
        tracing = self.options.profile == "device" and epoch == 1
        first = min(1, len(batches) - 1) if tracing else math.inf
        with contextlib.ExitStack() as trace, Meter(len(batches), title, self.options) as meter:
            for i, batch in enumerate(self.devices.prefetch(batches)):
                if i == first:
                    meter.drain()
                    trace.enter_context(report.device_trace(self.options))
                (state, tally), carry = self._train(state, (carry, batch))
                meter.add(tally)
                if i + 1 == first + _TRACED_STEPS:
                    meter.drain()
                    trace.close()
        return state, {"epoch": epoch, "loss": meter.mean, "tokens_per_second": meter.speed}

    def evaluate(self, params: PyTree, split: str) -> float:
        batches = self.task.batches(split, None, **self.devices.shares)
        carry = self.devices.one_each(self.task.carry)
        with Meter(len(batches), split, self.options, shows_loss=False) as meter:
            for batch in self.devices.prefetch(batches):
                tally, carry = self._score(params, (carry, batch))
                meter.add(tally)
        return self.task.from_mean(meter.mean)
