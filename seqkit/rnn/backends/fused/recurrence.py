"""The time loop and its gradient: one kernel for each, with large XLA matmuls around them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from seqkit._base.arrays import select, varying_as, widen
from seqkit.rnn.backends.fused import steps
from seqkit.rnn.backends.fused.steps import Form


def recur(form: Form, kernel: Array, x: Array, fresh: Array, start: Array | None) -> list[Array]:
    """Returns every step's ``h`` and any separate memory, each ``[time, rows, hidden]``.

    Args:
        form: The kind of cell.
        kernel: float32 ``[hidden, products * hidden]``, multiplied in the dtype of ``x``.
        x: ``[time, rows, 4 * hidden]``: each gate's pre-activation, without its recurrent term.
        fresh: ``[time, rows]``: steps that start from ``start``, with no recurrent term.
        start: ``[time, rows, hidden]``, or None for zeros.
    """
    hidden = len(kernel)
    weights = kernel.astype(x.dtype).T.reshape(-1, hidden, hidden)
    dtypes = [x.dtype, jnp.float32][: 1 + form.separate_memory]
    outputs = [jax.ShapeDtypeStruct((*fresh.shape, hidden), dtype) for dtype in dtypes]
    inputs = [x] if start is None else [x, start]
    return _sweep(steps.forward(form, x.dtype), weights, fresh, inputs, outputs, reverse=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def replay(
    form: Form, kernel: Array, x: Array, fresh: Array, start: Array | None, kept: list[Array]
) -> list[Array]:
    """A differentiable ``recur``, for a caller that has already computed its result, ``kept``."""
    return kept


def _replay_forward(form: Form, *primals: Any) -> tuple[list[Array], tuple[Any, ...]]:
    arguments = custom_vjp_primal_tree_values(primals)
    return arguments[-1], arguments


def _replay_backward(
    form: Form, arguments: tuple[Any, ...], d_states: list[Any]
) -> tuple[Array | None, ...]:
    kernel, x, fresh, start, states = arguments
    d_states = [None if isinstance(d, SymbolicZero) else d for d in d_states]
    h = select(~fresh, jnp.roll(states[0], 1, axis=0))
    memory = select(~fresh, jnp.roll(states[-1], 1, axis=0), start)
    gates = plus_products(x, h, kernel)

    d_h = jnp.zeros_like(h) if d_states[0] is None else d_states[0]
    inputs = [gates, memory, d_h, *(d for d in d_states[1:] if d is not None)]
    outputs = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, start) if a is not None]
    # No gradient flows back from a fresh step. The first step is fresh, so wrapping round is safe.
    cut = jnp.roll(fresh, -1, axis=0)
    step = steps.backward(form, start is not None)
    d_gates, *d_memory = _sweep(
        step, kernel.astype(x.dtype)[None], cut, inputs, outputs, reverse=True
    )

    d_products = d_gates[..., : kernel.shape[1]]
    d_kernel = jnp.einsum("trh,trg->hg", h, d_products, preferred_element_type=jnp.float32)
    return d_kernel, d_gates, None, select(fresh, d_memory[0]) if d_memory else None, None


replay.defvjp(_replay_forward, _replay_backward, symbolic_zeros=True)


def plus_products(x: Array, h: Array, kernel: Array) -> Array:
    """Adds ``h @ kernel`` to the leading columns of the gates ``x``."""
    products = widen(h @ kernel.astype(h.dtype))
    rest = x.shape[-1] - products.shape[-1]
    return (widen(x) + jnp.pad(products, ((0, 0), (0, 0), (0, rest)))).astype(x.dtype)


def _sweep(
    step: steps.Step,
    weights: Array,
    cut: Array,
    inputs: list[Array],
    outputs: list[jax.ShapeDtypeStruct],
    reverse: bool,
) -> list[Array]:
    from seqkit.rnn.backends.fused.sweep import sweep  # Importing Pallas takes half a second.

    return varying_as(sweep(step, weights, cut, inputs, outputs, reverse=reverse), inputs)
