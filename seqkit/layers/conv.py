"""A convolution along time as a layer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from seqkit._base import checks, compiling, meshes
from seqkit._base.arrays import flatten_slots, is_weight_type, select, take, varying_as, wide, widen
from seqkit._base.mapping import over_slots
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import check_weights, checked_input, init_kernel, require_multiple
from seqkit.layers.protocol import refuse_streaming
from seqkit.ops.convolution import convolve, last_inputs
from seqkit.ops.matmul import affine, as_arrays
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, episodes, read_flags, steps_left
from seqkit.ragged.sharding import by_rows

T = TypeVar("T")
_BE_CAUSAL = "Build it with causal=True."
_AXES = "[window, inputs / groups, outputs]"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Conv:
    """A 1-D convolution along each sequence, with one output for each step.

    It reads zeros beyond the ends of a sequence or an episode. The causal form's state is the last
    ``(window - 1) * dilation`` inputs, so a TCN or a WaveNet streams in pieces of any length.

    Attributes:
        kernel: ``[window, inputs / groups, outputs]``, earliest step first. From PyTorch's
            ``Conv1d``, it is ``weight.permute(2, 1, 0)``. A quantised or adapted kernel is a
            matrix, with the first two axes merged.
        bias: ``[outputs]``, or None.
        dilation: The distance between the steps that the window reads.
        groups: Divides the inputs and the outputs into groups that do not mix. As many groups as
            inputs give a depthwise convolution.
        causal: The window ends at the current step. False centres it there, as PyTorch's
            ``padding="same"`` does. The layer then looks ahead, and runs on whole sequences only.
        window: The number of steps that it reads. By default, the kernel's first axis.

    Examples:
        >>> conv = sk.Conv(jnp.array([[[10.0]], [[1.0]]]), dilation=2)
        >>> state, y = conv(sk.pack([[[1.0], [2.0], [3.0]]]))
        >>> y.values.ravel().tolist(), conv.step(state[0], jnp.array([4.0]))[1].tolist()
        ([1.0, 2.0, 13.0], [24.0])
    """

    kernel: Array
    bias: Array | None = None
    _: dataclasses.KW_ONLY
    dilation: int = dataclasses.field(default=1, metadata={"static": True})
    groups: int = dataclasses.field(default=1, metadata={"static": True})
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    window: int = dataclasses.field(default=0, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        if not self.window:
            if len(self.kernel.shape) != 3:
                raise ValueError(f"kernel has shape {self.kernel.shape}. Pass {_AXES}.")
            object.__setattr__(self, "window", self.kernel.shape[0])
        for name in ("window", "dilation", "groups"):
            object.__setattr__(self, name, checks.integer(name, getattr(self, name)))

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        window: int,
        *,
        dilation: int = 1,
        groups: int = 1,
        causal: bool = True,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> Conv:
        """A new layer, with a random kernel as in PyTorch, and a bias of zero."""
        inputs, outputs = checks.integer("inputs", inputs), checks.integer("outputs", outputs)
        window, groups = checks.integer("window", window), checks.integer("groups", groups)
        require_multiple("inputs", inputs, "groups", groups)
        require_multiple("outputs", outputs, "groups", groups)
        kernel = init_kernel(key, window * inputs // groups, outputs, dtype)
        weights = kernel.reshape(window, -1, outputs), jnp.zeros(outputs, dtype) if bias else None
        return cls(*weights, dilation=dilation, groups=groups, causal=bool(causal))

    @property
    def input_size(self) -> int:
        *leading, rows, _ = self.kernel.shape
        return (rows if leading else rows // self.window) * self.groups

    @property
    def looks_ahead(self) -> bool:
        return not self.causal

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> Array:
        """Zeros ``[*batch, (window - 1) * dilation, inputs]``, or no steps if it looks ahead."""
        dtype = wide(self.kernel.dtype if dtype is None else dtype)
        return jnp.zeros((*batch, self._history(), self.input_size), dtype)

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: Array | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[Array, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, inputs]``, as any ``Layer`` does."""
        require_ragged("x", x)
        x = x.with_values(self._checked("x.values", x.values, x.segment_ids.shape))
        if initial_state is not None:
            if self.looks_ahead:
                refuse_streaming(self, "continue from an initial_state", _BE_CAUSAL)
            initial_state = self._state("initial_state", initial_state, (x.num_segments,), x.values)
        reset, done, sources = read_flags(x, False, reset, done)
        run = _run_depthwise if self._is_causal_conv() else _run
        state, y = run(self, x, initial_state, reset, done)
        return mark_broken((state, x.with_values(y)), *sources)

    def step(self, state: Array, x: Array) -> tuple[Array, Array]:
        """One step of one example, ``[inputs]``."""
        if self.looks_ahead:
            refuse_streaming(self, "be stepped", _BE_CAUSAL)
        x = self._checked("x", x, ())
        steps = jnp.concatenate([self._state("state", state, (), x), widen(x)[None]])
        conv, taps = meshes.gathered(self), steps[:: self.dilation].astype(x.dtype)
        if self.groups == 1:
            return steps[1:], conv._dense(jnp.unstack(taps))
        terms = jax.vmap(_by_groups)(conv._grouped_kernel(x.dtype), taps)
        return steps[1:], conv._plus_bias(terms.sum(axis=0)).astype(x.dtype)

    def _dense(self, taps: Sequence[Array]) -> Array:
        """One output of an ungrouped convolution, from the ``window`` inputs that it reads."""
        kernel = self.kernel
        matrix = kernel if is_weight_type(kernel) else kernel.reshape(-1, kernel.shape[-1])
        return affine(jnp.concatenate(taps), matrix, self.bias)

    def _grouped_kernel(self, dtype: DTypeLike) -> Array:
        """``[window, inputs / groups, groups, outputs / groups]``."""
        shape = self.window, -1, self.groups, self.kernel.shape[-1] // self.groups
        return as_arrays(self.kernel).astype(dtype).reshape(shape)

    def _plus_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias.astype(y.dtype)

    def _is_causal_conv(self) -> bool:
        """Whether ``causal_conv``, which has a native kernel, computes this convolution."""
        depthwise = 1 < self.groups == self.input_size == self.kernel.shape[-1]
        return depthwise and self.causal and self.dilation == 1

    def _history(self) -> int:
        return (self.window - 1) * self.dilation if self.causal else 0

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        outputs, each = self.kernel.shape[-1], self.input_size // self.groups
        rows = (self.window * each,) if len(self.kernel.shape) == 2 else (self.window, each)
        checks.shape("kernel", self.kernel, (*rows, outputs), _AXES)
        check_weights(self, {"bias": (outputs,)})
        require_multiple("outputs", outputs, "groups", self.groups)
        return checked_input(name, x, leading, self.input_size, self.kernel)

    def _state(self, name: str, state: Array, batch: tuple[int, ...], x: Array) -> Array:
        like = jax.ShapeDtypeStruct((*batch, self._history(), self.input_size), wide(x.dtype))
        return checks.state(name, state, like, "what zero_state gives")


