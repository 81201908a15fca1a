"""The gated short convolution."""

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
from seqkit.ops.convolution import convolve, convolve_step
from seqkit.ragged import Ragged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ShortConv(Mixer[Array]):
    """The gated short convolution of LFM2 (Liquid AI, 2025). Its state is the last few ``b * v``:

        b, c, v = split(x @ input_kernel)
        output = (c * (causal_conv(b * v) + conv_bias)) @ output_kernel

    Attributes:
        input_kernel: ``[width, 3 * width]``.
        conv_kernel: ``[window, width]``.
        output_kernel: ``[width, width]``.
        input_bias: ``[3 * width]``, or None.
        conv_bias: ``[width]``, or None.
        output_bias: ``[width]``, or None.

    Examples:
        >>> state, y = sk.ShortConv.init(jax.random.key(0), 8)(sk.pack([np.ones((5, 8))]))
        >>> state.shape, y.values.shape
        ((1, 2, 8), (1, 5, 8))
    """

    input_kernel: Array
    conv_kernel: Array
    output_kernel: Array
    input_bias: Array | None = None
    conv_bias: Array | None = None
    output_bias: Array | None = None

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        window: int = 3,
        bias: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> ShortConv:
        """A new layer, in which a step sees itself and the ``window - 1`` steps before it."""
        width, window = checks.integer("width", width), checks.integer("window", window)
        sizes = {"input": (width, 3 * width), "conv": (window, width), "output": (width, width)}
        return cls(**init_products(key, sizes, bias, dtype))

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> Array:
        """Zeros ``[*batch, window - 1, width]``, in float32 or wider."""
        window, width = self.conv_kernel.shape
        dtype = self.input_kernel.dtype if dtype is None else dtype
        return widen(jnp.zeros((*batch, window - 1, width), dtype))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.input_size
        return {
            "input_kernel": (width, 3 * width),
            "input_bias": (3 * width,),
            "conv_kernel": (len(self.conv_kernel), width),
            "output_kernel": (width, width),
            **dict.fromkeys(("conv_bias", "output_bias"), (width,)),
        }

    def _whole(
        self, x: Ragged, state: Array | None, reset: Array | None, done: Array | None
    ) -> tuple[Array, Array]:
        def finish(convolved: Array, c: Array) -> Array:
            if self.conv_bias is not None:
                convolved += self.conv_bias.astype(convolved.dtype)
            return self._finish(convolved, c)

        b, c, v = project_apart(self, "input", x.values, [self.input_size, 2 * self.input_size])
        gated = x.with_values(widen(b) * widen(v))
        state, convolved = convolve(gated, self.conv_kernel, state, reset, done)
        return state, over_slots(finish, convolved, c)

    def _once(self, state: Array, x: Array) -> tuple[Array, Array]:
        b, c, v = jnp.split(project(self, "input", x), 3)
        state, convolved = convolve_step(
            state, widen(b) * widen(v), self.conv_kernel, self.conv_bias
        )
        return state, self._finish(convolved, c)

    def _finish(self, convolved: Array, c: Array) -> Array:
        return project(self, "output", (widen(c) * convolved).astype(c.dtype))
