"""Several devices, and several processes."""

import functools
import json
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from seqkit.recipes import training
from seqkit.recipes.tasks import sentiment
from seqkit.recipes.training.devices import Devices
from tests.helpers import assert_close, equations, lists, randomised

RNG = np.random.default_rng(0)
DATA = [RNG.integers(1, 9, n).tolist() for n in RNG.integers(0, 9, 61)]


def shard(tree, k):
    return jax.tree.map(lambda leaf: leaf[k], tree)


@pytest.mark.parametrize("num_shards", [2, 6])
def test_processes_take_equal_steps_through_the_batches_of_one_device(num_shards):
    options = {"rows": 5, "time": 8, "seed": 1}
    processes = [
        sk.batches(DATA, **options, num_shards=num_shards, process_index=p, process_count=2)
        for p in (0, 1)
    ]
    for (_, whole), *parts in zip(sk.batches(DATA, **options), *processes, strict=True):
        shards = [shard(part, k) for part in parts for k in range(num_shards // 2)]
        indices = np.stack([index for _, index in shards])
        np.testing.assert_array_equal(indices.max(axis=0), whole)
        assert (indices >= 0).sum() == (whole >= 0).sum()
        for x, index in shards:
            assert x.values.shape == (-(-5 // num_shards), 8)
            assert lists(x) == [DATA[i] for i in index[index >= 0]]


def test_all_of_an_examples_fields_and_levels_lie_in_one_shard():
    data = [{"flat": s, "nested": [s[:2], s[2:]], "number": i} for i, s in enumerate(DATA)]
    sizes = {"rows": {"flat": 4, "nested": [2, 4]}, "time": {"flat": 8, "nested": [6, 8]}}
    seen = []
    for stacked in sk.batches(data, **sizes, seed=0, num_shards=2):
        for batch, index in (shard(stacked, k) for k in (0, 1)):
            own = index[index >= 0].tolist()
            nested = jax.tree.map(np.ndarray.tolist, sk.unpack_nested(batch["nested"]))
            assert nested == [data[i]["nested"] for i in own]
            assert lists(batch["flat"]) == [DATA[i] for i in own]
            assert batch["number"][index >= 0].tolist() == own
            seen += own
    assert sorted(seen) == list(range(len(DATA)))


def test_chunks_keep_each_row_on_one_device():
    chunks = functools.partial(sk.chunks, np.arange(23), rows=3, time=4)
    for whole, parts in zip(chunks(), chunks(num_shards=2), strict=True):
        assert lists(shard(parts, 0)) + lists(shard(parts, 1)) == lists(whole)


def test_shares_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="multiple of process_count=2"):
        sk.batches(DATA, rows=3, time=8, num_shards=3, process_count=2)
    with pytest.raises(ValueError, match="process_index is 2"):
        sk.batches(DATA, rows=3, time=8, process_index=2, process_count=2)


def test_under_shard_map_no_loop_holds_a_sum_over_devices():
    cell, (x, _) = (
        sk.LSTM.init(jax.random.key(0), 1, 2, peepholes=True),
        next(sk.batches(DATA, rows=2, time=8, num_shards=2)),
    )

    def gradient(cell, x):
        x = shard(x, 0)
        x = x.with_values(x.values[..., None].astype(float))
        return jax.grad(lambda cell: sk.dynamic_rnn(cell, x)[1].values.sum())(cell)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
    mapped = jax.shard_map(gradient, mesh=Mesh(jax.devices("cpu")[:2], "data"), **specs)
    sums = [
        inside
        for e, inside in equations(jax.make_jaxpr(mapped)(cell, x))
        if "psum" in e.primitive.name
    ]
    assert sums
    assert not any("scan" in inside for inside in sums)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
def test_a_step_on_uneven_shards_equals_one_devices_and_only_sums_gradients():
    options = sentiment.Options(emb_dim=3, hidden_dim=2, stacked_num=1)
    key, optimizer = jax.random.PRNGKey(0), optax.sgd(1.0)
    params = randomised(sentiment.init(key, 9, 2, options))
    examples = [([1] * 8, 0), *[([2, 3], 1)] * 4]
    task = training.Task(functools.partial(sentiment.loss, options), None, None, "")
    results = []
    for count in (1, 2):
        devices = Devices(jax.devices("cpu")[:count])
        (batch,) = devices.prefetch(sk.batches(examples, rows=2, time=8, **devices.shares))
        arguments = devices.replicate((params, optimizer.init(params), key)), (None, batch)
        program = training.training_step(task, optimizer, devices).lower(*arguments).compile()
        results.append(jax.device_get(program(*arguments)))

    assert batch[0][0].segment_mask.sum(axis=1).tolist() == [1, 4]
    assert_close(results[1], results[0])
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|send"
    traffic = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", program.as_text())
    assert {kind for _, kind in traffic} == {"all-reduce"}
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(shape for shape, _ in traffic))
    sent = sum(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)
    assert sent == optax.tree.size(params) + 3  # The tally


@pytest.mark.exhaustive
def test_two_processes_train_as_one_device_does(tmp_path):
    (tmp_path / "text").write_text("\n".join(" ".join(map(str, s)) for s in DATA))
    command = [sys.executable, "-m", "seqkit", "lm", "--train", str(tmp_path / "text"), "--quiet"]
    command += [
        "--hidden-dim",
        "4",
        "--batch-size",
        "3",
        "--seq-len",
        "5",
        "--num-samples",
        "4",
        "--epochs",
        "1",
    ]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        team = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num-processes=2"]
    command += ["--save-every", "2"]
    runs = [["--out", str(tmp_path / "one")]]
    runs += [[*team, f"--process-id={i}", "--out", str(tmp_path / "two")] for i in (0, 1)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    processes = [subprocess.Popen([*command, *run], env=environment) for run in runs]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    one, two = (
        json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("one", "two")
    )
    assert two["test_perplexity"] == pytest.approx(one["test_perplexity"], rel=1e-4)
    assert two["history"][0]["loss"] == pytest.approx(one["history"][0]["loss"], rel=1e-4)
    assert_close(*(sk.recipes.load(tmp_path / name).params for name in ("one", "two")), 1e-3)
