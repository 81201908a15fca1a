"""Self-attention as a layer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import at_most, is_concrete, mark_invalid, select, take, wide, widen
from seqkit._base.division import Division, Sections
from seqkit._base.mapping import over_slots
from seqkit._base.numerics import rms_norm
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import (
    axes_of_products,
    check_products,
    check_weights,
    checked_input,
    init_products,
    project,
    project_each,
    require_multiple,
)
from seqkit.layers.parallel import tensor_parallel
from seqkit.layers.protocol import refuse_streaming
from seqkit.layers.rotary import rotary_angles, rotary_frequencies, rotate
from seqkit.ops.attention import (
    KERNELS,
    Kernel,
    KVCache,
    attend_both_ways,
    capacity_of,
    decode_step,
    self_attend,
)
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, episodes, read_flags

_LONGEST = 2**31 - 1  # The most steps that a KV cache's int32 length can count.
_BE_CAUSAL = "Build it with causal=True."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@tensor_parallel
class Attention:
    """Self-attention, by default causal, without the norm and the residual around it:

        q = rotate(query_gain * rms_norm(x @ query_kernel))    # for each head
        k = rotate(key_gain * rms_norm(x @ key_kernel))
        y = attend(q, k, x @ value_kernel, causal=causal, window=window, scale=scale)
        output = (y * sigmoid(x @ gate_kernel)) @ output_kernel

    ``rotate`` is the rotary position embedding (RoPE, Su et al., 2021). It pairs each dimension in
    the first half of a head with one in the second half, as ``transformers`` does. Positions
    restart in each sequence and episode, and the angles are accurate at any int32 position.

    With no ``initial_state`` the layer keeps no KV cache, so training does not pay for one. To
    continue a sequence later, start from ``zero_state``. A step beyond the KV cache's capacity is
    an error, or under ``jit`` gives NaN.

    Attributes:
        query_kernel: ``[width, heads * head_size]``.
        key_kernel: ``[width, key_heads * head_size]``. Fewer key heads than query heads give
            grouped-query attention, in which a key head serves consecutive query heads.
        value_kernel: The same shape as ``key_kernel``.
        output_kernel: ``[heads * head_size, width]``.
        heads: The number of query heads.
        gate_kernel: The same shape as ``query_kernel``, or None for no output gate.
        query_gain: ``[head_size]``, the gain of the queries' RMS norm, or None for no norm.
        key_gain: The same for the keys.
        query_bias: The bias of the query projection, or None. The other four biases are alike.
        window: The sliding window: a step sees itself and the ``window - 1`` steps before it. None
            means no limit. With ``causal=False`` it sees as many after it, or the window may be
            ``(left, right)``, the numbers of steps that it sees before itself and after itself.
        rope: The base of the rotary frequencies, or a tuple of the frequencies in radians per
            step, or None for no position embedding.
        rope_size: With a base, the rotary dimensions per head, which come first. None means all.
        scale: Multiplies the scores. None means ``head_size ** -0.5``.
        epsilon: Added to the mean square in the RMS norms.
        causal: False lets a step see later steps too, as in an encoder. The layer then looks ahead:
            it runs on whole sequences only, and its KV cache has a capacity of 0.

    Examples:
        >>> layer = sk.Attention.init(jax.random.key(0), 8, heads=4, key_heads=2)
        >>> x = sk.pack([np.ones((5, 8)), np.ones((2, 8))])
        >>> cache, y = layer(x, initial_state=layer.zero_state(2, max_length=16))
        >>> cache.keys.shape, cache.length.tolist()
        ((2, 2, 16, 2), [5, 2])
    """

    query_kernel: Array
    key_kernel: Array
    value_kernel: Array
    output_kernel: Array
    _: dataclasses.KW_ONLY
    heads: int = dataclasses.field(metadata={"static": True})
    gate_kernel: Array | None = None
    query_gain: Array | None = None
    key_gain: Array | None = None
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    output_bias: Array | None = None
    gate_bias: Array | None = None
    window: int | tuple[int, int] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    rope: float | tuple[float, ...] | None = dataclasses.field(
        default=10000.0, metadata={"static": True}
    )
    rope_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    scale: float | None = dataclasses.field(default=None, metadata={"static": True})
    epsilon: float = dataclasses.field(default=1e-6, metadata={"static": True})
    causal: bool = dataclasses.field(default=True, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        checks.integer("heads", self.heads)
        if isinstance(self.window, tuple | list):
            if self.causal or len(self.window) != 2:
                raise ValueError(
                    f"window is {self.window}. Pass one number, or (left, right) with causal=False."
                )
            sides = tuple(checks.integer("window", side, minimum=0) for side in self.window)
            object.__setattr__(self, "window", sides)
        elif self.window is not None:
            checks.integer("window", self.window)

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        heads: int,
        key_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = True,
        window: int | tuple[int, int] | None = None,
        rope: float | Sequence[float] | None = 10000.0,
        rope_size: int | None = None,
        qk_norm: bool = False,
        gated: bool = False,
        bias: bool = False,
        scale: float | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Attention:
        """A new layer with random weights.

        By default ``key_heads`` is ``heads``, and ``head_size`` is ``width // heads``. ``qk_norm``
        adds an RMS norm of each query and key, and ``gated`` adds the output gate.
        """
        width, heads = checks.integer("width", width), checks.integer("heads", heads)
        key_heads = heads if key_heads is None else checks.integer("key_heads", key_heads)
        require_multiple("heads", heads, "key_heads", key_heads)
        if head_size is None:
            require_multiple("width", width, "heads", heads)
        size = width // heads if head_size is None else checks.integer("head_size", head_size)
        sizes = _sizes(width, heads, key_heads, size)
        sizes = {name: shape for name, shape in sizes.items() if gated or name != "gate"}
        weights = init_products(key, sizes, bias, dtype)
        weights |= {name: jnp.ones(size, dtype) for name in ("query_gain", "key_gain") if qk_norm}
        if rope is not None:
            given = np.asarray(rope, float)
            rope = tuple(given.tolist()) if given.ndim else float(given)
        options: dict[str, Any] = {"window": window, "rope": rope, "rope_size": rope_size}
        layer = cls(**weights, **options, heads=heads, scale=scale, causal=bool(causal))
        layer._frequencies()
        return layer

    @property
    def head_size(self) -> int:
        return self.query_kernel.shape[-1] // self.heads

    @property
    def key_heads(self) -> int:
        return self.key_kernel.shape[-1] // self.head_size

    @property
    def looks_ahead(self) -> bool:
        return not self.causal

    def division(self) -> Division:
        """Tensor parallelism divides the heads, and the KV cache with them.

        With fewer key heads than devices, neighbours share one, and the KV cache is replicated.
        """
        runs = ((self.key_heads, self.head_size),)
        weights = axes_of_products("query", "gate")
        for name in ("key", "value"):
            weights[f"{name}_kernel"] = Sections(1, runs, projection=True)
            weights[f"{name}_bias"] = Sections(0, runs)
        cached: Any = Sections(0, ((self.key_heads, 1),))
        state = KVCache(cached, cached, None)  # type: ignore[arg-type]
        return Division(
            weights, heads=self.heads, counts=("heads",), state=state, bias="output_bias"
        )

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> KVCache:
        """An empty KV cache for ``max_length`` steps, or for the sliding window if that is less."""
        limits = [] if (window := self._causal_window()) is None else [window]
        limits += [] if max_length is None else [checks.integer("max_length", max_length)]
        capacity = functools.reduce(jax.core.min_dim, limits) if limits and self.causal else 0
        return self._empty(batch, capacity, self.key_kernel.dtype if dtype is None else dtype)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: KVCache | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        kernel: Kernel = "auto",
    ) -> tuple[KVCache, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``, as any ``Layer`` does.

        ``kernel`` chooses the back end, as it does for ``attend``.
        """
        require_ragged("x", x)
        checks.choice("kernel", kernel, KERNELS)
        x = x.with_values(self._checked("x.values", x.values, x.segment_ids.shape))
        if initial_state is not None:
            if self.looks_ahead:
                refuse_streaming(self, "continue from an initial_state", _BE_CAUSAL)
            initial_state = self._cache("initial_state", initial_state, (x.num_segments,), x.values)
        reset, done, sources = read_flags(x, False, reset, done)
        cache, y, positions = _run(self, x, initial_state, reset, done, kernel)
        if initial_state is not None:
            y = self._within_capacity(cache, positions, y)
        return mark_broken((cache, x.with_values(y)), *sources)

    def step(self, state: KVCache, x: Array) -> tuple[KVCache, Array]:
        """One step of one example, ``[width]``."""
        if self.looks_ahead:
            refuse_streaming(self, "be stepped", _BE_CAUSAL)
        x = self._checked("x", x, ())
        before = self._cache("state", state, (), x)
        q, k, v = self._heads(x, before.length)
        cache, y = decode_step(q, k, v, before, scale=self._scale(), window=self._causal_window())
        return cache, self._within_capacity(cache, before.length, self._output(y, x))

    def _heads(self, x: Array, position: Array) -> tuple[Array, Array, Array]:
        """One step's queries, keys and values, each ``[heads, head_size]``."""
        angles = rotary_angles(position, self._frequencies(), wide(x.dtype))
        projected = project_each(self, ("query", "key", "value"), x)
        q, k, v = (z.reshape(-1, self.head_size) for z in projected)

        def rotated(z: Array, gain: Array | None) -> Array:
            z = widen(z)
            z = z if gain is None else rms_norm(z, self.epsilon) * gain.astype(z.dtype)[None]
            return rotate(z, angles).astype(x.dtype)

        return rotated(q, self.query_gain), rotated(k, self.key_gain), v

    def _output(self, y: Array, x: Array) -> Array:
        y = y.ravel()
        if self.gate_kernel is not None:
            y = (widen(y) * jax.nn.sigmoid(widen(project(self, "gate", x)))).astype(x.dtype)
        return project(self, "output", y)

    def _causal_window(self) -> int | None:
        return None if isinstance(self.window, tuple) else self.window

    def _two_sided_window(self) -> tuple[int, int] | None:
        if self.window is None or isinstance(self.window, tuple):
            return self.window
        return self.window - 1, self.window - 1

    def _scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    def _frequencies(self) -> np.ndarray:
        return rotary_frequencies(self.rope, self.rope_size, self.head_size)

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        width = self.query_kernel.shape[-2]
        check_products(self, _sizes(width, self.heads, self.key_heads, self.head_size))
        check_weights(self, dict.fromkeys(("query_gain", "key_gain"), (self.head_size,)))
        require_multiple("heads", self.heads, "key_heads", self.key_heads)
        return checked_input(name, x, leading, width, self.query_kernel)

    def _empty(self, batch: tuple[int, ...], capacity: int, dtype: DTypeLike) -> KVCache:
        shape = (*batch, self.key_heads, capacity, self.head_size)
        return KVCache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch, jnp.int32)
        )

    def _cache(self, name: str, state: KVCache, batch: tuple[int, ...], x: Array) -> KVCache:
        if not isinstance(state, KVCache) or np.ndim(state.keys) < 3:
            raise TypeError(
                f"{name} is a {type(state).__name__}, not a KV cache. "
                "Pass an sk.KVCache, as zero_state(max_length=...) returns."
            )
        if (capacity := capacity_of(state)) == 0:
            raise ValueError(
                f"{name} has a capacity of 0. Start from zero_state(max_length=...): "
                "a call with no initial_state keeps no KV cache to continue from."
            )
        like = jax.eval_shape(lambda: self._empty(batch, capacity, x.dtype))
        return checks.state(name, state, like, "what zero_state gives")

    def _within_capacity(self, cache: KVCache, positions: Array, y: Array) -> Array:
        """Refuses steps that need a key which the KV cache cannot hold, or that it cannot count."""
        capacity = capacity_of(cache)
        overflows = bad = (positions < 0) | (positions == _LONGEST)
        if (window := self._causal_window()) is None or not at_most(window - capacity, 0):
            bad |= positions >= capacity
        if is_concrete(bad) and overflows.any():
            raise ValueError(
                f"The KV cache's length is negative or would pass {_LONGEST}, the largest int32. "
                "Start again from zero_state."
            )
        if is_concrete(bad) and bad.any():
            raise ValueError(
                f"The KV cache has a capacity of {capacity} steps, but a sequence reaches step "
                f"{int(jnp.max(positions)) + 1}. Raise max_length in zero_state."
            )
        return mark_invalid(bad, y)


