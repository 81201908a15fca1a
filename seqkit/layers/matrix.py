"""What Mamba-2 and the gated DeltaNet share: projection, convolution, linear attention, output."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, multiply_dtype, select, wide, widen
from seqkit.ops.convolution import causal_conv
from seqkit.ragged import Ragged, poison_broken, require_ragged
from seqkit.ragged.sharding import by_rows
from seqkit.rnn.cells.base import product_with
from seqkit.rnn.matrix.attention import linear_attention


class MatrixState(NamedTuple):
    """The state of a ``Mamba2`` or a ``GatedDeltaNet``.

    Attributes:
        recent: ``[..., window - 1, channels]``, the convolution's last inputs.
        memory: ``[..., heads, K, V]``, the state of ``linear_attention``, in float32 or wider.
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


class MatrixLayer(abc.ABC):
    """A subclass says what happens at one step, on either side of the attention.

    The input is projected to the convolution's channels, followed by any number of gates.
    """

    input_kernel: Array
    conv_kernel: Array
    step_bias: Array
    log_rate: Array
    output_kernel: Array
    epsilon: float

    @property
    def input_size(self) -> int:
        return self.input_kernel.shape[-2]

    @property
    @abc.abstractmethod
    def memory_shape(self) -> tuple[int, int, int]:
        """``(heads, K, V)``."""

    @abc.abstractmethod
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each weight should have."""

    @abc.abstractmethod
    def _heads(self, convolved: Array, gates: Array) -> Heads: ...

    @abc.abstractmethod
    def _output(self, y: Array, convolved: Array, gates: Array) -> Array:
        """What goes into the output kernel, from the attention's result ``[heads, V]``."""

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> MatrixState:
        """Zeros ``[*batch, ...]``, for inputs of ``dtype`` (by default the weights')."""
        dtype = self.input_kernel.dtype if dtype is None else dtype
        window, channels = self.conv_kernel.shape
        recent = jnp.zeros((*batch, window - 1, channels), dtype)
        return MatrixState(recent, jnp.zeros((*batch, *self.memory_shape), wide(dtype)))

    @by_rows()
    def __call__(
        self, x: Ragged, *, initial_state: MatrixState | None = None
    ) -> tuple[MatrixState, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``.

        Returns:
            The final states ``[num_segments, ...]``, from which a sequence can go on, and the
            outputs ``[rows, time, width]``.
        """
        require_ragged("x", x)
        values = self._checked("x.values", x.values, x.segment_ids.shape, "[rows, time, width]")
        if initial_state is not None:
            zero = self.zero_state(x.num_segments, dtype=values.dtype)
            initial_state = checks.state("initial_state", initial_state, zero)
        state, y = _run(self, x.with_values(values), initial_state)
        return poison_broken((state, x.with_values(y)), x)

    def step(self, state: MatrixState, x: Array) -> tuple[MatrixState, Array]:
        """One step of one example, ``[width]``. It is a cell, and serves for decoding."""
        x = self._checked("x", x, (), "one example (vmap maps a batch), [width]")
        recent, memory = checks.state(
            "state", state, self.zero_state(dtype=x.dtype), "one example's"
        )
        channels, gates = self._project(x)
        window = jnp.concatenate([recent, channels[None]])
        convolved = (widen(window) * self.conv_kernel.astype(memory.dtype)).sum(axis=0)
        q, k, v, log_decay, beta = self._heads(convolved, gates)
        memory *= jnp.exp(log_decay)[:, None, None]
        if beta is not None:
            v = beta[:, None] * (v - (k[..., None] * memory).sum(axis=1))
        memory += k[..., None] * v[:, None]
        y = self._finish((q[..., None] * memory).sum(axis=1), convolved, gates)
        return MatrixState(window[1:], memory), y

    def _checked(self, name: str, x: Array, leading: tuple[int, ...], axes: str) -> Array:
        for weight, shape in self._shapes().items():
            if (value := getattr(self, weight)) is not None:
                checks.shape(weight, value, shape, "the shape that the other weights imply")
        x = checks.array(name, x)
        checks.floats(name, x)
        checks.shape(name, x, (*leading, self.input_size), axes)
        return jnp.asarray(x, multiply_dtype(x, self.input_kernel))

    def _linear(self, x: Array, side: str) -> Array:
        kernel, bias = getattr(self, f"{side}_kernel"), getattr(self, f"{side}_bias", None)
        plus = None if bias is None else bias.astype(wide(x.dtype))
        return product_with(kernel.astype(x.dtype))(x, plus).astype(x.dtype)

    def _project(self, x: Array) -> list[Array]:
        return jnp.split(self._linear(x, "input"), [self.conv_kernel.shape[1]])

    def _finish(self, y: Array, convolved: Array, gates: Array) -> Array:
        return self._linear(self._output(widen(y), convolved, gates).astype(gates.dtype), "output")

    def _decay(self, raw: Array) -> tuple[Array, Array]:
        """Each head's time step, and the rate at which it decays in a unit of time."""
        bias, log_rate = (a.astype(wide(raw.dtype)) for a in (self.step_bias, self.log_rate))
        return jax.nn.softplus(widen(raw) + bias), jnp.exp(log_rate)


@compiling.jit
def _run(layer: MatrixLayer, x: Ragged, state: MatrixState | None) -> tuple[MatrixState, Array]:
    def over_slots(function: Callable[..., PyTree], *arguments: Array) -> PyTree:
        return jax.vmap(jax.vmap(function))(*arguments)

    dtype, (recent, memory) = x.values.dtype, state or (None, None)
    channels, gates = over_slots(layer._project, select(x.mask, x.values))
    recent, convolved = causal_conv(
        x.with_values(widen(channels)),
        layer.conv_kernel.astype(wide(dtype)),
        initial_state=widen(recent),
    )
    heads = over_slots(layer._heads, convolved.values, gates)
    q, k, v = (x.with_values(a.astype(dtype)) for a in heads[:3])
    log_decay, beta = jax.tree.map(x.with_values, heads[3:])
    memory, y = linear_attention(
        q, k, v, log_decay=log_decay, beta=beta, initial_state=memory, scale=1
    )
    y = over_slots(layer._finish, y.values, convolved.values, gates)
    return MatrixState(recent.astype(dtype), memory), select(x.mask, y)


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
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}. Pass a floating-point dtype.")
    keys = jax.random.split(key, 5)

    def uniform(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
        return jax.random.uniform(key, shape, wide(dtype), low, high)

    def kernel(key: Array, inputs: int, outputs: int) -> Array:
        return uniform(key, (inputs, outputs), -(inputs**-0.5), inputs**-0.5)

    step = jnp.exp(uniform(keys[3], (heads,), math.log(1e-3), math.log(0.1)))
    weights = {
        "input_kernel": kernel(keys[0], width, channels + gates),
        "conv_kernel": kernel(keys[1], window, channels),
        "output_kernel": kernel(keys[2], inner, width),
        "step_bias": jnp.log(jnp.expm1(step)),
        "log_rate": jnp.log(uniform(keys[4], (heads,), 1, 16)),
    }
    return {name: weight.astype(dtype) for name, weight in weights.items()}


def require_multiple(name: str, size: int, other_name: str, other: int) -> None:
    if size % other:
        raise ValueError(
            f"{name} is {size}, which {other_name}={other} does not divide. Change one."
        )
