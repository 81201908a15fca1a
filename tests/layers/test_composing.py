"""Stacks of layers, and what every layer can do beside running."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, assert_within, equations, flax_nnx, randomised
from tests.layers import models
from tests.layers.models import HYBRID, KEY, MLP, RNN, SMALL, WIDTH, attention, batch, block


def test_a_scanned_stack_gives_the_same_and_holds_one_block():
    blocks = [randomised(block(MLP, dropout=0.3), seed) for seed in range(3)]

    def gradient(stack):
        return jax.grad(lambda stack: stack(batch(), key=KEY)[1].values.sum())(stack).layers

    def products(stack):
        traced = jax.make_jaxpr(lambda stack: stack(batch()))(stack)
        return sum(e.primitive.name == "dot_general" for e, _ in equations(traced))

    plain, scanned = sk.Sequential(blocks), sk.Sequential(blocks, scan=True)
    assert_close(jax.jit(gradient)(scanned), jax.jit(gradient)(plain))
    assert (products(plain), products(scanned)) == (9, 3)


def test_dropout_needs_a_key_and_differs_from_block_to_block():
    ones, x = sk.Residual([sk.Stepwise(jnp.ones_like)], dropout=0.5), sk.pack([np.zeros(200)])
    stack = sk.Sequential([ones, ones])
    assert set(stack(x)[1].values[0].tolist()) == {2}
    assert set(stack(x, key=KEY)[1].values[0].tolist()) == {0, 2, 4}


def test_it_prints_saves_and_refuses_other_options(tmp_path):
    model = sk.CausalLM(jnp.ones((5, WIDTH)), sk.Sequential([HYBRID, sk.Stepwise(jnp.tanh)]))
    text = repr(model)
    assert "Stepwise(function=tanh)" in text
    assert "RMSNorm(gain=float32[4], epsilon=1e-06)" in text
    assert "Array(" not in text
    tree = model, model.zero_state(2, max_length=3)
    sk.save(tmp_path, tree)
    assert_close(sk.restore(tmp_path, jax.eval_shape(lambda: tree)), tree, 0)
    other = dataclasses.replace(model, body=sk.Sequential([HYBRID, sk.Stepwise(jnp.sin)]))
    with pytest.raises(sk.CheckpointError, match="saved as tanh, not sin"):
        sk.restore(tmp_path, (other, tree[1]))


@pytest.mark.exhaustive
def test_bfloat16_inputs_with_float32_weights():
    @jax.jit
    def run(x):
        zero = HYBRID.zero_state(3, dtype=x.values.dtype, max_length=9)
        state, y = HYBRID(x, initial_state=zero)
        after, z = jax.vmap(HYBRID.step)(state, sk.pool(x, "first"))
        assert jax.tree.map(jnp.result_type, after) == jax.tree.map(jnp.result_type, zero)
        return y.values, z

    x = batch(dtype=jnp.bfloat16)
    got = run(x)
    assert [a.dtype for a in got] == [jnp.bfloat16] * 2
    assert_within(got, run(x.with_values(x.values.astype(jnp.float32))), 2**-4)


@pytest.mark.exhaustive
def test_a_model_and_its_state_are_arguments_of_an_exported_step():
    model = sk.CausalLM(jnp.eye(5, WIDTH), HYBRID)
    call = model, model.zero_state(2, max_length=4), jnp.array([1, 3])
    step = jax.jit(lambda model, state, tokens: jax.vmap(model.step)(state, tokens))
    exported = jax.export.deserialize(jax.export.export(step)(*call).serialize())
    assert_close(exported.call(*call), step(*call))


@pytest.mark.exhaustive
def test_under_nnx_it_has_gradients_and_draws_its_own_dropout():
    nnx, x, stack = flax_nnx(), batch(), sk.Sequential([block(attention(), dropout=0.5)])
    module = sk.interop.to_nnx(stack, rngs=nnx.Rngs(0))
    assert not np.allclose(module(x)[1].values, stack(x)[1].values)
    module.eval()
    got = nnx.jit(nnx.grad(lambda module: module(x)[1].values.sum()))(module)
    want = jax.jit(jax.grad(lambda stack: stack(x)[1].values.sum()))(stack)
    key_kernel = got["weights"]["layers"][0]["layers"][1]["key_kernel"]
    assert_close(key_kernel[...], want.layers[0].layers[1].key_kernel)


@pytest.mark.exhaustive
def test_inside_equinox_and_around_it():
    eqx, x = pytest.importorskip("equinox"), batch()

    class Model(eqx.Module):
        stack: sk.Sequential

    with jax.numpy_dtype_promotion("standard"):
        inner = eqx.nn.MLP(WIDTH, WIDTH, 3, 1, key=KEY)
    stack = sk.Sequential([block(sk.Stepwise(inner)), SMALL])
    got = eqx.filter_jit(eqx.filter_grad(lambda m: m.stack(x)[1].values.sum()))(Model(stack))

    def by_hand(inner):
        normed = stack.layers[0].layers[0](x)[1]
        return SMALL(x + normed.map(inner))[1].values.sum()

    want = eqx.filter_jit(eqx.filter_grad(by_hand))(inner)
    assert_close(got.stack.layers[0].layers[1], want)


def test_every_layer_keeps_the_protocol():
    for layer in (HYBRID, MLP, RNN, attention(), *HYBRID.layers[0].layers, sk.Stepwise(abs)):
        assert isinstance(layer, sk.Layer)
    assert not isinstance(jnp.tanh, sk.Layer)


def test_bad_input_is_named():
    x = batch()
    for call, message in [
        (lambda: sk.Sequential([jnp.tanh])(x), r"layers\[0\].*sk.Stepwise"),
        (lambda: sk.Sequential([MLP, RNN.cells[0]])(x), r"layers\[1\].*sk.StackedRNN"),
        (lambda: sk.Residual(MLP)(x), "Pass a list of layers"),
        (lambda: SMALL(x, initial_state=((), ())), "a tuple of 3 states"),
        (lambda: sk.Residual([sk.Stepwise(lambda a: a[:1])])(x), "cannot be added"),
        (lambda: sk.Sequential([MLP, RNN], scan=True)(x), r"layers\[1\] differs"),
        (lambda: sk.Residual([MLP], dropout=1), "dropout is 1"),
        (lambda: sk.RMSNorm.init(3)(x), "width"),
        (lambda: MLP(sk.pack([[1]])), "sk.lookup"),
        (lambda: sk.MLP.init(KEY, 2, 2, activation="swish"), "'silu'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_zero_state_can_be_donated():
    state = sk.Sequential([HYBRID, models.MAMBA, models.SHORT_CONV]).zero_state(2, max_length=4)
    moved = jax.jit(lambda state: jax.tree.map(lambda a: a + 1, state), donate_argnums=0)(state)
    assert all((leaf == 1).all() for leaf in jax.tree.leaves(moved))


@pytest.mark.parametrize(
    "layer",
    [MLP, attention(), models.MAMBA, sk.CausalLM(jnp.eye(WIDTH), MLP)],
    ids=lambda layer: type(layer).__name__,
)
def test_labels_shaped_like_a_layer_name_the_remedy(layer):
    optax = pytest.importorskip("optax")
    rules, labels = {"frozen": optax.set_to_zero()}, jax.tree.map(lambda _: "frozen", layer)
    with pytest.raises(TypeError, match="lambda _: labels"):
        optax.partition(rules, labels).init(layer)
    optax.partition(rules, lambda _: labels).init(layer)