def _sizes(width: int, heads: int, key_heads: int, size: int) -> dict[str, tuple[int, int]]:
    many, few = (width, heads * size), (width, key_heads * size)
    return {"query": many, "key": few, "value": few, "output": many[::-1], "gate": many}


@functools.partial(compiling.jit, static_argnames="kernel")
def _run(
    layer: Attention,
    x: Ragged,
    cache: KVCache | None,
    reset: Array | None,
    done: Array | None,
    kernel: str,
) -> tuple[KVCache, Array, Array]:
    """The final KV caches, the outputs, and each step's position in its episode."""
    episode, inputs = episodes(x, reset, done), select(x.mask, x.values)
    positions = episode.positions
    if cache is not None:
        positions += select(episode.continuing, take(cache.length, x.segment_ids))
    qkv = x.with_values(over_slots(layer._heads, inputs, positions))
    lookback = None if reset is None and done is None else positions
    options: dict[str, Any] = {"scale": layer._scale(), "kernel": kernel}
    if layer.causal:
        window = layer._causal_window()
        cache, y = self_attend(qkv, cache, episode, lookback, window=window, **options)
    else:
        y = attend_both_ways(qkv, lookback, window=layer._two_sided_window(), **options)
    if cache is None:
        cache = layer._empty((x.num_segments,), 0, inputs.dtype)._replace(length=episode.tail)
    return cache, select(x.mask, over_slots(layer._output, y, inputs)), positions
