"""Attention from one batch to another, as a layer."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import at_most, grid, is_concrete, mark_invalid, select, take
from seqkit._base.division import Division, Sections
from seqkit._base.mapping import over_slots
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import (
    axes_of_products,
    check_products,
    checked_input,
    init_products,
    project,
    project_each,
    require_multiple,
)
from seqkit.layers.parallel import tensor_parallel
from seqkit.ops.attention import KERNELS, Kernel, KVCache, attend, cross_step
from seqkit.ops.attention.context_cache import ContextCache
from seqkit.ragged import Ragged, assemble, mark_broken, require_ragged, require_same_ids, steps_at
from seqkit.ragged.flags import Flags, read_flags
from seqkit.ragged.sharding import by_rows

_MIN_CAPACITY = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@tensor_parallel
class CrossAttention:
    """Attention from each sequence to its context, without the norm and the residual around it:

        y = attend(x @ query_kernel, context @ key_kernel, context @ value_kernel, scale=scale)
        output = y @ output_kernel

    Every step sees the whole context that has its id, such as an encoder's outputs, whatever
    ``reset`` and ``done`` say. With an empty context, ``y`` is zero.

    A call with a ``context`` returns its keys and values as the state. ``step``, and later calls
    without a context, read them from there. Under ``jit``, a state that is not used is not
    computed, so a training step does not pay for it.

    Attributes:
        query_kernel: ``[width, heads * head_size]``.
        key_kernel: ``[context_width, key_heads * head_size]``. Fewer key heads than query heads
            give grouped-query attention, in which a key head serves consecutive query heads.
        value_kernel: The same shape as ``key_kernel``.
        output_kernel: ``[heads * head_size, width]``.
        heads: The number of query heads.
        query_bias: The bias of the query projection, or None. The other three biases are alike.
        scale: Multiplies the scores. None means ``head_size ** -0.5``.

    Examples:
        >>> layer = sk.CrossAttention.init(jax.random.key(0), 8, heads=2, context_width=3)
        >>> x, memory = sk.pack([np.ones((2, 8))]), sk.pack([np.ones((5, 3))])
        >>> state, y = layer(x, context=memory)
        >>> state.keys.shape, y.values.shape
        ((1, 2, 5, 4), (1, 2, 8))
        >>> jax.vmap(layer.step)(state, jnp.ones((1, 8)))[1].shape
        (1, 8)
    """

    query_kernel: Array
    key_kernel: Array
    value_kernel: Array
    output_kernel: Array
    _: dataclasses.KW_ONLY
    heads: int = dataclasses.field(metadata={"static": True})
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    output_bias: Array | None = None
    scale: float | None = dataclasses.field(default=None, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        checks.integer("heads", self.heads)

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        heads: int,
        context_width: int | None = None,
        key_heads: int | None = None,
        head_size: int | None = None,
        bias: bool = False,
        scale: float | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> CrossAttention:
        """A new layer with random weights.

        By default ``context_width`` is ``width``, ``key_heads`` is ``heads``, and ``head_size`` is
        ``width // heads``.
        """
        width, heads = checks.integer("width", width), checks.integer("heads", heads)
        source = width if context_width is None else checks.integer("context_width", context_width)
        key_heads = heads if key_heads is None else checks.integer("key_heads", key_heads)
        require_multiple("heads", heads, "key_heads", key_heads)
        if head_size is None:
            require_multiple("width", width, "heads", heads)
        size = width // heads if head_size is None else checks.integer("head_size", head_size)
        sizes = _sizes(width, source, heads, key_heads, size)
        return cls(**init_products(key, sizes, bias, dtype), heads=heads, scale=scale)

    @property
    def head_size(self) -> int:
        return self.query_kernel.shape[-1] // self.heads

    @property
    def key_heads(self) -> int:
        return self.key_kernel.shape[-1] // self.head_size

    def division(self) -> Division:
        """Tensor parallelism divides the heads, and the projected context with them."""
        runs = ((self.key_heads, self.head_size),)
        weights = axes_of_products("query")
        for name in ("key", "value"):
            weights[f"{name}_kernel"] = Sections(1, runs, projection=True)
            weights[f"{name}_bias"] = Sections(0, runs)
        cached: Any = Sections(0, ((self.key_heads, 1),))
        state = ContextCache(cached, cached, None)  # type: ignore[arg-type]
        return Division(
            weights, heads=self.heads, counts=("heads",), state=state, bias="output_bias"
        )

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> ContextCache:
        """The state before any context. A context sets its capacity, and not ``max_length``."""
        return self._empty(batch, 0, self.key_kernel.dtype if dtype is None else dtype)

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: ContextCache | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
        kernel: Kernel = "auto",
    ) -> tuple[ContextCache, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``, as any ``Layer`` does.

        ``context`` is ``[rows, time, context_width]``, with the ids of ``x``, in any layout. It
        replaces the one in ``initial_state``, except for an unused id. ``kernel`` chooses the back
        end, as for ``attend``.
        """
        require_ragged("x", x)
        checks.choice("kernel", kernel, KERNELS)
        x = x.with_values(self._checked("x.values", x.values, x.segment_ids.shape))
        cache, sources = initial_state, read_flags(x, False, reset, done)[2]
        if cache is not None:
            cache = self._cache("initial_state", cache, (x.num_segments,), x.values)
        if context is None:
            cache = self._filled(cache)
            return mark_broken((cache, _from_cache(self, x, cache, kernel)), *sources)
        context = self._checked_context(context, x)
        earlier = 0 if cache is None else _capacity(cache)
        capacity = functools.reduce(jax.core.max_dim, (_width(context), earlier, 1))
        results = _from_context(self, x, context, cache, capacity, kernel)
        return mark_broken(results, *sources, context)

    def step(self, state: ContextCache, x: Array) -> tuple[ContextCache, Array]:
        """One step of one example, ``[width]``. It returns the state as it is."""
        x = self._checked("x", x, ())
        cache = KVCache(*self._filled(self._cache("state", state, (), x)))
        return state, self._output(cross_step(self._query(x), cache, scale=self._scale()))

    def _query(self, x: Array) -> Array:
        return project(self, "query", x).reshape(-1, self.head_size)

    def _key_and_value(self, step: Array) -> tuple[Array, ...]:
        projected = project_each(self, ("key", "value"), step)
        return tuple(z.reshape(-1, self.head_size) for z in projected)

    def _output(self, y: Array) -> Array:
        return project(self, "output", y.ravel())

    def _scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        widths = self.query_kernel.shape[-2], self.key_kernel.shape[-2]
        check_products(self, _sizes(*widths, self.heads, self.key_heads, self.head_size))
        require_multiple("heads", self.heads, "key_heads", self.key_heads)
        return checked_input(name, x, leading, widths[0], self.query_kernel)

    def _checked_context(self, context: Ragged, x: Ragged) -> Ragged:
        """The context in the dtype of ``x``, so that mixed precision covers it too."""
        require_same_ids("x", x, "context", context)
        values = checks.array("context.values", context.values)
        checks.floats("context.values", values)
        shape = *context.segment_ids.shape, self.key_kernel.shape[-2]
        checks.shape("context.values", values, shape, "[rows, time, context_width]")
        return context.with_values(jnp.asarray(values, x.values.dtype))

    def _empty(self, batch: tuple[int, ...], capacity: int, dtype: DTypeLike) -> ContextCache:
        shape = (*batch, self.key_heads, capacity, self.head_size)
        return ContextCache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch, jnp.int32)
        )

    def _cache(
        self, name: str, state: ContextCache, batch: tuple[int, ...], x: Array
    ) -> ContextCache:
        if not isinstance(state, ContextCache) or np.ndim(state.keys) < 3:
            raise TypeError(
                f"{name} is a {type(state).__name__}, not the state of a CrossAttention. "
                "Pass the sk.ContextCache that a call with a context returned."
            )
        like = jax.eval_shape(lambda: self._empty(batch, _capacity(state), x.dtype))
        return checks.state(name, state, like, "what a call with a context gives")

    def _filled(self, cache: ContextCache | None) -> ContextCache:
        if cache is None or _capacity(cache) == 0:
            raise ValueError(
                "A CrossAttention has no context to attend to. Pass context=memory to the call. "
                "To step or decode, start from the state that such a call returns."
            )
        return cache


