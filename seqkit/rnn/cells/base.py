"""The base class of cells whose matmuls ``dynamic_rnn`` can hoist out of the loop."""

import abc
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, hardware
from seqkit._base.arrays import PyTree, flatten, is_floating, multiply_dtype, wide, widen
from seqkit._base.summary import layer_repr
from seqkit.ops.matmul import matmul, plain_matmul

Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
"""A cell as a plain function of one example: ``(state, x) -> (state, y)``."""
Activation: TypeAlias = str | Callable[[Array], Array]
_Method = TypeVar("_Method", bound=Callable[..., Any])

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # The same function as 1 / (1 + exp(-x)), which XLA evaluates at half the speed.
    "sigmoid": lambda x: 0.5 * jnp.tanh(0.5 * x) + 0.5,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "identity": lambda x: x,
}
# A step that is called directly may use the native matmul. Inside the scan it stays plain JAX.
_outside_a_loop = contextvars.ContextVar("outside_a_loop", default=False)


class Product(Protocol):
    """Computes ``h @ kernel + plus`` for one recurrent kernel, in float32 or wider."""

    def __call__(self, h: Array, plus: Array | None = None) -> Array: ...


def _not_as_labels(call: _Method) -> _Method:
    """Explains the call that Optax makes when a cell-shaped tree of labels is passed to it."""

    @functools.wraps(call)
    def checked(cell: object, *args: object, **kwargs: object) -> object:
        if len(args) == 1 and not kwargs and isinstance(args[0], Cell):
            raise TypeError(
                f"A {type(cell).__name__} was called on a cell, not on a state and an input. "
                "Optax calls labels that are callable, so if this is a tree of labels for "
                "optax.partition, pass `lambda _: labels`."
            )
        return call(cell, *args, **kwargs)

    return cast(_Method, checked)


