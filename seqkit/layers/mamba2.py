"""The Mamba-2 layer."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit._base.division import Division, Sections
from seqkit._base.mapping import over_slots
from seqkit._base.meshes import Names
from seqkit._base.numerics import rms_norm
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import project, project_apart, require_multiple
from seqkit.layers.mixer import Mixer
from seqkit.layers.parallel import tensor_parallel
from seqkit.layers.state_space import (
    MatrixState,
    for_attention,
    init_weights,
    silu_conv,
    zero_matrix_state,
)
from seqkit.ops.convolution import convolve_step
from seqkit.ragged import Ragged
from seqkit.rnn.linear_attention import linear_attention, linear_attention_step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@tensor_parallel
class Mamba2(Mixer[MatrixState]):
    """The mixer of Mamba-2 (Dao and Gu, 2024), without the norm and the residual around it:

        channels, z, dt = split(x @ input_kernel)
        v, k, q = split(silu(causal_conv(channels) + conv_bias))    # the paper's x, B and C
        dt = softplus(dt + step_bias)
        y = linear_attention(q, k, dt * v, log_decay=-exp(log_rate) * dt, scale=1) + skip * v
        output = (gain * rms_norm(y * silu(z))) @ output_kernel

    Attributes:
        input_kernel: ``[width, channels + inner + heads]``, where ``channels`` is
            ``inner + 2 * groups * state_size``, and ``inner`` is ``heads * head_size``.
        conv_kernel: ``[window, channels]``.
        conv_bias: ``[channels]``, or None.
        step_bias: ``[heads]``, the paper's ``dt_bias``.
        log_rate: ``[heads]``, the paper's ``A_log``.
        skip: ``[heads]``, the paper's ``D``.
        gain: ``[inner]``, the scale of the RMS norm.
        output_kernel: ``[inner, width]``.
        input_bias: ``[channels + inner + heads]``, or None.
        output_bias: ``[width]``, or None.
        groups: The consecutive heads of a group share ``q`` and ``k``, and are normalised together.
        epsilon: The epsilon of the RMS norm.
        step_limits: The bounds to which ``dt`` is clipped.

    Examples:
        >>> layer = sk.Mamba2.init(jax.random.key(0), 8, head_size=4, state_size=3)
        >>> state, y = layer(sk.pack([np.ones((5, 8)), np.ones((2, 8))]))
        >>> state.memory.shape, y.values.shape
        ((2, 4, 3, 4), (2, 5, 8))
    """

    input_kernel: Array
    conv_kernel: Array
    conv_bias: Array | None
    step_bias: Array
    log_rate: Array
    skip: Array
    gain: Array
    output_kernel: Array
    input_bias: Array | None = None
    output_bias: Array | None = None
    groups: int = dataclasses.field(default=1, metadata={"static": True})
    epsilon: float = dataclasses.field(default=1e-5, metadata={"static": True})
    step_limits: tuple[float, float] = dataclasses.field(
        default=(0.0, math.inf), metadata={"static": True}
    )

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        state_size: int = 64,
        head_size: int | None = None,
        expand: int = 2,
        groups: int = 1,
        window: int = 4,
        dtype: DTypeLike = jnp.float32,
    ) -> Mamba2:
        """A new layer, with ``expand * width`` inner units in heads of ``head_size``.

        The default ``head_size`` is the largest power of two, up to 64, that divides that number.
        """
        inner = checks.integer("expand", expand) * checks.integer("width", width)
        head_size = math.gcd(inner, 64) if head_size is None else head_size
        require_multiple(
            "expand * width", inner, "head_size", checks.integer("head_size", head_size)
        )
        heads = inner // head_size
        require_multiple("The number of heads", heads, "groups", checks.integer("groups", groups))
        channels = inner + 2 * groups * checks.integer("state_size", state_size)
        window = checks.integer("window", window)
        weights = init_weights(key, width, channels, inner + heads, inner, heads, window, dtype)
        more = {"conv_bias": jnp.zeros(channels, dtype), "skip": jnp.ones(heads, dtype)}
        return cls(**weights, **more, gain=jnp.ones(inner, dtype), groups=groups)  # type: ignore[arg-type]

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """``(heads, state_size, head_size)``."""
        heads, inner = self.skip.shape[-1], self.gain.shape[-1]
        return heads, (self.conv_kernel.shape[-1] - inner) // (2 * self.groups), inner // heads

    def division(self) -> Division:
        """Tensor parallelism divides the heads. Devices that outnumber the groups share them."""
        heads, state_size, head_size = self.memory_shape
        values, keys = (heads, head_size), (self.groups, state_size)
        channels, projected = (values, keys, keys), (values, keys, keys, values, (heads, 1))
        weights: dict[str, int | Sections] = {
            "input_kernel": Sections(1, projected, projection=True),
            "input_bias": Sections(0, projected),
            "conv_kernel": Sections(1, channels),
            "conv_bias": Sections(0, channels),
            **dict.fromkeys(("step_bias", "log_rate", "skip", "gain", "output_kernel"), 0),
        }
        state = MatrixState(Sections(1, channels), 0)  # type: ignore[arg-type]
        return Division(weights, heads=heads, counts=("groups",), state=state, bias="output_bias")

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> MatrixState:
        """Zeros ``[*batch, ...]``, for inputs of ``dtype`` (by default the weights')."""
        dtype = self.input_kernel.dtype if dtype is None else dtype
        return zero_matrix_state(batch, self.conv_kernel, self.memory_shape, dtype)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        heads, state_size, head_size = self.memory_shape
        inner, width = heads * head_size, self.input_size
        channels = inner + 2 * self.groups * state_size
        return {
            "input_kernel": (width, channels + inner + heads),
            "input_bias": (channels + inner + heads,),
            "conv_kernel": (len(self.conv_kernel), channels),
            "conv_bias": (channels,),
            **dict.fromkeys(("step_bias", "log_rate", "skip"), (heads,)),
            "gain": (inner,),
            "output_kernel": (inner, width),
            "output_bias": (width,),
        }

    def _whole(
        self, x: Ragged, state: MatrixState | None, reset: Array | None, done: Array | None
    ) -> tuple[MatrixState, Array]:
        recent, memory = state or (None, None)
        inner, channels = len(self.gain), self.conv_kernel.shape[1]
        v, kq, z, dt = project_apart(self, "input", x.values, [inner, channels, channels + inner])
        recent, (v, kq) = silu_conv(
            x, [v, kq], self.conv_kernel, self.conv_bias, recent, reset, done
        )
        *qkv, log_decay = over_slots(self._attention_inputs, v, kq, dt)
        memory, y = linear_attention(
            *for_attention(x, *qkv),
            log_decay=x.with_values(log_decay),
            initial_state=memory,
            scale=1,
            reset=reset,
            done=done,
        )
        return MatrixState(recent, memory), over_slots(self._output, y.values, v, z)

    def _once(self, state: MatrixState, x: Array) -> tuple[MatrixState, Array]:
        inner, channels = len(self.gain), self.conv_kernel.shape[1]
        vkq, z, dt = jnp.split(project(self, "input", x), [channels, channels + inner])
        recent, vkq = convolve_step(state.recent, vkq, self.conv_kernel, self.conv_bias)
        v, kq = jnp.split(jax.nn.silu(vkq), [inner])
        memory, y = linear_attention_step(state.memory, *self._attention_inputs(v, kq, dt))
        return MatrixState(recent, memory), self._output(y, v, z)

    def _attention_inputs(self, v: Array, kq: Array, dt: Array) -> tuple[Array, ...]:
        """One step's queries, keys, values and log-decay."""
        k, q = kq.reshape(2, self.groups, -1)
        dt = jax.nn.softplus(widen(dt) + self.step_bias.astype(v.dtype)).clip(*self.step_limits)
        log_decay = -jnp.exp(self.log_rate.astype(v.dtype)) * dt
        return q, k, dt[:, None] * v.reshape(len(dt), -1), log_decay

    def _output(self, y: Array, v: Array, z: Array) -> Array:
        """One step's output, from the attention's result ``[heads, head_size]``."""
        y = widen(y) + self.skip.astype(v.dtype)[:, None] * v.reshape(y.shape)
        gated = y.ravel() * jax.nn.silu(widen(z))
        # With an axis of 1, XLA's sum for the gain's gradient can take a third of a CPU's step.
        groups = gated.reshape(self.groups, -1) if self.groups > 1 else gated
        normed = self.gain.astype(y.dtype).reshape(groups.shape) * self._normalised(groups)
        return project(self, "output", normed.ravel().astype(z.dtype))

    def _normalised(self, groups: Array) -> Array:
        return rms_norm(groups, self.epsilon)

    def _as_share(self, whole: Mamba2, tensor: Names) -> Mamba2:
        """``tensor_parallel`` calls this on a device's share of the layer ``whole``."""
        if whole.groups >= lax.axis_size(tensor):
            return self
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Mamba2)}
        return _PartOfGroup(**fields, tensor=tensor, all_groups=whole.groups)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _PartOfGroup(Mamba2):
    """A device's share of one group of heads, whose norm also covers its neighbours' shares."""

    tensor: Names = dataclasses.field(metadata={"static": True})
    all_groups: int = dataclasses.field(metadata={"static": True})

    def _normalised(self, groups: Array) -> Array:
        return rms_norm(groups, self.epsilon, self._mean)

    def _mean(self, share: Array) -> Array:
        sharers = lax.axis_size(self.tensor) // self.all_groups
        group = lax.axis_index(self.tensor) // sharers
        mine = jnp.arange(self.all_groups, dtype=jnp.int32) == group
        means = lax.psum(jnp.where(mine, share.mean(), 0), self.tensor) / sharers
        return jnp.where(mine, means, 0).sum(keepdims=True)
