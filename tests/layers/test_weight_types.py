"""Quantised weights, LoRA and a user's own type in every layer and head, and mixed precision."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.layers.conv import kernels_as_windows
from seqkit.ops.losses import classes
from tests.helpers import assert_close, assert_within, equations, randomised, temp_bytes
from tests.layers import models
from tests.layers.models import KEY, WIDTH

TOKENS = sk.pack([[1, 8, 3, 0, 5], [], [6, 2]], rows=1)
CELLS = sk.StackedRNN(
    [
        randomised(sk.GRU.init(KEY, WIDTH, WIDTH, reset_after=False)),
        randomised(sk.LSTM.init(KEY, WIDTH, WIDTH, peepholes=True)),
        randomised(sk.MinGRU.init(KEY, WIDTH, WIDTH)),
    ]
)
BLOCK = sk.Sequential([models.block(models.attention(gated=True)), models.block(models.MLP)])
MIXERS = sk.Sequential(
    list(map(models.block, (models.MAMBA, models.MAMBA2, models.DELTANET, models.SHORT_CONV)))
)
CONVOLUTIONAL = sk.Sequential(
    [
        models.slow(sk.Positions.init, 5, WIDTH),
        models.slow(sk.Conv.init, WIDTH, WIDTH, 2, dilation=2),
        models.slow(sk.Linear.init, WIDTH, WIDTH),
    ]
)
TABLE, HEAD = randomised((jnp.zeros((9, WIDTH)), sk.OutputHead.init(KEY, WIDTH, 9)), 1)
MODELS = {
    "transformer": sk.CausalLM(TABLE, BLOCK),
    "cells": sk.CausalLM(TABLE, CELLS, HEAD),
    "mixers": sk.CausalLM(TABLE, MIXERS),
    "convolutional": sk.CausalLM(TABLE, CONVOLUTIONAL),
}


class Halved(NamedTuple):
    """A user's weight type, with no more than the three members that are asked for."""

    half: jax.Array

    shape = property(lambda self: self.half.shape)
    dtype = property(lambda self: self.half.dtype)

    def __rmatmul__(self, x):
        return 2 * (x @ self.half.astype(x.dtype))


def is_quantized(node):
    return isinstance(node, sk.Quantized)


def dequantized(weight):
    """The documented format, read with NumPy."""
    values = np.asarray(weight.values).reshape(*weight.scales.shape, -1).astype(np.float32)
    if weight.bits == 4:
        values = np.concatenate([values % 16, values // 16], axis=-1) - 8
    rows = (values * np.float32(weight.scales)[..., None]).reshape(len(values), -1)
    return rows[:, : weight.inputs] if weight.axis else rows[:, : weight.inputs].T


def with_arrays(model):
    return kernels_as_windows(
        jax.tree.map(
            lambda w: dequantized(w) if is_quantized(w) else w, model, is_leaf=is_quantized
        )
    )


def quantized(model, bits=4):
    changed = sk.quantize(model, bits=bits)
    return changed, with_arrays(changed)


def updated(model, adapters):
    def add(path, weight):
        found = adapters.get(jax.tree_util.keystr(path))
        return (
            weight
            if found is None
            else weight + (found.scale * found.a @ found.b).reshape(weight.shape)
        )

    return jax.tree.map_with_path(add, model)


def adapters_for(model):
    return randomised(sk.init_lora(model, KEY, rank=2, alpha=1, where=lambda path, weight: True))


def lora_over_quantized(model):
    (base, arrays), adapters = quantized(model, 8), adapters_for(model)
    return sk.with_lora(base, adapters), updated(arrays, adapters)


def users(model):
    def change(marker, weight):
        return Halved(weight.reshape(marker.shape) / 2) if is_quantized(marker) else weight

    return jax.tree.map(
        change, jax.eval_shape(sk.quantize, model), model, is_leaf=is_quantized
    ), model


TYPES = [quantized, lora_over_quantized, users]


@pytest.mark.variants(3)
@pytest.mark.parametrize("change", TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_what_it_gives_with_arrays_whole_and_step_by_step(name, change):
    @jax.jit
    def run(model):
        steps = jax.lax.scan(model.step, model.zero_state(max_length=5), TOKENS.values[0, :5])[1]
        return model(TOKENS)[1].values, steps, model.loss(TOKENS)

    changed, arrays = change(MODELS[name])
    assert_close(run(changed), run(arrays), 1e-4)
    assert_close(sk.merge_weights(changed), arrays)


@pytest.mark.parametrize("change", TYPES)
def test_a_head_in_blocks_and_its_sampled_loss(change, monkeypatch):
    monkeypatch.setattr(classes, "_CPU_LOGITS", 1)
    monkeypatch.setattr(classes, "_FEWEST_CLASSES", 2)
    x, labels = randomised(jnp.zeros((3, WIDTH))), jnp.int32([8, 0, 4])
    noise = {"key": KEY, "noise": sk.UniformNoise(9), "num_samples": 4}

    @jax.jit
    def run(head):
        def loss(x):
            return (head.softmax_loss(x, labels) + head.nce_loss(x, labels, **noise)).sum()

        return jax.value_and_grad(loss)(x), head.top_k(x, 2)

    assert_close(*map(run, change(HEAD)))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("inputs", [1, 32, 75])
def test_rounding_and_products_at_any_width_and_magnitude(bits, inputs):
    matrix = randomised(jnp.zeros((inputs, 5))) * jnp.float32([[1e-20, 1, 0, 1e20, 1]])
    weight = sk.quantize(matrix, bits=bits)
    array, x = dequantized(weight), np.asarray(randomised(jnp.zeros((2, inputs)), 1))
    assert (np.abs(array - matrix) <= np.abs(matrix).max(0)[None] / (250 if bits == 8 else 5)).all()
    for got in (sk.matmul(x, weight), x @ weight, jnp.asarray(x) @ weight):
        np.testing.assert_allclose(got, x @ array, 1e-4)
    assert_within(sk.matmul(np.ones(5, np.float32), weight, transposed=True), array.sum(1), 1e-5)


@pytest.mark.parametrize(("bits", "name", "limit"), [(4, "Q4_0", 1), (8, "Q8_0", 1.02)])
def test_the_error_beside_that_of_llama_cpp(bits, name, limit):
    gguf = pytest.importorskip("gguf")
    rows = np.random.default_rng(0).standard_t(4, (200, 96)).astype(np.float32)
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(rows, kind), kind)
    ours = dequantized(sk.quantize(rows.T, bits=bits)).T
    assert np.linalg.norm(ours - rows) < limit * np.linalg.norm(theirs - rows)


@pytest.mark.parametrize("bits", [None, 4])
def test_lora_has_the_gradients_of_the_sum_and_starts_as_the_base(bits):
    model = MODELS["transformer"]
    base, arrays = (model, model) if bits is None else quantized(model, bits)
    got = jax.jit(jax.grad(lambda a: sk.with_lora(base, a).loss(TOKENS).sum()))
    want = jax.jit(jax.grad(lambda a: updated(arrays, a).loss(TOKENS).sum()))
    assert_close(got(adapters_for(model)), want(adapters_for(model)), 1e-4)
    fresh = sk.init_lora(base, KEY, rank=2)
    assert len(fresh) == 8
    assert_close(sk.merge_weights(sk.with_lora(base, fresh)), arrays, 0)


def test_lora_makes_no_array_of_the_size_of_its_base():
    mlp = sk.MLP.init(KEY, 7, 11)

    def loss(adapters, mlp):
        return sk.with_lora(mlp, adapters).step((), jnp.ones(7))[1].sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss))(sk.init_lora(mlp, KEY, rank=2), mlp).jaxpr
    makers = {
        equation.primitive.name
        for equation, _ in equations(jaxpr)
        if any(var.aval.size == 77 for var in equation.outvars)
    }
    assert makers <= {"stop_gradient"}