def narrowed(context: Ragged) -> Ragged:
    """The same sequences, in rows as narrow as ``jit`` needs to make a small ``ContextCache``."""
    require_ragged("context", context)
    if (width := _width(context)) == context.segment_ids.shape[1]:
        return context
    return _by_id(*context.to_padded(width), context.segment_mask)


def _width(context: Ragged) -> int:
    """The longest length, rounded up so that few sizes are compiled. Under ``jit``, a whole row."""
    time = context.segment_ids.shape[1]
    if at_most(time, _MIN_CAPACITY) or not is_concrete(context.segment_ids):
        return time
    ids = np.asarray(context.segment_ids)  # NumPy still sees the lengths under remat or scan.
    longest = int(np.unique(ids[ids >= 0], return_counts=True)[1].max(initial=1))
    return min(time, max(_MIN_CAPACITY, 1 << (longest - 1).bit_length()))


def _by_id(values: Array | tuple[Array, ...], lengths: Array, in_use: Array) -> Ragged:
    """Right-padded values as a batch."""
    ids, positions = grid(*jax.tree.leaves(values)[0].shape[:2])
    return assemble(values, jnp.where(positions < lengths[:, None], ids, -1), in_use)


def _capacity(cache: ContextCache) -> int:
    return cache.keys.shape[-2]


