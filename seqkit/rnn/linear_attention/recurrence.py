"""The sequential part of the chunkwise form: the loop that passes the state from chunk to chunk.

For each chunk, with ``S`` the state that enters it:

    written = inverse(I + coupling) @ (targets - read_keys @ S)        # only with the delta rule
    S = total * S + gain + keys.T @ written

This is linear in ``S``, ``targets`` and ``gain``, so its derivative is the same loop with other
``targets`` and ``gain``. The transpose of that is the same loop again, run backwards with the two
kinds of keys exchanged. So all other products stay out of the backward pass's loop, and only one
state is stored for each chunk, in the dtype of the products.

The loop keeps a table with the current state of each sequence, so any lane can run any chunk.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from seqkit._base.arrays import PyTree, flatten_slots, put, take, varying_as
from seqkit._base.primitive import Axes, Leaves, Primitive
from seqkit.rnn.linear_attention.products import (
    apply_inverse,
    product,
    product_in,
    unit_lower_inverse,
)


class DeltaRule(NamedTuple):
    """The delta rule within each chunk, in the WY representation (Yang et al., 2024).

    Attributes:
        targets: ``[..., steps, V]``, ``beta`` times the values.
        read_keys: ``[..., steps, K]``, ``beta`` times the keys, decayed from the chunk's start.
        coupling: ``[..., steps, steps]``. Below the diagonal, what each step reads of the earlier
            steps' writes.
        keys: ``[..., steps, K]``, decayed to the chunk's end.
    """

    targets: Array
    read_keys: Array
    coupling: Array
    keys: Array


class Updates(NamedTuple):
    """What each chunk does to the state. Arrays begin with the chunks and the heads.

    Attributes:
        total: ``[..., 1 or K, 1]``, the decay over the chunk.
        gain: ``[..., K, V]``, what is added whatever the state is, or None.
        delta: None without the delta rule.
    """

    total: Array
    gain: Array | None
    delta: DeltaRule | None


class States(NamedTuple):
    """Each sequence's final state, each chunk's entering state (rounded), and each step's write."""

    finals: Array
    before: Array
    written: Array | None


class _DeltaFactors(NamedTuple):
    read_keys: Array
    inverse: Array
    keys: Array


class _Factors(NamedTuple):
    """What the loop multiplies by."""

    owners: Array
    total: Array
    delta: _DeltaFactors | None


class _Terms(NamedTuple):
    """What the loop is linear in. Each has the shape of the same field of ``States``."""

    initial: Array
    gain: Array | None
    targets: Array | None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def carry_state(dtype: np.dtype, owners: Array, initial: Array, updates: Updates) -> States:
    """Runs the loop, with products in ``dtype`` and the state in float32 or wider.

    Args:
        dtype: That of the products.
        owners: ``[iterations]`` or ``[iterations, lanes]``, each chunk's sequence id, or -1.
        initial: ``[num_segments, ..., K, V]``.
        updates: For the chunks in the order of ``owners``.
    """
    return _loop(dtype, *_arguments(owners, initial, updates))


@carry_state.defjvp
def _carry_state_jvp(
    dtype: np.dtype, primals: tuple[Array, Array, Updates], tangents: tuple[Array, Array, Updates]
) -> tuple[States, States]:
    (factors, terms), (_, d_initial, d) = _arguments(*primals), tangents
    _, before, written = states = _loop(dtype, factors, terms)
    gain, targets = d.total * before.astype(d.total.dtype), None
    gain = (gain if d.gain is None else gain + d.gain).astype(dtype)
    if d.delta is not None and written is not None and factors.delta is not None:
        gain += product_in("ik,iv->kv", d.delta.keys, written, dtype, exact=True)
        targets = d.delta.targets - product_in("ik,kv->iv", d.delta.read_keys, before, dtype)
        coupling = jnp.tril(d.delta.coupling, -1)
        targets -= product_in("ij,jv->iv", coupling, written, dtype, exact=True)
        factors = factors._replace(
            delta=factors.delta._replace(keys=factors.delta.keys.astype(dtype))
        )
    forward, backward = (functools.partial(_tangent_loop, dtype, each) for each in (False, True))
    tangent = _Linear(forward, backward)(factors, _Terms(d_initial, gain, targets))
    return states, States(
        *jax.tree.map(lambda a, b: a.astype(b.dtype), tuple(tangent), tuple(states))
    )


def _arguments(owners: Array, initial: Array, updates: Updates) -> tuple[_Factors, _Terms]:
    total, gain, delta = updates
    if delta is None:
        return _Factors(owners, total, None), _Terms(initial, gain, None)
    factors = _DeltaFactors(delta.read_keys, unit_lower_inverse(delta.coupling), delta.keys)
    return _Factors(owners, total, factors), _Terms(initial, gain, delta.targets)


