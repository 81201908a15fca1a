"""Loops that JAX lacks: one that stops early but has a gradient, and a scan of any length."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import PyTree, flatten, is_symbolic, select

Carry = TypeVar("Carry")


def until(
    is_over: Callable[[Carry, Array], Array],
    advance: Callable[[Carry, Array], Carry],
    carry: Carry,
    turns: int,
) -> Carry:
    """Applies ``advance(carry, turn)`` up to ``turns`` times, until ``is_over(carry, turn)``.

    JAX cannot transpose a ``while_loop``, so a derivative takes all the turns, in a scan. Turns
    after it is over must therefore change nothing that matters.
    """
    closed = jax.make_jaxpr(lambda *given: advance(*given))(carry, jnp.int32(0))
    structure = flatten(carry)[1]

    def step(consts: list[Array], carry: Carry, turn: Array) -> Carry:
        leaves = jax.core.eval_jaxpr(closed.jaxpr, consts, *jax.tree.leaves(carry), turn)
        return structure.unflatten(leaves)

    def goes_on(state: tuple[Carry, Array]) -> Array:
        more = (~is_over(*state)).astype(jnp.int32)
        # A step may exchange data between devices, so they all stop together.
        axes = jax.sharding.get_abstract_mesh().manual_axes
        return (state[1] < turns) & ((lax.pmax(more, axes) if axes else more) > 0)

    @jax.custom_jvp
    def early(consts: list[Array], carry: Carry) -> Carry:
        start = carry, jnp.int32(0)
        return lax.while_loop(goes_on, lambda s: (step(consts, *s), s[1] + 1), start)[0]

    def whole(consts: list[Array], carry: Carry) -> Carry:
        each = jnp.arange(turns, dtype=jnp.int32)
        return lax.scan(lambda carry, turn: (step(consts, carry, turn), None), carry, each)[0]

    early.defjvp(lambda primals, tangents: jax.jvp(whole, primals, tangents))
    return early(list(closed.consts), carry)


def associative_scan(join: Callable[[PyTree, PyTree], PyTree], tree: PyTree) -> PyTree:
    """``lax.associative_scan``, which goes one step at a time if the length is symbolic."""
    if not is_symbolic(jax.tree.leaves(tree)[0].shape[0]):
        return lax.associative_scan(join, tree)

    def step(carry: tuple[Array, PyTree], later: PyTree) -> tuple[tuple[Array, PyTree], PyTree]:
        joined = select(carry[0], later, join(carry[1], later))
        return (jnp.array(False), joined), joined

    return lax.scan(step, (jnp.array(True), jax.tree.map(lambda leaf: leaf[0], tree)), tree)[1]
