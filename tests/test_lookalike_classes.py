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


def stateless(function):
    """An instance of a new class of layer, with the one field ``weight``."""

    def call(self, x, **options):
        return (), x.with_values(function(x.values, self.weight))

    methods = {"__call__": call, "step": None, "zero_state": None}
    return lookalike(["weight"], **methods)(np.float32(3))


def widths(run, layers):
    return [jax.eval_shape(lambda m=layer: run(m, X))[1].values.shape[-1] for layer in layers]


def resizing(width):
    return stateless(lambda values, weight: jnp.resize(values, (1, 3, width)))


def test_remat_runs_each_layers_own_code():
    """The stack is long enough that some two of its classes all but surely collide."""
    adding = [stateless(lambda values, weight, i=i: values + weight * i**2) for i in range(60)]
    y = jax.jit(lambda x: sk.Sequential(adding, remat=True)(x)[1].values)(X)
    np.testing.assert_array_equal(y, np.full((1, 3, 2), 1 + 3 * sum(i**2 for i in range(60))))


def test_a_users_jit_runs_each_layers_own_code():
    stacks = [sk.Sequential([resizing(width)]) for width in range(1, 60)]
    assert widths(jax.jit(lambda stack, x: stack(x)), stacks) == list(range(1, 60))


@pytest.mark.parametrize(
    "container",
    [
        lambda inner: sk.Sequential([inner]),
        lambda inner: sk.Sequential([sk.Residual([inner])]),
        lambda inner: sk.CausalLM(np.eye(2), inner),
        lambda inner: sk.StackedRNN([inner]),
        lambda inner: sk.Stepwise(inner),
        lambda inner: sk.Stepwise(jax.tree_util.Partial(print, inner)),
    ],
    ids=["Sequential", "nested", "CausalLM", "StackedRNN", "Stepwise", "deep"],
)
def test_a_containers_structure_tells_its_childrens_classes_apart(container):
    scale, shift = stateless(jnp.multiply), stateless(jnp.add)
    structure = jax.tree.structure(container(scale))
    assert structure != jax.tree.structure(container(shift))
    assert structure == jax.tree.structure(container(type(scale)(np.float32(5))))


def test_a_prefix_of_a_container_still_fits_it():
    model = sk.CausalLM(np.eye(2), sk.Sequential([stateless(jnp.add), sk.RMSNorm(np.ones((3, 2)))]))
    axes = sk.CausalLM(None, sk.Sequential([None, 0]))
    gains = jax.vmap(lambda model: model.body.layers[1].gain.sum(), in_axes=(axes,))(model)
    assert gains.tolist() == [2, 2, 2]