def test_the_backward_pass_keeps_no_dequantised_matrix(either_path):
    weight = sk.quantize(randomised(jnp.zeros((256, 128))), bits=4)
    _, pull_back = jax.vjp(lambda x: sk.matmul(x, weight), jnp.ones((2, 256)))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) < 256 * 128


def test_a_quantised_model_is_saved_exported_and_generates(tmp_path):
    model, arrays = quantized(MODELS["transformer"])
    sk.save(tmp_path, model)
    like = jax.eval_shape(lambda: sk.quantize(MODELS["transformer"], bits=4))
    restored = sk.restore(tmp_path, like)
    assert_close(restored, model, 0)

    generate = jax.jit(lambda model: sk.generate(model, [[1, 2], [3]], max_length=3).scores)
    exported = jax.export.deserialize(jax.export.export(generate)(restored).serialize())
    assert_close(exported.call(restored), generate(arrays), 1e-4)


def test_mixed_precision_has_float32_gradients_and_a_bfloat16_kv_cache():
    model = MODELS["transformer"]
    mixed = dataclasses.replace(model, compute_dtype=jnp.bfloat16)
    run = jax.jit(jax.value_and_grad(lambda model: model.loss(TOKENS).sum()))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run(mixed))} == {"float32"}
    assert_within(run(mixed), run(model), 0.1)

    def step(model):
        return model.step(model.zero_state(max_length=2), 1)

    state, logits = jax.eval_shape(step, mixed)
    assert (state[0][1].keys.dtype, logits.dtype) == (jnp.bfloat16, jnp.float32)
    products = [e for e, _ in equations(jax.make_jaxpr(step)(mixed).jaxpr)]
    dtypes = {v.aval.dtype.name for e in products if "dot" in e.primitive.name for v in e.invars}
    assert dtypes == {"bfloat16"}


MLP = models.MLP


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.quantize(MLP, bits=3), "Pass 8 or 4"),
        (lambda: sk.quantize(MLP, where=lambda *_: False), "paths are like"),
        (lambda: sk.quantize(sk.quantize(MLP), bits=4), "already quantised"),
        (lambda: sk.quantize(jnp.full((2, 2), jnp.inf)), "not finite"),
        (lambda: sk.quantize(sk.with_lora(MLP, adapters_for(MLP))), "merge_weights"),
        (lambda: sk.init_lora(MLP, KEY, rank=0), "rank is 0"),
        (lambda: sk.with_lora(BLOCK, adapters_for(MLP)), "no such matrix"),
        (lambda: sk.with_lora(sk.MLP.init(KEY, 2, 2), adapters_for(MLP)), "has factors"),
        (lambda: sk.matmul(jnp.ones(3), sk.quantize(jnp.ones((4, 2)))), "cannot be multiplied"),
        (lambda: sk.matmul(jnp.ones(2, jnp.int32), jnp.ones((2, 2))), "floats are needed"),
        (lambda: sk.CausalLM(TABLE, MLP, compute_dtype="int8"), "compute_dtype is 'int8'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.core
def test_a_decoding_loop_does_not_convert_a_bfloat16_table_to_look_up_a_token():
    def loop(layer, tokens):
        return jax.lax.scan(jax.vmap(layer.step), (), tokens)[1]

    layer = sk.Embedding(jax.ShapeDtypeStruct((4096, 64), jnp.bfloat16))
    assert temp_bytes(loop, layer, np.zeros((8, 1), np.int32)) < 4096 * 64
