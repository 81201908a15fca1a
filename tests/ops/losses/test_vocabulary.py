"""The lookup and the output head on a mesh, divided by vocabulary."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import seqkit as sk
from seqkit.ops.losses import classes
from tests.helpers import assert_close, equations

CLASSES, WIDTH, ROWS, K = 58, 12, 4, 3
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(CLASSES, WIDTH)).astype(np.float32)
BIAS = RANDOM.normal(size=CLASSES).astype(np.float32)
IDS, LABELS = RANDOM.integers(CLASSES, size=(2, ROWS, 40), dtype=np.int32)
KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}
MESHES = [
    pytest.param((1, 2), "explicit", id="tensor"),
    pytest.param((1, 2), "automatic", id="tensor_automatic", marks=pytest.mark.exhaustive),
    pytest.param((2, 1), "explicit", id="fsdp", marks=pytest.mark.exhaustive),
    pytest.param((2, 1), "automatic", id="fsdp_automatic", marks=pytest.mark.exhaustive),
]


@contextlib.contextmanager
def on_mesh(shape, kind):
    """Blocks are of 8 classes here, so that each share has several."""
    mesh = jax.make_mesh(shape, ("data", "tensor"), (KINDS[kind],) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), mock.patch.multiple(classes, _CPU_LOGITS=1, _FEWEST_CLASSES=8):
        yield


def placed(array, *spec):
    return jax.device_put(array, P(*spec))


def tied_loss(table, bias, ids, labels):
    x = jnp.tanh(sk.lookup(table, ids).values)
    return sk.OutputHead((table,), bias).softmax_loss(x, labels, label_smoothing=0.1).mean()


def plain_tied_loss(table, bias):
    log_probs = jax.nn.log_softmax(jnp.tanh(table[IDS]) @ table.T + bias[None, None])
    return -((0.9 * jax.nn.one_hot(LABELS, CLASSES) + 0.1 / CLASSES) * log_probs).sum(-1).mean()


def batch_of_ids():
    return jax.tree.map(lambda a: placed(a, "data" if a.ndim > 1 else None), sk.pack(list(IDS)))


def assert_divided(traced, shape):
    """Returns the compiled program, which holds no whole table and no collective in a loop."""
    found = [(e.primitive.name, inside) for e, inside in equations(traced.jaxpr)]
    loops = [inside for name, inside in found if name == "scan"]
    assert loops
    assert all("shard_map" in inside for inside in loops)
    assert not [n for n, inside in found if "scan" in inside and re.match("psum|pmax|all_", n)]
    compiled = traced.lower().compile()
    whole = re.search(rf"\[{CLASSES},({WIDTH}|{WIDTH // 2})\]\S* [a-z]", compiled.as_text())
    assert bool(whole) == (shape[1] == 1)
    return compiled


@pytest.mark.parametrize(("shape", "kind"), MESHES)
def test_a_tied_loss_and_its_gradients(shape, kind):
    want = jax.jit(jax.value_and_grad(plain_tied_loss, (0, 1)))(TABLE, BIAS)
    with on_mesh(shape, kind):
        given = placed(TABLE, "tensor", "data"), BIAS, batch_of_ids(), placed(LABELS, "data")
        traced = jax.jit(jax.value_and_grad(tied_loss, (0, 1))).trace(*given)
        assert_close(assert_divided(traced, shape)(*given), want)


@pytest.mark.parametrize(("shape", "kind"), MESHES)
def test_logits_and_the_top_k(shape, kind):
    def predict(table, x, seen):
        head = sk.OutputHead((table,), BIAS)
        return head.logits(x), jax.vmap(head.logits)(x), head.top_k(x, K, exclude=seen)

    x = TABLE[[3, 20, 40, 57]]
    logits = x @ TABLE.T + BIAS
    order, log_probs = np.argsort(-logits).astype(np.int32), np.asarray(jax.nn.log_softmax(logits))
    seen = sk.pack([row[:i] for i, row in enumerate(order)])
    best = np.stack([row[i : i + K] for i, row in enumerate(order)])
    with on_mesh(shape, kind):
        given = placed(TABLE, "tensor", "data"), placed(x, "data"), seen
        got = assert_divided(jax.jit(predict).trace(*given), shape)(*given)
    assert_close(got, (logits, logits, (np.take_along_axis(log_probs, best, -1), best)))


@pytest.mark.exhaustive
def test_sharded_rows_alone_keep_collectives_out_of_the_loop():
    with on_mesh((2, 1), "explicit"):
        given = TABLE, BIAS, batch_of_ids(), placed(LABELS, "data")
        assert_divided(jax.jit(jax.grad(tied_loss)).trace(*given), (2, 1))


@pytest.mark.exhaustive
def test_ties_a_k_above_the_share_and_a_share_of_impossible_classes():
    bias = np.float32([-np.inf] * 3 + [0, 0, 0])
    with on_mesh((1, 2), "explicit"):
        head, x = sk.OutputHead((placed(np.ones((6, 2), "f"), "tensor"),), bias), jnp.ones(2)
        assert head.top_k(x, 5)[1].tolist() == [3, 4, 5, 0, 1]
        got = jax.jit(jax.value_and_grad(head.softmax_loss))(x, 4)
    assert_close(got, (np.log(3), np.zeros(2)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["quantised", "adapted", "uneven"])
def test_other_tables(kind):
    model, key = sk.CausalLM(jnp.asarray(TABLE), sk.RMSNorm.init(WIDTH)), jax.random.key(0)
    if kind == "adapted":
        adapters = sk.init_lora(model, key, rank=2, where=lambda path, _: "embedding" in path)
        model = sk.with_lora(model, jax.tree.map(jnp.cos, adapters))
    table = (sk.quantize(model) if kind == "quantised" else model).embedding
    table = np.concatenate([TABLE, TABLE[:1]]) if kind == "uneven" else table
    want = jax.jit(tied_loss)(table, None, sk.pack(list(IDS)), LABELS)
    with on_mesh((1, 2), "automatic"):
        assert_close(jax.jit(tied_loss)(table, None, batch_of_ids(), LABELS), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("shape", "kind"), MESHES)
def test_a_lookups_gradient_is_sharded_as_the_table_or_is_sparse(shape, kind):
    def total(table, ids):
        return sk.lookup(table, ids).values.sum()

    with on_mesh(shape, kind):
        given = placed(TABLE, "tensor", "data"), batch_of_ids()
        dense = jax.jit(jax.grad(total))(*given)
        _, rows = jax.jit(sk.sparse_value_and_grad(total, sparse=True))(*given)
    assert dense.sharding.is_equivalent_to(given[0].sharding, 2)
    got = np.bincount(np.asarray(rows.ids), np.asarray(rows.values)[:, 0], CLASSES)
    want = np.bincount(IDS.ravel(), minlength=CLASSES)
    assert_close((got[:CLASSES], np.asarray(dense)[:, 0]), (want, want))


@pytest.mark.exhaustive
def test_fsdp_and_tensor_parallelism_together():
    """Four devices need a process of their own."""
    program = f"""
import jax
jax.config.update("jax_num_cpu_devices", 4)
import {__name__} as tests
for kind in tests.KINDS:
    tests.test_a_tied_loss_and_its_gradients((2, 2), kind)
    tests.test_logits_and_the_top_k((2, 2), kind)
    tests.test_a_lookups_gradient_is_sharded_as_the_table_or_is_sparse((2, 2), kind)
"""
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True, timeout=300)
