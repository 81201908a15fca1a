"""What the layers that begin with a short convolution share."""

import abc
from typing import Generic, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import select, wide, widen
from seqkit.layers.dense import check_weights, checked_input
from seqkit.ragged import Ragged, poison_broken, require_ragged
from seqkit.ragged.flags import Flags, read_flags
from seqkit.ragged.sharding import by_rows

State = TypeVar("State")


class Mixer(abc.ABC, Generic[State]):
    """A subclass is given arguments that are checked, with zeros at padding."""

    input_kernel: Array
    conv_kernel: Array

    @property
    def input_size(self) -> int:
        return self.input_kernel.shape[-2]

    @abc.abstractmethod
    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> State: ...

    @abc.abstractmethod
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each weight should have."""

    @abc.abstractmethod
    def _whole(
        self, x: Ragged, state: State | None, reset: Array | None, done: Array | None
    ) -> tuple[State, Array]: ...

    @abc.abstractmethod
    def _once(self, state: State, x: Array) -> tuple[State, Array]: ...

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: State | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[State, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``, as any ``Layer`` does.

        Returns:
            The final states ``[num_segments, ...]``, from which a sequence can go on, and the
            outputs ``[rows, time, width]``.
        """
        require_ragged("x", x)
        values = self._checked("x.values", x.values, x.segment_ids.shape)
        if initial_state is not None:
            zero = self.zero_state(x.num_segments, dtype=values.dtype)
            initial_state = checks.state("initial_state", initial_state, zero)
        reset, done, sources = read_flags(x, False, reset, done)
        state, y = _run(self, x.with_values(values), initial_state, reset, done)
        return poison_broken((state, x.with_values(y)), *sources)

    def step(self, state: State, x: Array) -> tuple[State, Array]:
        """One step of one example, ``[width]``. It is a cell, and serves for decoding."""
        x = self._checked("x", x, ())
        zero = self.zero_state(dtype=x.dtype)
        return self._once(checks.state("state", state, zero, "one example's"), x)

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        check_weights(self, self._shapes())
        return checked_input(name, x, leading, self.input_size, self.input_kernel)

    def _no_recent(self, batch: tuple[int, ...], dtype: DTypeLike | None) -> Array:
        window, channels = self.conv_kernel.shape
        dtype = self.input_kernel.dtype if dtype is None else dtype
        return jnp.zeros((*batch, window - 1, channels), dtype)

    def _conv_bias(self, dtype: DTypeLike) -> Array:
        bias = getattr(self, "conv_bias", None)
        return jnp.zeros(self.conv_kernel.shape[1], dtype) if bias is None else bias.astype(dtype)

    def _convolve_once(self, recent: Array, channels: Array) -> tuple[Array, Array]:
        """The next recent inputs, and the output with its bias, in float32 or wider."""
        window, dtype = jnp.concatenate([recent, channels[None]]), wide(channels.dtype)
        convolved = (widen(window) * self.conv_kernel.astype(dtype)).sum(axis=0)
        return window[1:], convolved + self._conv_bias(dtype)


@compiling.jit
def _run(
    layer: Mixer[State], x: Ragged, state: State | None, reset: Array | None, done: Array | None
) -> tuple[State, Array]:
    state, y = layer._whole(x.with_values(select(x.mask, x.values)), state, reset, done)
    return state, select(x.mask, y)
