"""What Mamba-2 and the gated DeltaNet share: projection, convolution, linear attention, output."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import wide, widen
from seqkit.layers.dense import (
    init_kernel,
    over_slots,
    project,
    project_apart,
    require_floating,
)
from seqkit.layers.mixer import Mixer
from seqkit.ops.convolution import convolve
from seqkit.ragged import Ragged
from seqkit.rnn.linear_attention import linear_attention


class MatrixState(NamedTuple):
    """The state of a ``Mamba``, a ``Mamba2`` or a ``GatedDeltaNet``.

    Attributes:
        recent: ``[..., window - 1, channels]``, the convolution's last inputs.
        memory: ``[..., heads, K, V]``, the state of ``linear_attention``, or a ``Mamba``'s
            ``[..., state_size, inner]``. It is float32 or wider.
    """

    recent: Array
    memory: Array


class Heads(NamedTuple):
    """One step's arguments for ``linear_attention``, whose scale is already in the queries."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array
    beta: Array | None = None
    bypass: Array | None = None
    """What goes round the attention, to the output."""


class MatrixLayer(Mixer[MatrixState]):
    """A subclass says what happens at one step, on either side of the attention.

    The input is projected to the convolution's channels, a gate for each of the attention's
    outputs, and a few ``controls`` for each head.
    """

    step_bias: Array
    log_rate: Array
    output_kernel: Array
    epsilon: float

    @property
    @abc.abstractmethod
    def memory_shape(self) -> tuple[int, int, int]:
        """``(heads, K, V)``."""

    @property
    @abc.abstractmethod
    def _divide(self) -> int:
        """The channel that parts the values from the keys and queries."""

    @abc.abstractmethod
    def _heads(self, convolved: Sequence[Array], controls: Array) -> Heads:
        """``convolved`` is in the two parts that ``_divide`` makes."""

    @abc.abstractmethod
    def _output(self, y: Array, bypass: Array | None, gates: Array) -> Array:
        """What goes into the output kernel, from the attention's result ``[heads, V]``."""

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> MatrixState:
        """Zeros ``[*batch, ...]``, for inputs of ``dtype`` (by default the weights')."""
        recent = self._no_recent(batch, dtype)
        return MatrixState(recent, jnp.zeros((*batch, *self.memory_shape), wide(recent.dtype)))

    def _whole(
        self, x: Ragged, state: MatrixState | None, reset: Array | None, done: Array | None
    ) -> tuple[MatrixState, Array]:
        dtype, (recent, memory) = x.values.dtype, state or (None, None)
        at = self._divide, *self._parts
        *channels, gates, controls = project_apart(self, "input", x.values, at)
        # Convolving the two parts by themselves spares a copy of each, in either pass.
        weights = self.conv_kernel, self._conv_bias(wide(dtype))
        parts = zip(channels, *map(self._apart, (*weights, widen(recent))), strict=True)
        recents, convolved = zip(
            *(convolve(x.with_values(widen(a)), w, s, reset, done, b) for a, w, b, s in parts),
            strict=True,
        )
        heads = over_slots(self._heads, convolved, controls)
        # Only the norm that follows brings the attention's result back within float16's range.
        q, k, v = (x.with_values(a if dtype == jnp.float16 else a.astype(dtype)) for a in heads[:3])
        log_decay, beta = jax.tree.map(x.with_values, heads[3:5])
        memory, y = linear_attention(
            q,
            k,
            v,
            log_decay=log_decay,
            beta=beta,
            initial_state=memory,
            scale=1,
            reset=reset,
            done=done,
        )
        y = over_slots(self._finish, y.values, heads.bypass, gates)
        return MatrixState(jnp.concatenate(recents, axis=-1).astype(dtype), memory), y

    def _once(self, state: MatrixState, x: Array) -> tuple[MatrixState, Array]:
        channels, gates, controls = jnp.split(project(self, "input", x), self._parts)
        recent, convolved = self._convolve_once(state.recent, channels)
        convolved, memory = jax.nn.silu(convolved), state.memory
        q, k, v, log_decay, beta, bypass = self._heads(self._apart(convolved), controls)
        q, k = (jnp.repeat(a, len(v) // len(a), axis=0) for a in (q, k))
        memory *= jnp.exp(log_decay)[:, None, None]
        if beta is not None:
            v = beta[:, None] * (v - (k[..., None] * memory).sum(axis=1))
        memory += k[..., None] * v[:, None]
        y = self._finish((q[..., None] * memory).sum(axis=1), bypass, gates)
        return MatrixState(recent, memory), y

    @property
    def _parts(self) -> tuple[int, int]:
        """Where the projection's gates and its controls begin."""
        channels = self.conv_kernel.shape[1]
        return channels, channels + len(self.output_kernel)

    def _apart(self, channels: Array | None) -> Sequence[Any]:
        return [None, None] if channels is None else jnp.split(channels, [self._divide], axis=-1)

    def _finish(self, y: Array, bypass: Array | None, gates: Array) -> Array:
        return project(self, "output", self._output(widen(y), bypass, gates).astype(gates.dtype))

    def _decay(self, raw: Array) -> tuple[Array, Array]:
        """Each head's time step, and the rate at which it decays in a unit of time."""
        bias, log_rate = (a.astype(wide(raw.dtype)) for a in (self.step_bias, self.log_rate))
        return jax.nn.softplus(widen(raw) + bias), jnp.exp(log_rate)


def init_weights(
    key: Array,
    width: int,
    channels: int,
    gates: int,
    inner: int,
    heads: int,
    window: int,
    dtype: DTypeLike,
) -> dict[str, Array]:
    """Mamba-2's starting point: time steps from 0.001 to 0.1, and rates from 1 to 16."""
    require_floating(dtype)
    keys = jax.random.split(key, 5)

    def uniform(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
        return jax.random.uniform(key, shape, wide(dtype), low, high)

    step = jnp.exp(uniform(keys[3], (heads,), math.log(1e-3), math.log(0.1)))
    weights = {
        "input_kernel": init_kernel(keys[0], width, channels + gates, dtype),
        "conv_kernel": init_kernel(keys[1], window, channels, dtype),
        "output_kernel": init_kernel(keys[2], inner, width, dtype),
        "step_bias": jnp.log(jnp.expm1(step)),
        "log_rate": jnp.log(uniform(keys[4], (heads,), 1, 16)),
    }
    return {name: weight.astype(dtype) for name, weight in weights.items()}