def _by_groups(kernel: Array, x: Array) -> Array:
    """One step times one tap of a grouped kernel, in float32 or wider."""
    each, groups, _ = kernel.shape
    if each == 1:  # XLA fuses an elementwise product, but not a matmul of size 1.
        return (widen(x)[:, None] * widen(kernel[0])).ravel()
    grouped = x.reshape(groups, each)
    return jnp.einsum("gi,igo->go", grouped, kernel, preferred_element_type=wide(x.dtype)).ravel()


@compiling.jit
def _run_depthwise(
    conv: Conv, x: Ragged, initial: Array | None, reset: Array | None, done: Array | None
) -> tuple[Array, Array]:
    kernel = conv._grouped_kernel(x.values.dtype).reshape(conv.window, -1)
    state, y = convolve(widen(x), kernel, initial, reset, done)
    return state, select(x.mask, over_slots(conv._plus_bias, y).astype(x.values.dtype))


@compiling.jit
def _run(
    conv: Conv, x: Ragged, initial: Array | None, reset: Array | None, done: Array | None
) -> tuple[Array, Array]:
    episode, span = episodes(x, reset, done), (conv.window - 1) * conv.dilation
    before, after = episode.positions, steps_left(episode.positions)
    behind = span if conv.causal else span // 2
    delays = behind - conv.dilation * np.arange(conv.window, dtype=np.int32)
    # Each input is read several times, and its gradient is their sum, so that is float32 or wider.
    dtype, inputs = x.values.dtype, widen(x.values)
    padded = jnp.pad(inputs, ((0, 0), (behind, span - behind), (0, 0)))

    def tap(delay: Array | int) -> Array:
        """The input ``delay`` steps before each step, which is a later one if that is negative."""
        shifted = lax.dynamic_slice_in_dim(padded, behind - delay, inputs.shape[1], axis=1)
        inside, earlier = x.mask & (before >= delay) & (after >= -delay), None
        if initial is not None and span:
            slots = x.segment_ids * span + span - delay + before
            slots = jnp.where(episode.continuing & ~inside, slots, -1)
            earlier = take(flatten_slots(initial), slots, distinct=True)
        return select(inside, shifted, earlier).astype(dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def term(kernel: Array, delay: Array) -> Array:
        return over_slots(functools.partial(_by_groups, kernel), tap(delay))

    if conv.groups == 1:
        y = over_slots(conv._dense, list(map(tap, delays.tolist())))
    else:  # Grouped windows are often long, so only one tap at a time is held in memory.
        y = jnp.zeros((*x.segment_ids.shape, conv.kernel.shape[-1]), inputs.dtype)
        y, kernel = varying_as((y, conv._grouped_kernel(dtype)), (conv, x, initial, before))
        y, _ = lax.scan(lambda y, each: (y + term(*each), None), y, (kernel, delays))
        y = over_slots(conv._plus_bias, y).astype(dtype)
    return last_inputs(x.with_values(inputs), conv._history(), episode, initial), select(x.mask, y)


def kernels_as_matrices(model: T) -> T:
    """Merges the first two axes of each ungrouped ``Conv``'s kernel, so that it can change type."""
    return _reshape_kernels(model, lambda conv: (-1,))


def kernels_as_windows(model: T) -> T:
    """Undoes ``kernels_as_matrices`` for the kernels that are arrays."""
    return _reshape_kernels(model, lambda conv: (conv.window, -1))


def _reshape_kernels(model: T, leading: Callable[[Conv], tuple[int, ...]]) -> T:
    def reshaped(node: object) -> object:
        if not isinstance(node, Conv) or node.groups > 1 or is_weight_type(node.kernel):
            return node
        kernel = meshes.gathered(node.kernel).reshape(*leading(node), node.kernel.shape[-1])
        return dataclasses.replace(node, kernel=kernel)

    return jax.tree.map(reshaped, model, is_leaf=lambda node: isinstance(node, Conv))
