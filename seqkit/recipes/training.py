"""The training loop that every recipe shares."""

import collections
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from tqdm.auto import tqdm

from seqkit._arrays import PyTree
from seqkit.batching import Epoch
from seqkit.recipes import report
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions

_STEPS_IN_FLIGHT = 2
_TRACED_STEPS = 3


class Loss(NamedTuple):
    """What a model reports for one batch."""

    total: Array
    """Summed over the batch's predictions."""
    predictions: Array
    tokens: Array
    carry: PyTree = None
    """Handed to the next batch, with no gradient."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its data and how to judge it.

    Attributes:
        loss: ``(params, carry, batch, key) -> Loss``.
        batches: The training batches of an epoch, by its number.
        evaluate: Scores parameters on the dev set.
        metric: The name of that score.
        higher_is_better: Which way the score improves.
        carry: What ``loss`` is handed at the start of each epoch.
    """

    loss: Callable[[PyTree, PyTree, Any, Array], Loss]
    batches: Callable[[int], Epoch[Any]]
    evaluate: Callable[[PyTree], float]
    metric: str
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
    """Trains for ``epochs``, and keeps the epoch with the best dev score."""
    step = _training_step(task, optimizer)
    state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))
    history: list[dict[str, Any]] = []
    best: dict[str, Any] = {}
    sign = 1 if task.higher_is_better else -1
    for epoch in range(1, epochs + 1):
        state, record = _train_epoch(task, step, state, epoch, epochs, options)
        score = task.evaluate(state[0])
        history.append(record := {"epoch": epoch, **record, f"dev_{task.metric}": score})
        report.log(
            options,
            f"epoch {epoch}/{epochs}: loss {record['loss']:.4f}, dev {task.metric} {score:.4f}, "
            f"{record['tokens_per_second']:,.0f} tokens/s",
        )
        if not best or sign * score >= sign * best[f"dev_{task.metric}"]:
            best = {"best_epoch": epoch, f"dev_{task.metric}": score}
            params = jax.tree.map(jnp.copy, state[0])
    return Result(params, {**best, "history": history})


def _training_step(task: Task, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def mean_loss(params: PyTree, carry: PyTree, batch: PyTree, key: Array) -> tuple[Array, Loss]:
        loss = task.loss(params, carry, batch, key)
        return loss.total / jnp.maximum(loss.predictions, 1).astype(loss.total.dtype), loss

    def training_step(state: PyTree, carry: PyTree, batch: PyTree, key: Array) -> PyTree:
        params, moments = state
        key, own = jax.random.split(key)
        grads, loss = jax.grad(mean_loss, has_aux=True)(params, carry, batch, own)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss, key

    return jax.jit(training_step, donate_argnums=0)


def _train_epoch(
    task: Task,
    step: Callable[..., Any],
    state: PyTree,
    epoch: int,
    epochs: int,
    options: RunOptions,
) -> tuple[PyTree, dict[str, float]]:
    batches, carry = task.batches(epoch), task.carry
    key = jax.random.fold_in(jax.random.key(options.seed), epoch)
    meter = _Meter(len(batches), f"epoch {epoch}/{epochs}", options.quiet)
    # A trace of a whole run would take gigabytes, so it covers a few steps after the first.
    first = min(1, len(batches) - 1) if options.profile == "device" and epoch == 1 else math.inf
    with meter.bar, contextlib.ExitStack() as tracing:
        for i, batch in enumerate(batches):
            if i == first:
                meter.drain()
                tracing.enter_context(report.device_trace(options))
            state, loss, key = step(state, carry, batch, key)
            carry = loss.carry
            meter.add(loss)
            if i + 1 == first + _TRACED_STEPS:
                meter.drain()
                tracing.close()
        meter.drain()
    return state, {"loss": meter.loss, "tokens_per_second": meter.speed}


class _Meter:
    """Reads each step's loss a few steps late, so that the device never waits for the host."""

    def __init__(self, steps: int, title: str, quiet: bool) -> None:
        self.bar = tqdm(total=steps, desc=title, leave=False, disable=quiet, mininterval=0.5)
        self._pending: collections.deque[Loss] = collections.deque()
        self._total = self._count = self._tokens = 0.0
        self._start: float | None = None

    @property
    def loss(self) -> float:
        return self._total / max(self._count, 1)

    @property
    def speed(self) -> float:
        """Real tokens a second since the first step was compiled and launched."""
        return self._tokens / max(time.perf_counter() - (self._start or 0), 1e-9)

    def add(self, loss: Loss) -> None:
        self._start = self._start or time.perf_counter()
        self._pending.append(loss._replace(carry=None))
        self.drain(keep=_STEPS_IN_FLIGHT)

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            total, count, tokens, _ = jax.device_get(self._pending.popleft())
            if not math.isfinite(total):
                raise InputError(
                    f"The loss became {total}. Lower --learning-rate, or use --dtype float32."
                )
            self._total += float(total)
            self._count += float(count)
            self._tokens += float(tokens)
            self.bar.set_postfix_str(f"{self.speed:,.0f} tokens/s, loss {self.loss:.3f}", False)
            self.bar.update()