def _sizes(
    width: int, context_width: int, heads: int, key_heads: int, size: int
) -> dict[str, tuple[int, int]]:
    many, few = (width, heads * size), (context_width, key_heads * size)
    return {"query": many, "key": few, "value": few, "output": many[::-1]}


@functools.partial(compiling.jit, static_argnames=("capacity", "kernel"))
def _from_context(
    layer: CrossAttention,
    x: Ragged,
    context: Ragged,
    earlier: ContextCache | None,
    capacity: int,
    kernel: Kernel,
) -> tuple[ContextCache, Ragged]:
    steps = select(context.mask, context.values)
    projected = context.with_values(over_slots(layer._key_and_value, steps))
    keys, values = steps_at(projected, *grid(x.num_segments, capacity))
    cache = ContextCache(keys.swapaxes(1, 2), values.swapaxes(1, 2), context.lengths)
    if earlier is not None:
        widths = [(0, 0), (0, 0), (0, capacity - _capacity(earlier)), (0, 0)]
        keys, values = (jnp.pad(leaf, widths) for leaf in earlier[:2])
        in_use = x.segment_mask | context.segment_mask
        cache = select(in_use, cache, ContextCache(keys, values, earlier.length))
    return cache, _attend(layer, x, projected, kernel)


@functools.partial(compiling.jit, static_argnames="kernel")
def _from_cache(layer: CrossAttention, x: Ragged, cache: ContextCache, kernel: Kernel) -> Ragged:
    steps = cache.keys.swapaxes(1, 2), cache.values.swapaxes(1, 2)
    y = _attend(layer, x, _by_id(steps, cache.length, jnp.ones_like(x.segment_mask)), kernel)
    bad = (cache.length < 0) | (cache.length > _capacity(cache))
    return y.with_values(mark_invalid(take(bad, x.segment_ids), y.values))


def _attend(layer: CrossAttention, x: Ragged, projected: Ragged, kernel: Kernel) -> Ragged:
    queries = x.with_values(over_slots(layer._query, select(x.mask, x.values)))
    keys, values = map(projected.with_values, projected.values)
    y = attend(queries, keys, values, scale=layer._scale(), kernel=kernel)
    return x.with_values(select(x.mask, over_slots(layer._output, y.values)))
