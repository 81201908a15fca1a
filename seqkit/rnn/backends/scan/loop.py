"""The loop over the steps of one block. For a ``Cell``, matmuls are hoisted out where possible.

Plain autodiff of a scan adds a small matmul to the recurrent kernel's gradient at every step. To
avoid that, the derivative is written out in forward mode. The primal loop records the result of
each recurrent matmul ``h @ kernel``. The kernel's tangent then enters as one large matmul, ``h @
d_kernel`` for all steps at once, and a second, linear loop treats the kernel as constant. JAX
transposes this into a backward loop with one small matmul a step, followed by one large matmul for
the kernel's gradient. Since it is a ``custom_jvp``, it can be differentiated again.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from seqkit._base import meshes
from seqkit._base.arrays import PyTree, select, widen, zeros
from seqkit.rnn.backends.scan.tuning import Tuning
from seqkit.rnn.cells.base import Cell, Product, Step, input_dtype, product_with

Kernels = tuple[Array, ...]
_Arguments = tuple[Cell, Kernels, PyTree, "Steps"]


class Steps(NamedTuple):
    """The loop's inputs. Every leaf is ``[time, rows, ...]``."""

    x: PyTree
    fresh: Array
    """Where the carried state is dropped before the step."""
    start: PyTree
    """The state to use there instead, or None for zeros."""


def entering(state: PyTree, steps: Steps) -> PyTree:
    """Returns the state that a step starts from: the carried one, or ``start`` if it is fresh."""
    return select(~steps.fresh, state, steps.start)


def scan_steps(step: Step, state: PyTree, steps: Steps, unroll: int) -> tuple[PyTree, PyTree]:
    """Runs ``step`` along every row. Returns the state after each step, and each output."""
    return scan_rows(jax.vmap(step), state, steps, unroll)


def scan_rows(step: Step, state: PyTree, steps: Steps, unroll: int) -> tuple[PyTree, PyTree]:
    """Like ``scan_steps``, for a step that takes all rows at once."""

    def body(state: PyTree, now: Steps) -> tuple[PyTree, PyTree]:
        new, y = step(entering(state, now), now.x)
        state = jax.tree.map(meshes.placed_as, new, state)
        return state, (state, y)

    return lax.scan(body, state, steps, unroll=unroll)[1]


def scan_cell(cell: Cell, state: PyTree, steps: Steps, tuning: Tuning) -> tuple[PyTree, PyTree]:
    """Like ``scan_steps``, for a cell."""
    kernels = tuple(kernel.astype(input_dtype(steps.x)) for kernel in cell.recurrent_kernels())
    steps = steps._replace(x=_over_slots(cell.project, steps.x))
    scan = _scan if _can_hoist(cell, kernels, state, steps) else _scan.fun
    states, ys = scan(tuning, cell, kernels, state, steps)
    return states, jax.tree.leaves(states)[ys.leaf] if isinstance(ys, _InState) else ys


def _can_hoist(cell: Cell, kernels: Kernels, state: PyTree, steps: Steps) -> bool:
    """Whether the step calls each recurrent matmul exactly once, and outside any JAX transform."""
    calls: list[tuple[int, bool]] = []

    def trial(state: PyTree, x: PyTree) -> None:
        trace = get_opaque_trace_state()

        def product(k: int, h: Array, plus: Array | None = None) -> Array:
            calls.append((k, get_opaque_trace_state() == trace))
            return product_with(kernels[k])(h, plus)

        cell.step(state, x, *(functools.partial(product, k) for k in range(len(kernels))))

    jax.eval_shape(lambda: trial(zeros((), state, 1), zeros((), steps.x, 2)))
    return sorted(calls) == [(k, True) for k in range(len(kernels))]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _InState:
    """Marks an output that is also a leaf of the state, so that the loop stores it only once."""

    leaf: int


