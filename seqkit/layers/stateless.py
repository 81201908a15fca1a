"""Layers with no state, which apply the same function at every step."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, select, widen
from seqkit._base.division import Division
from seqkit._base.mapping import over_slots
from seqkit._base.numerics import rms_norm
from seqkit._base.summary import layer_repr, summary
from seqkit.layers.containers import register_container
from seqkit.layers.dense import (
    axes_of_products,
    check_products,
    checked_input,
    init_products,
    project,
    project_each,
    require_floating,
)
from seqkit.layers.parallel import tensor_parallel
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, read_flags

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    # PyTorch's form. JAX's uses erfc, which is slower on a CPU.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class Stateless(abc.ABC):
    """A subclass defines ``_apply`` for one step. Its state is ``()``, so flags change nothing."""

    @abc.abstractmethod
    def _apply(self, x: PyTree) -> PyTree: ...

    def _checked(self, name: str, x: PyTree, leading: tuple[int, ...]) -> PyTree:
        return x

    def _map(self, x: Ragged) -> Ragged:
        """Applies the layer to every slot. ``_apply`` must be safe on the zeros at padding."""
        return mark_broken(x.with_values(_on_steps(self, x.mask, x.values)), x)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: tuple[()] | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[tuple[()], Ragged]:
        """Runs at every step of ``x``, as any ``Layer`` does."""
        require_ragged("x", x)
        if initial_state is not None:
            checks.state("initial_state", initial_state, ())
        *_, sources = read_flags(x, False, reset, done)
        y = self._map(x.with_values(self._checked("x.values", x.values, x.segment_ids.shape)))
        # _map has already dealt with a broken layout of x, which boolean flags share.
        return (), mark_broken(y, *(s for s in sources if s.segment_ids is not x.segment_ids))

    def step(self, state: tuple[()], x: PyTree) -> tuple[tuple[()], PyTree]:
        """One step of one example."""
        return checks.state("state", state, ()), self._apply(self._checked("x", x, ()))

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> tuple[()]:
        return ()


@compiling.jit
def _on_steps(layer: Stateless, real: Array, values: Array) -> Array:
    return select(real, over_slots(layer._apply, select(real, values)))


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class Stepwise(Stateless):
    """A function of one step as a ``Layer``. It is applied as by ``Ragged.map``.

    Attributes:
        function: Any callable. If it is a pytree, such as a ``jax.tree_util.Partial`` or an Equinox
            module, its arrays are the layer's weights.

    Examples:
        >>> sk.Stepwise(jnp.square)(sk.pack([[2, 3], [4]]))[1].values.tolist()
        [[4, 9], [16, 0]]
    """

    function: Callable[[PyTree], PyTree]

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        held = jax.tree.map(lambda leaf: Function(leaf) if callable(leaf) else leaf, self.function)
        object.__setattr__(self, "function", held)

    def _apply(self, x: PyTree) -> PyTree:
        if not callable(self.function):
            raise TypeError(f"function is a {type(self.function).__name__}. Pass a callable.")
        return self.function(x)

    def _map(self, x: Ragged) -> Ragged:
        return x.map(self._apply)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """A plain function as a pytree with no leaves, so that ``jit`` and ``grad`` ignore it."""

    function: Callable[..., PyTree] = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return summary(self.function)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RMSNorm(Stateless):
    """RMS normalisation: ``gain * x / sqrt(mean(x ** 2) + epsilon)``, in float32 or wider.

    Attributes:
        gain: ``[width]``, or None for no gain.
        epsilon: Keeps the result finite for an input of zeros.

    Examples:
        >>> sk.RMSNorm.init(2, epsilon=0.0).step((), jnp.array([4.0, -4.0]))[1].round(3).tolist()
        [1.0, -1.0]
    """

    gain: Array | None
    epsilon: float = dataclasses.field(default=1e-6, metadata={"static": True})

    __repr__ = layer_repr

    @classmethod
    def init(cls, width: int, *, epsilon: float = 1e-6, dtype: DTypeLike = jnp.float32) -> RMSNorm:
        """A new norm, with a gain of 1."""
        require_floating(dtype)
        return cls(jnp.ones(checks.integer("width", width), dtype), float(epsilon))

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        x = checks.array(name, x)
        like = x if self.gain is None else self.gain
        return checked_input(name, x, leading, like.shape[-1] if like.ndim else 1, like)

    def _apply(self, x: Array) -> Array:
        y = rms_norm(widen(x), self.epsilon)
        return (y if self.gain is None else y * self.gain.astype(y.dtype)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@tensor_parallel
class MLP(Stateless):
    """A feed-forward block, by default gated as in SwiGLU (Shazeer, 2020):

        h = activation(x @ gate_kernel) * (x @ input_kernel)
        h = activation(x @ input_kernel)    # if there is no gate
        y = h @ output_kernel

    Attributes:
        input_kernel: ``[width, hidden]``.
        output_kernel: ``[hidden, width]``.
        gate_kernel: ``[width, hidden]``, or None.
        input_bias: ``[hidden]``, or None.
        output_bias: ``[width]``, or None.
        gate_bias: ``[hidden]``, or None.
        activation: "silu", "gelu", "gelu_tanh" or "relu".

    Examples:
        >>> sk.MLP.init(jax.random.key(0), 8, 16, gated=False, activation="relu")
        MLP(input_kernel=float32[8, 16], output_kernel=float32[16, 8], activation='relu')
    """

    input_kernel: Array
    output_kernel: Array
    gate_kernel: Array | None = None
    input_bias: Array | None = None
    output_bias: Array | None = None
    gate_bias: Array | None = None
    activation: str = dataclasses.field(default="silu", metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        checks.choice("activation", self.activation, _ACTIVATIONS)

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        hidden: int,
        *,
        gated: bool = True,
        activation: str = "silu",
        bias: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> MLP:
        """A new layer, with ``hidden`` inner units."""
        width, hidden = checks.integer("width", width), checks.integer("hidden", hidden)
        sizes = {"input": (width, hidden), "output": (hidden, width)}
        sizes |= {"gate": (width, hidden)} if gated else {}
        return cls(**init_products(key, sizes, bias, dtype), activation=activation)

    def division(self) -> Division:
        """Tensor parallelism divides the hidden units."""
        return Division(axes_of_products("input", "gate"), bias="output_bias")

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        width, hidden = self.input_kernel.shape[-2:]
        sizes = {"input": (width, hidden), "gate": (width, hidden)}
        check_products(self, {**sizes, "output": (hidden, self.output_kernel.shape[-1])})
        return checked_input(name, x, leading, width, self.input_kernel)

    def _apply(self, x: Array) -> Array:
        names = ("input",) if self.gate_kernel is None else ("input", "gate")
        return project(self, "output", _activate(self.activation, *project_each(self, names, x)))


@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _activate(name: str, h: Array, gate: Array | None = None) -> Array:
    """The backward pass recomputes this, instead of keeping several float32 intermediates."""
    activation = _ACTIVATIONS[name]
    y = activation(widen(h)) if gate is None else widen(h) * activation(widen(gate))
    return y.astype(h.dtype)