class Cell(abc.ABC):
    """One recurrent step, in two parts: what depends only on the input, and the rest.

    A subclass is a pytree with an ``input_kernel``, a ``recurrent_kernel`` and a ``bias``. It
    defines ``step``, and multiplies by its recurrent kernels only through the ``products`` that
    ``step`` is given. ``dynamic_rnn`` can then project all inputs at once, and compute each
    kernel's gradient in one large matmul after the loop.
    """

    input_kernel: Array
    recurrent_kernel: Array
    bias: Array

    def __init_subclass__(cls, **options: object) -> None:
        """Sets each subclass's repr. Otherwise ``dataclass`` adds one that prints every weight."""
        super().__init_subclass__(**options)
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    __repr__ = layer_repr

    @property
    def input_size(self) -> int:
        return self.input_kernel.shape[-2]

    @property
    def hidden_size(self) -> int:
        return self.recurrent_kernel.shape[-2]

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> PyTree:
        """Zeros ``[*batch, hidden]``, for inputs of ``dtype`` (by default the weights').

        A subclass may return other values. Sequences start from them, and resets go back to them.
        """
        dtype = jnp.result_type(self.input_kernel.dtype) if dtype is None else dtype
        return jnp.zeros((*batch, self.hidden_size), dtype)

    def project(self, x: PyTree) -> PyTree:
        """The part of a step that needs no state, for one input ``[input_size]``.

        A subclass that overrides it may take any pytree, such as ``(x, dt)``. Its first array of
        floats then sets the precision.
        """
        return product_with(self.input_kernel, x.dtype)(x, self.bias.astype(wide(x.dtype)))

    def recurrent_kernels(self) -> tuple[Array, ...]:
        """The matrices that multiply the state. ``step`` gets one of its ``products`` for each."""
        return (self.recurrent_kernel,)

    @abc.abstractmethod
    def step(self, state: PyTree, projected: PyTree, *products: Product) -> tuple[PyTree, Array]:
        """The next state and the output of one example.

        ``products[i](h)`` multiplies ``h`` by the ``i``-th recurrent kernel. The kernels' gradients
        are hoisted out of the loop if the step calls each product exactly once, and not from inside
        a transform such as ``lax.cond`` or ``jax.checkpoint``. Otherwise the cell runs as a plain
        function would.
        """

    def check(self) -> None:  # noqa: B027  # Optional, so not abstract.
        """Raises if the weights do not fit together."""

    @_not_as_labels
    def __call__(self, state: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        """Takes one step of one example: ``x`` is ``[input_size]``. Use ``vmap`` for a batch."""
        parts = jax.tree.leaves(x)
        several = not hasattr(x, "dtype") and (isinstance(x, dict) or any(map(np.ndim, parts)))
        x = jax.tree.map(jnp.asarray, x) if several else checks.array("x", x)
        dtype = compute_dtype(self, x, "x")
        if not several:
            axes = "one example (vmap maps a batch), [input_size]"
            checks.shape("x", x, (self.input_size,), axes)
        state = checks.state(
            "state", state, self.zero_state(dtype=dtype), "one example's, [hidden]"
        )
        token = _outside_a_loop.set(True)
        try:
            return plain_step(self, state, cast_input(x, dtype))
        finally:
            _outside_a_loop.reset(token)


def plain_step(cell: Cell, state: PyTree, x: PyTree) -> tuple[PyTree, Array]:
    products = [product_with(k, input_dtype(x)) for k in cell.recurrent_kernels()]
    return cell.step(state, cell.project(x), *products)


def input_dtype(x: PyTree) -> np.dtype:
    """The dtype of a cell's input: that of its first array of floats."""
    return next(filter(is_floating, jax.tree.leaves(x))).dtype


def cast_input(x: PyTree, dtype: np.dtype) -> PyTree:
    """Casts an input's first array of floats. Others, such as timestamps, keep their precision."""
    leaves, structure = flatten(x)
    first = list(map(is_floating, leaves)).index(True)
    leaves[first] = jnp.asarray(leaves[first]).astype(dtype)
    return structure.unflatten(leaves)


def product_with(kernel: Array, dtype: DTypeLike | None = None) -> Product:
    """The ``Product`` with a kernel. It multiplies in ``dtype``, by default the kernel's."""

    def product(h: Array, plus: Array | None = None) -> Array:
        h = h.astype(kernel.dtype if dtype is None else dtype)
        result = widen((matmul if _outside_a_loop.get() else plain_matmul)(h, kernel))
        return result if plus is None else result + plus

    return product


def compute_dtype(cell: Cell, x: PyTree, name: str) -> np.dtype:
    """Checks a cell and its input, and returns the dtype to multiply in."""
    cell.check()
    if not hasattr(x, "dtype") and type(cell).project.__module__.startswith("seqkit."):
        raise TypeError(
            f"{name} is a {type(x).__name__}, but {type(cell).__name__} takes one array. "
            "Join the parts with jnp.concatenate, or subclass it with a project that takes them."
        )
    leaves = jax.tree.leaves(x)
    if not any(map(is_floating, leaves)):
        dtypes = " and ".join(str(leaf.dtype) for leaf in leaves) or "None"
        raise TypeError(
            f"{name} has dtype {dtypes}, but {type(cell).__name__} takes floats. "
            "Embed token ids with sk.lookup, or cast the values."
        )
    return multiply_dtype(next(filter(is_floating, leaves)), cell.input_kernel)


def activation_named(name: str, activation: Activation) -> Callable[[Array], Array]:
    if callable(activation):
        return activation
    checks.choice(name, activation, _ACTIVATIONS)
    return _ACTIVATIONS[activation]


def activate(z: Array, *activations: Activation) -> list[Array]:
    """Splits ``z`` into equal blocks, and gives each its own activation.

    On a CPU, sigmoids and tanhs become one ``tanh`` over all of ``z``. XLA vectorises that loop
    well, but not one with several, so this halves the time of an LSTM's forward step. On a GPU it
    would launch one more kernel.
    """
    count = len(activations)
    if not hardware.on_cpu() or not all(name in ("sigmoid", "tanh") for name in activations):
        blocks = zip(activations, jnp.split(z, count), strict=True)
        return [activation_named("activation", name)(block) for name, block in blocks]
    scales = [0.5 if name == "sigmoid" else 1 for name in activations]
    squashed = jnp.tanh(z * np.repeat(scales, len(z) // count).astype(z.dtype))
    scaled = zip(scales, jnp.split(squashed, count), strict=True)
    return [block if scale == 1 else 0.5 * block + 0.5 for scale, block in scaled]


def materialised(*gates: Array) -> Sequence[Array]:
    """On a CPU, makes XLA compute gates of equal size in full before it uses them.

    XLA would fuse their ``tanh`` into the state's update, and not vectorise the result. It fuses
    nothing across a concatenation. This halves the time of a GRU's forward step.
    """
    if not hardware.on_cpu():
        return gates
    return jnp.split(jax.lax.optimization_barrier(jnp.concatenate(gates)), len(gates))


def check_gates(cell: Cell, gates: int) -> None:
    """Checks the three weights of a cell that has ``gates`` blocks of ``hidden`` columns."""
    for name in ("input_kernel", "recurrent_kernel"):
        kernel = getattr(cell, name)
        if len(np.shape(kernel)) != 2:
            raise ValueError(
                f"{name} has shape {np.shape(kernel)}. Pass [inputs, {gates} * hidden], "
                "and use jax.vmap over a stack of cells."
            )
    width = gates * cell.hidden_size
    for name, expected, axes in [
        ("recurrent_kernel", (cell.hidden_size, width), f"[hidden, {gates} * hidden]"),
        ("input_kernel", (cell.input_size, width), f"[inputs, {gates} * hidden]"),
        ("bias", (width,), f"[{gates} * hidden]"),
    ]:
        checks.shape(name, getattr(cell, name), expected, axes)


def init_kernels(
    key: Array, input_size: int, hidden_size: int, gates: int, dtype: DTypeLike
) -> tuple[Array, Array]:
    """A Glorot-uniform input kernel, and a recurrent kernel with orthonormal rows."""
    input_size = checks.integer("input_size", input_size)
    hidden_size = checks.integer("hidden_size", hidden_size)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}. Pass a floating-point dtype.")
    first, second = jax.random.split(key)
    width, init = gates * hidden_size, jax.nn.initializers
    return (
        init.glorot_uniform()(first, (input_size, width), wide(dtype)).astype(dtype),
        init.orthogonal()(second, (hidden_size, width), wide(dtype)).astype(dtype),
    )
