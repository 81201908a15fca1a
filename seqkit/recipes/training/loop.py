"""The training loop that all recipes share. It can be killed at any point and resumed."""

import contextlib
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqkit._base.arrays import PyTree
from seqkit.checkpoint import Checkpoint
from seqkit.recipes.errors import InputError
from seqkit.recipes.training import Task, kernels, report, training_step
from seqkit.recipes.training.devices import Devices
from seqkit.recipes.training.meter import Meter, diverged
from seqkit.recipes.training.runs import Run
from seqkit.recipes.training.task import Metrics

_TRACED_STEPS = 3
_STATE = ("params", "optimizer", "key")


def fit(
    task: Task, params: PyTree, optimizer: optax.GradientTransformation, epochs: int, run: Run
) -> tuple[PyTree, Metrics]:
    """Trains on every device. Returns the weights that did best on dev data, and the metrics."""
    loop = _Loop(task, params, optimizer, run)
    kernel = kernels.announce(run.options, next(task.batches("train", 0, **loop.devices.shares)))
    if saved := run.resumed():
        loop.restore(saved)
    else:
        loop.save()  # Saving now marks the folder as used, and reveals early whether saving works.
    dev, sign = f"dev_{task.metric}", 1 if task.higher_is_better else -1

    def best() -> Metrics:
        return max(reversed(loop.history), key=lambda record: sign * record[dev])

    for epoch in range(len(loop.history) + 1, epochs + 1):
        record = loop.train(epoch, f"epoch {epoch}/{epochs}")
        results = loop.evaluate(loop.state[0], "dev")
        record |= {name: value for name, value in results.items() if isinstance(value, float)}
        loop.history.append(record)
        if best() is record:
            loop.best = jax.tree.map(np.array, loop.state[0])
        loop.save()
        report.log(
            run.options,
            f"epoch {epoch}/{epochs}: loss {record['loss']:.4f}, dev {task.metric} "
            f"{record[dev]:.4f}, {record['tokens_per_second']:,.0f} tokens/s",
        )
    test = loop.evaluate(loop.devices.replicate(loop.best), "test")
    metrics = {**test, dev: best()[dev], "best_epoch": best()["epoch"]}
    return jax.tree.map(jnp.asarray, loop.best), {
        **metrics,
        "kernel": kernel,
        "history": loop.history,
    }


class _Loop:
    """Holds the compiled steps and all the state that changes during training."""

    def __init__(
        self, task: Task, params: PyTree, optimizer: optax.GradientTransformation, run: Run
    ) -> None:
        def scoring_step(params: PyTree, per_device: PyTree) -> PyTree:
            tally, carry = task.score(params, *per_device)
            return self.devices.summed(tally), carry

        self.task, self.run, self.options = task, run, run.options
        self.devices = Devices(
            tuned=not run.options.no_compiler_options, deterministic=run.options.deterministic
        )
        self._train = training_step(task, optimizer, self.devices)
        self._score = self.devices.compile(scoring_step)
        key = jax.random.PRNGKey(self.options.seed)
        self.state = self.devices.replicate((params, optimizer.init(params), key))
        self.best, self.history = params, list[Metrics]()
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._step, self._sums = 0, [0.0, 0.0, 0.0]
        self._carry = self.devices.copy_per_device(self.task.carry)

    def save(self) -> None:
        tree = {**dict(zip(_STATE, self.state, strict=True)), "best": self.best}
        position = {"step": self._step, "sums": self._sums, "devices": self.devices.mesh.size}
        carry = {"carry": self._carry} if self._step else {}
        self.run.save({**tree, **carry}, {"history": self.history, **position})

    def restore(self, saved: Checkpoint) -> None:
        self.history, self._step, self._sums, devices = (
            saved.metadata[name] for name in ("history", "step", "sums", "devices")
        )
        if self._step and devices != self.devices.mesh.size:
            raise InputError(
                f"was saved within an epoch on {devices} devices, but there are "
                f"{self.devices.mesh.size} now. Finish that epoch on {devices}.",
                self.options.out,
            )
        like = zip(_STATE, jax.tree.map(np.asarray, self.state), strict=True)
        self.state = self.devices.replicate(tuple(saved.restore(v, item=k) for k, v in like))
        self.best = saved.restore(self.best, item="best")
        if self._step:
            self._carry = saved.restore(self._carry, item="carry")
        where = f"{len(self.history)} epochs and {self._step} steps"
        report.log(self.options, f"Resuming after {where}.")

    def train(self, epoch: int, title: str) -> Metrics:
        seed, done = self.options.seed * 1000 + epoch, self._step
        batches = self.task.batches("train", seed, **self.devices.shares)
        steps, left = len(batches), itertools.islice(batches, done, None)
        # A trace of a whole run would take gigabytes, so it covers a few steps after the first.
        tracing = self.options.profile == "device" and epoch == 1
        first = min(done + 1, steps - 1) if tracing else math.inf
        meter = Meter(steps, title, self.options, done=done, sums=self._sums)
        with contextlib.ExitStack() as trace, meter:
            for batch in self.devices.prefetch(left):
                if self._step == first:
                    meter.drain()
                    trace.enter_context(report.device_trace(self.options))
                (self.state, tally), self._carry = self._train(self.state, (self._carry, batch))
                meter.add(tally)
                self._step += 1
                if self._step == first + _TRACED_STEPS:
                    meter.drain()
                    trace.close()
                if self._step % self.options.save_every == 0 and self._step < steps:
                    meter.drain()
                    self._require_finite()
                    self._sums = meter.sums.tolist()
                    self.save()
        self._require_finite()
        self._start_epoch()
        return {"epoch": epoch, "loss": meter.mean, "tokens_per_second": meter.speed}

    def evaluate(self, params: PyTree, split: str) -> Metrics:
        batches = self.task.batches(split, None, **self.devices.shares)
        carry = self.devices.copy_per_device(self.task.carry)
        with Meter(len(batches), split, self.options, shows_loss=False) as meter:
            for batch in self.devices.prefetch(batches):
                tally, carry = self._score(params, (carry, batch))
                meter.add(tally)
        found = {self.task.metric: meter.mean}
        if self.task.results:
            found = self.task.results(meter.mean, meter.counts)
        return {f"{split}_{name}": value for name, value in found.items()}

    def _require_finite(self) -> None:
        """Checks the weights, since the loss misses the last update and any unused weights."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.state[0])):
            raise diverged("The weights are no longer finite")