def _loop(dtype: np.dtype, factors: _Factors, terms: _Terms) -> States:
    def delta_rule(now: _DeltaFactors, targets: Array, before: Array) -> tuple[Array, Array]:
        read = product("ik,kv->iv", now.read_keys, before, dtype)
        # Keys that repeat make the writes large, with alternating signs, so they are not rounded.
        written = apply_inverse(now.inverse, targets.astype(read.dtype) - read)
        return written, product("ik,iv->kv", now.keys, written, dtype, exact=True)

    return _scan(delta_rule, dtype, factors, terms, reverse=False)


def _tangent_loop(dtype: np.dtype, transposed: bool, factors: _Factors, terms: _Terms) -> _Terms:
    """The loop or its transpose, with no guard against NaN, since it must be linear."""

    def delta_rule(now: _DeltaFactors, targets: Array, before: Array) -> tuple[Array, Array]:
        read_keys, keys = (now.keys, now.read_keys) if transposed else (now.read_keys, now.keys)
        read = product_in("ik,kv->iv", read_keys, before, dtype)
        errors = targets + read if transposed else targets - read
        spec = "ji,jv->iv" if transposed else "ij,jv->iv"
        written = product_in(spec, now.inverse, errors, now.inverse.dtype, exact=True).astype(dtype)
        added = product_in("ik,iv->kv", keys, written, dtype, exact=True)
        return written, -added if transposed else added

    return _Terms(*_scan(delta_rule, dtype, factors, terms, reverse=transposed))


def _scan(
    delta_rule: Callable[[_DeltaFactors, Array, Array], tuple[Array, Array]],
    dtype: np.dtype,
    factors: _Factors,
    terms: _Terms,
    *,
    reverse: bool,
) -> States:
    """``delta_rule`` gives what a chunk's steps write, and what that adds to the state."""

    def advance(carry: tuple[Array, Array], chunk: PyTree) -> PyTree:
        (table, state), (owners, next_owners, (total, delta, gain, targets)) = carry, chunk
        before, state, written = state.astype(dtype), total * state, None
        if gain is not None:
            state += gain.astype(state.dtype)
        if delta is not None:
            written, added = delta_rule(delta, targets, before)
            state += added.astype(state.dtype)
        # Reading the table after the write, and not before it, lets XLA update it in place.
        table = _store(table, owners, state)
        return (table, _load(table, next_owners)), (before, written)

    owners, chunks = factors.owners, (factors.total, factors.delta, terms.gain, terms.targets)
    chunks = jax.tree.map(lambda a: a.reshape(*owners.shape, *a.shape[1:]), chunks)
    table = terms.initial
    if owners.ndim == 1:  # A slice cannot be dropped, so idle chunks get a spare last row.
        table = jnp.pad(table, [(0, 1)] + [(0, 0)] * (table.ndim - 1))
    start = table, _load(table, owners[-1 if reverse else 0])
    each = owners, jnp.roll(owners, 1 if reverse else -1, axis=0), chunks
    (table, _), results = lax.scan(advance, varying_as(start, each), each, reverse=reverse)
    before, written = results if owners.ndim == 1 else flatten_slots(results)
    return States(table[: terms.initial.shape[0]], before, written)


def _load(table: Array, owners: Array) -> Array:
    """With one lane this is a slice, which is quicker than a gather."""
    if owners.ndim == 0:
        return lax.dynamic_index_in_dim(table, owners, keepdims=False)
    return take(table, owners, distinct=True)


def _store(table: Array, owners: Array, states: Array) -> Array:
    if owners.ndim == 0:
        return lax.dynamic_update_index_in_dim(table, states, owners, 0)
    return put(table, owners, states)


_Loop = Callable[[_Factors, _Terms], _Terms]


class _Linear(Primitive):
    """A linear map of ``_Terms`` with its transpose.

    JAX's own transpose of the loop would add up whole tables of states in every iteration.
    """

    def __init__(self, forward: _Loop, backward: _Loop) -> None:
        self.forward, self.backward = forward, backward

    def __call__(self, *arguments: PyTree) -> _Terms:
        result: _Terms = self.bind_like(self.value, *varying_as(arguments, arguments))
        return result

    def value(self, *arguments: PyTree) -> _Terms:
        return self.forward(*arguments)

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        factors, _ = self.arguments.unflatten(leaves)
        pairs = zip(cotangents, self.types, strict=True)
        d = self.result.unflatten(jnp.zeros(t.shape, t.dtype) if a is None else a for a, t in pairs)
        found = jax.tree.leaves(_Linear(self.backward, self.forward)(factors, d))
        pairs = zip(leaves, [None] * (len(leaves) - len(found)) + found, strict=True)
        return [a if ad.is_undefined_primal(leaf) else None for leaf, a in pairs]

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> PyTree:
        mapped = (batching.bdim_at_front(*pair, size) for pair in zip(leaves, axes, strict=True))
        return _Linear(jax.vmap(self.forward), jax.vmap(self.backward))(
            *self.arguments.unflatten(mapped)
        )
