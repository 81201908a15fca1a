"""Dataclasses with the same fields never get each other's compiled programs.

JAX 0.10 mixes up about one pair in a hundred, so each test makes enough to be all but sure of one.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk

pytestmark = pytest.mark.core  # So that it runs on the newest JAX, which has no workaround.

X = sk.pack([np.ones((3, 2), np.float32)])


def lookalike(fields, *bases, **methods):
    kind = dataclasses.make_dataclass("Own", fields, bases=bases, namespace=methods, frozen=True)
    return jax.tree_util.register_dataclass(kind)


def test_each_cell_runs_its_own_step():
    def output_width(width):
        def step(self, h, x, product):
            return product(h, plus=x), jnp.resize(h, width)

        kind = lookalike(["input_kernel", "recurrent_kernel", "bias"], sk.Cell, step=step)
        cell = kind(jnp.eye(2), jnp.eye(2), jnp.zeros(2))
        return jax.eval_shape(lambda: sk.dynamic_rnn(cell, X))[1].values.shape[-1]

    assert [output_width(width) for width in range(1, 60)] == list(range(1, 60))


@pytest.mark.parametrize(
    "operation",
    [lambda x: sk.reverse(x).values, lambda x: sk.shift(x).values, lambda x: x.to_row().values],
    ids=["reverse", "shift", "to_row"],
)
def test_values_come_back_in_their_own_class(operation):
    def returned(kind):
        return type(jax.eval_shape(lambda: operation(X.with_values(kind(X.values)))))

    kinds = [lookalike(["features"]) for _ in range(80)]
    assert [returned(kind) for kind in kinds] == kinds


def test_a_users_jit_can_tell_the_kinds_of_noise_apart():
    assert jax.tree.structure(sk.UniformNoise(9)) != jax.tree.structure(sk.LogUniformNoise(9))
