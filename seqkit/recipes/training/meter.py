"""The progress bar, and the running totals behind it."""

import collections
import math
import time
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from tqdm.auto import tqdm

from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions
from seqkit.recipes.training import report
from seqkit.recipes.training.task import Tally

_STEPS_IN_FLIGHT = 2
_SECONDS_BETWEEN_LINES = 60


def diverged(symptom: str) -> InputError:
    return InputError(f"{symptom}. Lower --learning-rate, or use --dtype float32.")


class Meter:
    """Tracks progress. It reads each tally a few steps late, so the device never waits for it."""

    def __init__(
        self,
        steps: int,
        title: str,
        options: RunOptions,
        *,
        shows_loss: bool = True,
        done: int = 0,
        sums: Sequence[float] = (0, 0, 0),
    ) -> None:
        """``done`` and ``sums`` are the steps and totals so far, when an epoch is resumed."""
        hidden = report.is_silent(options) or not report.is_watched()
        self._bar = tqdm(
            total=steps, initial=done, desc=title, leave=False, disable=hidden, mininterval=0.5
        )
        self._shows_loss, self._options = shows_loss, options
        self._title, self._done, self._steps = title, done, steps
        self.counts = np.zeros(())
        self._pending: collections.deque[Tally] = collections.deque()
        self.sums, self._earlier_tokens = np.array(sums, float), sums[2]
        self._start = self._end = 0.0
        self._last_line = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._bar:
            if error is None:
                self.drain()

    @property
    def mean(self) -> float:
        return float(self.sums[0] / max(self.sums[1], 1))

    @property
    def speed(self) -> float:
        """Tokens a second, excluding padding and the time to compile the first step."""
        return float((self.sums[2] - self._earlier_tokens) / max(self._end - self._start, 1e-9))

    def add(self, tally: Tally) -> None:
        self._start = self._start or time.perf_counter()
        self._pending.append(tally)
        self.drain(keep=_STEPS_IN_FLIGHT)

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            *sums, counts = jax.device_get(self._pending.popleft())
            self.sums += sums
            self.counts = self.counts + (0 if counts is None else counts)
            self._end, self._done = time.perf_counter(), self._done + 1
            if not math.isfinite(self.mean):
                what = "loss" if self._shows_loss else f"{self._title} score"
                raise diverged(f"The {what} became {self.mean}")
            self._show()

    def _show(self) -> None:
        """Updates the progress bar. If there is none, as in a log file, logs a line each minute."""
        state = f"{self.speed:,.0f} tokens/s" + f", loss {self.mean:.3f}" * self._shows_loss
        if not self._bar.disable:
            self._bar.set_postfix_str(state, refresh=False)
            self._bar.update()
        elif self._end - self._last_line >= _SECONDS_BETWEEN_LINES:
            report.log(self._options, f"{self._title}: step {self._done}/{self._steps}, {state}")
            self._last_line = self._end
