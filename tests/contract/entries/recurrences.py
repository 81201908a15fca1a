"""``dynamic_rnn`` with a context, and each back end of ``linear_recurrence``."""

import functools

import jax
import jax.numpy as jnp

import seqkit as sk
from tests import reference
from tests.contract import operations
from tests.contract.operations import SEGMENTS, WIDTH, Operation, usable, weights
from tests.helpers import has_native


def reading(w, h, x, c):
    """It has no finite derivative at a context of zeros, in the loop or in what is hoisted."""
    keys = jnp.tanh(c @ w[:WIDTH]) / jnp.linalg.norm(c)
    read = jax.nn.softmax(keys @ h) @ c / jnp.linalg.norm(c * x[None])
    h = jnp.tanh(jnp.concatenate([x + read, c[0]]) @ w)
    return h, 2 * h


def with_context(kernel, flag=None, **options):
    def flags(values):
        return {flag: values[..., 0] > 0.3} if flag else {}

    def run(params, x):
        w, (initial, context) = params
        # A function's weights may lie on the mesh, so it is not run device by device.
        chosen = "auto" if jax.typeof(x.values).sharding.mesh.explicit_axes else usable(kernel, x)
        given = {"initial_state": initial, "context": context, **flags(x.values), **options}
        return sk.dynamic_rnn(functools.partial(reading, w), x, kernel=chosen, **given)

    def plain(params, s, i):
        w, (initial, context) = params
        cell = functools.partial(reading, w, c=context[i])
        return reference.loop(cell, initial[i], s, options.get("reverse", False), **flags(s))

    each = weights(SEGMENTS, WIDTH, seed=3), 2 * weights(SEGMENTS, 2, WIDTH, seed=4)
    return Operation(run, plain, (weights(2 * WIDTH, WIDTH), each))


def returns(kernel):
    def run(end, x):
        options = {"done": x.values[..., 0] > 0.3, "reset_to": end, "kernel": usable(kernel, x)}
        return sk.linear_recurrence(0.5, x, reverse=True, **options)

    return Operation(run, operations.plain_returns, weights(SEGMENTS, WIDTH))


OPERATIONS = {
    "function_context": with_context("scan", "done"),
    "function_context_reverse": with_context("scan", reverse=True, remat=4),
    "returns_associative": returns("associative"),
}
VARIANTS = {
    "function_context_reverse": "function_context",
}
if has_native():
    OPERATIONS |= {
        "function_context_native": with_context("native", "done"),
        "returns_native": returns("native"),
    }
