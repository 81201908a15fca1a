"""Loops that JAX lacks: a differentiable early exit, and a prefix scan of symbolic length."""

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
    iterations: int,
) -> Carry:
    """Applies ``advance(carry, i)`` up to ``iterations`` times, until ``is_over(carry, i)``.

    JAX cannot transpose a ``while_loop``, so under differentiation every iteration runs, in a scan.
    Once ``is_over`` is true, further iterations must therefore leave the results unchanged.
    """
    closed = jax.make_jaxpr(lambda *given: advance(*given))(carry, jnp.int32(0))
    structure = flatten(carry)[1]

    def step(consts: list[Array], carry: Carry, i: Array) -> Carry:
        leaves = jax.core.eval_jaxpr(closed.jaxpr, consts, *jax.tree.leaves(carry), i)
        return structure.unflatten(leaves)

    def should_continue(state: tuple[Carry, Array]) -> Array:
        more = (~is_over(*state)).astype(jnp.int32)
        # A step may exchange data between devices, so they all stop together.
        axes = jax.sharding.get_abstract_mesh().manual_axes
        return (state[1] < iterations) & ((lax.pmax(more, axes) if axes else more) > 0)

    @jax.custom_jvp
    def with_early_exit(consts: list[Array], carry: Carry) -> Carry:
        start = carry, jnp.int32(0)
        return lax.while_loop(should_continue, lambda s: (step(consts, *s), s[1] + 1), start)[0]

    def all_iterations(consts: list[Array], carry: Carry) -> Carry:
        each = jnp.arange(iterations, dtype=jnp.int32)
        return lax.scan(lambda carry, i: (step(consts, carry, i), None), carry, each)[0]

    with_early_exit.defjvp(lambda primals, tangents: jax.jvp(all_iterations, primals, tangents))
    return with_early_exit(list(closed.consts), carry)


def associative_scan(join: Callable[[PyTree, PyTree], PyTree], tree: PyTree) -> PyTree:
    """``lax.associative_scan``, which goes one step at a time if the length is symbolic."""
    if not is_symbolic(jax.tree.leaves(tree)[0].shape[0]):
        return lax.associative_scan(join, tree)

    def step(carry: tuple[Array, PyTree], later: PyTree) -> tuple[tuple[Array, PyTree], PyTree]:
        joined = select(carry[0], later, join(carry[1], later))
        return (jnp.array(False), joined), joined

    return lax.scan(step, (jnp.array(True), jax.tree.map(lambda leaf: leaf[0], tree)), tree)[1]
