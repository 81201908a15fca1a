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


class Meter:
    """Reads each step's tally a few steps late, so that the device never waits for the host."""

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
        """``done`` and ``sums`` are where an interrupted epoch had got to."""
        hidden = report.is_silent(options)
        self._bar = tqdm(
            total=steps, initial=done, desc=title, leave=False, disable=hidden, mininterval=0.5
        )
        self._shows_loss = shows_loss
        self._pending: collections.deque[Tally] = collections.deque()
        self.sums, self._earlier_tokens = np.array(sums, float), sums[2]
        self._start = self._end = 0.0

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
        """Real tokens a second, counted from the launch of the first step, after compilation."""
        return float((self.sums[2] - self._earlier_tokens) / max(self._end - self._start, 1e-9))

    def add(self, tally: Tally) -> None:
        self._start = self._start or time.perf_counter()
        self._pending.append(tally)
        self.drain(keep=_STEPS_IN_FLIGHT)

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            self.sums += jax.device_get(self._pending.popleft())
            self._end = time.perf_counter()
            if not math.isfinite(self.mean):
                raise InputError(
                    f"The loss became {self.mean}. Lower --learning-rate, or use --dtype float32."
                )
            loss = f", loss {self.mean:.3f}" if self._shows_loss else ""
            self._bar.set_postfix_str(f"{self.speed:,.0f} tokens/s{loss}", refresh=False)
            self._bar.update()
