"""Recurrences that are linear in their state, and so can run in parallel over time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from seqkit import _checks
from seqkit._arrays import (
    PyTree,
    align,
    common_dtype,
    flatten_slots,
    select,
    take,
    wide,
    widen,
)
from seqkit.ragged import Ragged, laid_out_like
from seqkit.rnn import schedule
from seqkit.rnn.arguments import stream_flags
from seqkit.rnn.cell import Cell, Product


def linear_recurrence(
    a: Ragged,
    b: Ragged,
    *,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    done: ArrayLike | None = None,
) -> tuple[Array, Ragged]:
    """Computes ``h = a[t] * h + b[t]`` along every sequence, in parallel over time.

    It multiplies runs of ``a`` together, so their product must stay finite, as it does for decays.
    The options, and what is returned, are as in ``dynamic_rnn``. The final state is float32 or
    wider.

    Args:
        a: ``[rows, time, ...]``, with the lengths of ``b``. Its step may be a scalar, or have
            axes of size 1.
        b: ``[rows, time, ...]``. The outputs are laid out like it.

    Examples:
        >>> rewards = sk.pack([[1.0, 0.0, 4.0], [2.0]], rows=1)
        >>> discount = rewards.with_values(jnp.full((1, 4), 0.5))
        >>> sk.linear_recurrence(discount, rewards, reverse=True)[1].values.tolist()
        [[2.0, 2.0, 4.0, 2.0]]
    """
    decay = _checks.array("a.values", laid_out_like("a", a, "b", b).values)
    values = _checks.array("b.values", b.values)
    _checks.floats("a or b", (decay, values))
    decay = align(decay, values) if decay.ndim == 2 else decay
    if decay.ndim != values.ndim or any(
        n not in (1, m) for n, m in zip(decay.shape, values.shape, strict=True)
    ):
        raise ValueError(f"a has steps {decay.shape[2:]}. Pass scalars, or b's {values.shape[2:]}.")
    dtype = common_dtype(decay, values)
    initial: Any = initial_state
    if initial is not None:
        zero = jnp.zeros((b.num_segments, *values.shape[2:]), wide(dtype))
        initial = _checks.array("initial_state", initial)
        initial = (
            jnp.full_like(zero, initial) if initial.ndim == 0 else jnp.asarray(initial, zero.dtype)
        )
        _checks.shape("initial_state", initial, zero.shape, "[num_segments, ...]")
    x = b.with_values((decay.astype(wide(dtype)), values.astype(wide(dtype))))
    flags = stream_flags(b, reverse, reset, done)
    finals, states = _run(x, initial, *flags, bool(reverse))
    return finals, b.with_values(states.astype(dtype))


class LinearCell(Cell):
    """A cell whose step is ``h = a * h + b``, where ``project`` makes ``a`` and ``b`` of the input.

    Its state adds up over many steps, so it is float32 or wider.
    """

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> Array:
        return widen(super().zero_state(*batch, dtype=dtype))

    def recurrent_kernels(self) -> tuple[Array, ...]:
        return ()

    def step(self, state: Array, projected: PyTree, *products: Product) -> tuple[Array, Array]:
        a, b = projected
        h = widen(a) * state + widen(b)
        return h, h.astype(b.dtype)


@functools.partial(jax.jit, static_argnames=("reverse", "with_states"))
def run_cell(
    cell: LinearCell,
    x: Ragged,
    initial: Array | None,
    reset: Array | None,
    done: Array | None,
    reverse: bool,
    with_states: bool,
) -> tuple[Array, Ragged]:
    """``dynamic_rnn`` in parallel over time, on checked arguments."""
    a, b = jax.vmap(jax.vmap(cell.project))(select(x.mask, x.values))
    finals, states = _run(x.with_values((a, b)), initial, reset, done, reverse)
    ys = states.astype(b.dtype)
    states = states if done is None else select(~done, states)
    return finals, x.with_values((ys, states) if with_states else ys)


@functools.partial(jax.jit, static_argnames="reverse")
def _run(
    x: Ragged, initial: Array | None, reset: Array | None, done: Array | None, reverse: bool
) -> tuple[Array, Array]:
    """The final states, and every step's, of ``h = a * h + b``. The values are ``(a, b)``."""
    slots = schedule.whole(x.segment_ids, reverse, reset, done, len(x.segment_ids))
    at, fresh, load, _ = slots
    a, b = widen(take(flatten_slots(x.values), at, distinct=True))
    if initial is not None:
        b += select(load >= 0, a) * take(initial, load, distinct=True)

    def join(earlier: PyTree, later: PyTree) -> PyTree:
        # Selecting before multiplying keeps a NaN out of the gradients too.
        a, b = select(~later[0], earlier[1:])
        through = select(~later[0], later[1])
        return earlier[0] | later[0], through * a, through * b + later[2]

    states = lax.associative_scan(join, (fresh, a, b))[2]
    return schedule.finals(x, slots, states, initial), schedule.in_rows(x, states, reverse)