def _step(
    cell: Cell, state: PyTree, x: PyTree, products: Iterable[Product]
) -> tuple[PyTree, PyTree]:
    state, y = cell.step(state, x, *products)
    return state, next((_InState(i) for i, a in enumerate(jax.tree.leaves(state)) if a is y), y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan(
    tuning: Tuning, cell: Cell, kernels: Kernels, state: PyTree, steps: Steps
) -> tuple[PyTree, PyTree]:
    products = [product_with(kernel) for kernel in kernels]
    return scan_steps(lambda state, x: _step(cell, state, x, products), state, steps, tuning.unroll)


@_scan.defjvp
def _scan_jvp(tuning: Tuning, primals: _Arguments, tangents: _Arguments) -> tuple[PyTree, PyTree]:
    cell, kernels, state, steps = primals
    d_cell, d_kernels, d_state, d_steps = tangents

    def record(state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        state, y, calls = _watch(cell, state, x, [product_with(kernel) for kernel in kernels])
        return state, (y, [call.result for call in calls])

    states, (ys, results) = scan_steps(record, state, steps, tuning.unroll)
    carried = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), state, states)
    before = entering(carried, steps)
    if not tuning.keep_products:
        _, (_, results) = _over_slots(record, before, steps.x)

    def direct_tangents(state: PyTree, x: PyTree, d_x: PyTree, results: list[Array]) -> list[Array]:
        """Returns the part of each matmul's tangent that does not come through the state."""
        calls = _watch(cell, state, x, [functools.partial(_constant, r) for r in results])[2]
        pairs = zip(calls, d_kernels, strict=True)
        return [product_with(d_k)(call.h, _counterpart(call.plus, x, d_x)) for call, d_k in pairs]

    direct = _over_slots(direct_tangents, before, steps.x, d_steps.x, results)

    # Transpose the kernels once here, so that the backward loop does not do it in every step.
    transposed = lax.optimization_barrier([kernel.T for kernel in kernels])

    def replay(
        results: list[Array], cell: Cell, state: PyTree, x: PyTree, direct: list[Array]
    ) -> tuple[PyTree, PyTree]:
        return _step(
            cell, state, x, map(functools.partial(_replayed, x), transposed, results, direct)
        )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def linear(d_state: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
        before, x, results, d_now, direct = now
        _, (d_state, d_y) = jax.jvp(
            functools.partial(jax.vmap(replay, (0, None, 0, 0, 0)), results),
            (cell, before, x, jax.tree.map(jnp.zeros_like, results)),
            (d_cell, entering(d_state, d_now), d_now.x, direct),
        )
        return d_state, (d_state, d_y)

    inputs = before, steps.x, results, d_steps._replace(fresh=steps.fresh), direct
    return (states, ys), lax.scan(linear, d_state, inputs, unroll=tuning.unroll)[1]


class _Call(NamedTuple):
    h: Array
    plus: Array | None
    result: Array


def _watch(
    cell: Cell, state: PyTree, x: PyTree, products: Sequence[Product]
) -> tuple[PyTree, Array, list[_Call]]:
    """Runs a step, and also returns the inputs and the result of each recurrent matmul."""
    calls: dict[int, _Call] = {}

    def watched(k: int, h: Array, plus: Array | None = None) -> Array:
        calls[k] = _Call(h, plus, products[k](h, plus))
        return calls[k].result

    count = range(len(products))
    state, y = _step(cell, state, x, (functools.partial(watched, k) for k in count))
    return state, y, [calls[k] for k in count]


def _counterpart(plus: Array | None, x: PyTree, other: PyTree) -> Array | None:
    """If ``plus`` is a leaf of the projected input ``x``, returns the same leaf of ``other``.

    The tangent of such a term is added outside the loop, which leaves the backward loop one array
    fewer to write.
    """
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(other), strict=True)
    return next((other_leaf for leaf, other_leaf in pairs if leaf is plus), None)


def _constant(result: Array, h: Array, plus: Array | None = None) -> Array:
    return result


def _replayed(x: PyTree, transposed: Array, result: Array, direct: Array) -> Product:
    """Returns a matmul that reuses the recorded result, so that only its tangent is computed."""

    def product(h: Array, plus: Array | None = None) -> Array:
        again = widen(jnp.inner(h.astype(transposed.dtype), transposed)) + direct
        if plus is not None and _counterpart(plus, x, x) is None:
            again += plus
        return _with_tangent_of(result, again)

    return product


@jax.custom_jvp
def _with_tangent_of(value: Array, other: Array) -> Array:
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _over_slots(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Maps over time and rows as one axis, so that vector-matrix products become one matmul."""
    time, rows = jax.tree.leaves(args)[0].shape[:2]
    flat = jax.tree.map(lambda a: a.reshape(time * rows, *a.shape[2:]), args)
    return jax.tree.map(lambda a: a.reshape(time, rows, *a.shape[1:]), jax.vmap(function)(*flat))
