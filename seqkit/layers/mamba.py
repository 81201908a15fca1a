"""The first Mamba layer."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit._base.mapping import over_slots
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import init_products, project, project_apart
from seqkit.layers.mixer import Mixer
from seqkit.layers.state_space import MatrixState, init_weights, silu_conv, zero_matrix_state
from seqkit.ops.convolution import convolve_step
from seqkit.ragged import Ragged
from seqkit.rnn.selective_scan import Selection, selective_scan, selective_scan_step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mamba(Mixer[MatrixState]):
    """The mixer of Mamba (Gu and Dao, 2023), without the norm and the residual around it:

        v, z = split(x @ input_kernel)
        v = silu(causal_conv(v) + conv_bias)
        r, k, q = split(v @ selection_kernel)    # k and q are the paper's B and C
        dt = softplus(r @ step_kernel + step_bias)
        memory = exp(-exp(log_rate) * dt) * memory + outer(k, dt * v)
        output = ((q @ memory + skip * v) * silu(z)) @ output_kernel

    Training uses gradient checkpointing: it stores ``memory`` every 32 steps, and recomputes the
    rest in the backward pass.

    Attributes:
        input_kernel: ``[width, 2 * inner]``.
        conv_kernel: ``[window, inner]``.
        conv_bias: ``[inner]``, or None.
        selection_kernel: ``[inner, step_rank + 2 * state_size]``, known elsewhere as ``x_proj``.
        step_kernel: ``[step_rank, inner]``, known elsewhere as ``dt_proj``.
        step_bias: ``[inner]``.
        log_rate: ``[state_size, inner]``, the paper's ``A_log``.
        skip: ``[inner]``, the paper's ``D``.
        output_kernel: ``[inner, width]``.
        input_bias: ``[2 * inner]``, or None.
        output_bias: ``[width]``, or None.

    Examples:
        >>> layer = sk.Mamba.init(jax.random.key(0), 8, state_size=3)
        >>> state, y = layer(sk.pack([np.ones((5, 8)), np.ones((2, 8))]))
        >>> state.memory.shape, y.values.shape
        ((2, 3, 16), (2, 5, 8))
    """

    input_kernel: Array
    conv_kernel: Array
    conv_bias: Array | None
    selection_kernel: Array
    step_kernel: Array
    step_bias: Array
    log_rate: Array
    skip: Array
    output_kernel: Array
    input_bias: Array | None = None
    output_bias: Array | None = None

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        state_size: int = 16,
        expand: int = 2,
        window: int = 4,
        step_rank: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Mamba:
        """A new layer, with ``expand * width`` inner units. The default rank is ``width / 16``."""
        inner = checks.integer("expand", expand) * checks.integer("width", width)
        size, window = checks.integer("state_size", state_size), checks.integer("window", window)
        rank = -(-width // 16) if step_rank is None else checks.integer("step_rank", step_rank)
        first, second = jax.random.split(key)
        sizes = {"selection": (inner, rank + 2 * size), "step": (rank, inner)}
        weights = init_products(first, sizes, False, dtype)
        weights |= init_weights(second, width, inner, inner, inner, inner, window, dtype)
        rates = jnp.broadcast_to(jnp.arange(1.0, size + 1)[:, None], (size, inner))
        weights["log_rate"] = jnp.log(rates).astype(dtype)
        return cls(**weights, conv_bias=jnp.zeros(inner, dtype), skip=jnp.ones(inner, dtype))

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> MatrixState:
        """Zeros ``[*batch, ...]``, for inputs of ``dtype`` (by default the weights')."""
        dtype = self.input_kernel.dtype if dtype is None else dtype
        return zero_matrix_state(batch, self.conv_kernel, self.log_rate.shape, dtype)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner = self.input_size, self.skip.shape[-1]
        rank, size = self.step_kernel.shape[0], len(self.log_rate)
        return {
            "input_kernel": (width, 2 * inner),
            "input_bias": (2 * inner,),
            "conv_kernel": (len(self.conv_kernel), inner),
            "selection_kernel": (inner, rank + 2 * size),
            "step_kernel": (rank, inner),
            "log_rate": (size, inner),
            **dict.fromkeys(("conv_bias", "step_bias", "skip"), (inner,)),
            "output_kernel": (inner, width),
            "output_bias": (width,),
        }

    def _whole(
        self, x: Ragged, state: MatrixState | None, reset: Array | None, done: Array | None
    ) -> tuple[MatrixState, Array]:
        recent, memory = state or (None, None)
        v, z = project_apart(self, "input", x.values, [len(self.skip)])
        recent, (v,) = silu_conv(x, [v], self.conv_kernel, self.conv_bias, recent, reset, done)
        steps = x.with_values(over_slots(self._selection, v))
        memory, y = selective_scan(steps, self._rates(v.dtype), memory, reset, done)
        return MatrixState(recent, memory), over_slots(self._output, y, v, z)

    def _once(self, state: MatrixState, x: Array) -> tuple[MatrixState, Array]:
        v, z = jnp.split(project(self, "input", x), 2)
        recent, v = convolve_step(state.recent, v, self.conv_kernel, self.conv_bias)
        v = jax.nn.silu(v)
        memory, y = selective_scan_step(self._rates(v.dtype), state.memory, self._selection(v))
        return MatrixState(recent, memory), self._output(y, v, z)

    def _rates(self, dtype: DTypeLike) -> Array:
        return jnp.exp(self.log_rate.astype(dtype))

    def _selection(self, v: Array) -> Selection:
        """The two projections here are small, and set the decay, so they stay in float32."""
        rank, size = self.step_kernel.shape[0], len(self.log_rate)
        r, k, q = jnp.split(project(self, "selection", v), [rank, rank + size])
        step = jax.nn.softplus(project(self, "step", r))
        return Selection(q, k, step * v, step)

    def _output(self, y: Array, v: Array, z: Array) -> Array:
        gated = (y + self.skip.astype(y.dtype) * v) * jax.nn.silu(widen(z))
        return project(self, "output", gated.astype(z.dtype))
