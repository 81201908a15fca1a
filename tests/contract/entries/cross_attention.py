"""Cross-attention from a sequence to all of its own steps but the first, with a residual."""

import dataclasses

import jax
import jax.numpy as jnp

import seqkit as sk
from seqkit._base.arrays import select
from tests.contract.operations import KEY, WIDTH, Operation
from tests.helpers import randomised

LAYER = randomised(sk.CrossAttention.init(KEY, WIDTH, heads=2, key_heads=1, head_size=2, bias=True))
# A key bias has a gradient of exactly zero, so there would be only rounding errors to compare.
LAYER = dataclasses.replace(LAYER, key_bias=None)


def context(x):
    """It has another layout than ``x``, and is empty for a sequence of one step."""
    return sk.slice(x, jnp.minimum(x.lengths, 1))


def in_two_pieces(layer, x):
    """The second piece finds the context in the state."""
    cut = x.lengths // 2
    pieces = sk.slice(x, 0, cut), sk.slice(x, cut)
    state, first = layer(pieces[0], context=context(x))
    _, second = layer(pieces[1], initial_state=state)
    return x + x.with_values(select(pieces[0].mask, first.values, second.values))


def plain(layer, s, i):
    def project(name, z):
        return z @ getattr(layer, f"{name}_kernel") + getattr(layer, f"{name}_bias")[None]

    keys, values = s[1:] @ layer.key_kernel, project("value", s[1:])
    heads = jnp.split(project("query", s), 2, axis=1)
    if len(s) < 2:
        return s + project("output", 0 * jnp.hstack(heads))
    weights = [jax.nn.softmax(q @ keys.T / 2**0.5) for q in heads]
    return s + project("output", jnp.hstack([w @ values for w in weights]))


OPERATIONS = {"cross_attention": Operation(in_two_pieces, plain, LAYER)}
