"""The choices made for accelerators, on a CPU that pretends to be one."""

import functools

import jax
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from tests.contract import test_promises as contract
from tests.contract.entries import OPERATIONS
from tests.contract.pretending import ACCELERATOR, patched
from tests.helpers import assert_close, equations, lay_out, layout_ids, randomised


@pytest.fixture
def pretending():
    with patched(ACCELERATOR):
        yield


def assert_right(name, options=None, tolerance=2e-5):
    data = contract.sequences()
    x = contract.batch(data, padding=np.nan)
    gradient = jax.grad(functools.partial(contract.loss, name), (0, 1), has_aux=True)
    params = OPERATIONS[name].params
    (d_params, d_values), results = jax.jit(gradient, compiler_options=options)(params, x.values, x)
    got = jax.device_get((results, d_params, x.with_values(d_values)))
    with jax.default_device(jax.devices("cpu")[0]):
        contract.assert_matches_plain(name, data, [got], [tolerance])


@pytest.mark.variants(2)
@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize(
    "name",
    ["pool_mean", "pool_min", "softmax", "lstm_scan", "gru_paddle_reverse_scan", "bidirectional"],
)
def test_the_accelerator_path_on_a_cpu(name):
    assert_right(name)


@pytest.mark.usefixtures("pretending")
def test_accelerator_pooling_has_no_colliding_scatter_and_keeps_ties_and_nans():
    x = sk.pack([[1.0, 5.0, 5.0], [], [2.0, np.nan, 9.0], [3.0]], rows=1)
    np.testing.assert_array_equal(sk.pool(x, "max"), [5, 0, np.nan, 3])
    np.testing.assert_array_equal(sk.pool(x, "sum"), [11, 0, np.nan, 3])
    grad = jax.grad(lambda v: sk.pool(x.with_values(v), "max")[0])(x.values)
    assert sk.unpack(x.with_values(grad))[0].tolist() == [0, 1, 0]
    jaxpr = jax.make_jaxpr(lambda x: (sk.pool(x, "sum"), sk.pool(x, "max")))(x)
    scatters = [e for e, _ in equations(jaxpr) if e.primitive.name.startswith("scatter")]
    assert all(
        e.outvars[0].aval.shape == (5, 3) for e in scatters
    )  # Only the scatter that scans the ids.


@pytest.mark.variants(1)
@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize(("rows", "time"), [(3, 128), (2, 129), (3, 1000), (1, 9000)])
def test_accelerator_pooling_of_sequences_that_begin_and_end_anywhere_in_a_block(rows, time):
    rng = np.random.default_rng(time)
    for lengths in ([time] * rows, [64, 0, 1, 63], rng.integers(0, time // 4, 3 * rows)):
        data = [rng.integers(-50, 50, (n, 2)).astype(np.float32) for n in lengths]
        ids = layout_ids("scattered" if sum(lengths) < time else "packed", lengths, rows, time, rng)
        x = lay_out(data, ids, padding=np.nan, num_segments=12)
        assert_close(sk.pool(x, "sum")[: len(data)], np.stack([s.sum(0) for s in data]), 0)
        # The gradient of a maximum marks the step that was picked, the earliest on a tie.
        picked = jax.grad(lambda v, x=x: sk.pool(x.with_values(v), "max").sum())(x.values)
        for marks, s in zip(sk.unpack(x.with_values(picked)), data, strict=True):
            assert not len(s) or marks.argmax(0).tolist() == s.argmax(0).tolist()


def test_an_accelerator_runs_both_directions_in_one_loop_with_the_same_dropout(monkeypatch):
    key, x = jax.random.key(0), contract.batch(contract.sequences(), padding=np.nan)
    rnn = sk.StackedRNN.init(key, 3, 2, direction="bidirectional", recurrent_dropout=0.5)
    start = randomised(rnn.zero_state(x.num_segments))

    def loops_and_result():
        traced = jax.jit(lambda x: rnn(x, initial_state=start, key=key)).trace(x)
        loops = [e for e, inside in equations(traced.jaxpr) if "scan" not in inside]
        return sum(e.primitive.name == "scan" for e in loops), traced.lower().compile()(x)

    in_turn = loops_and_result()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    together = loops_and_result()
    assert (in_turn[0], together[0]) == (2, 1)
    assert_close(together[1], in_turn[1])


def test_compiler_options_are_for_gpus_and_give_way_to_the_users_flags(monkeypatch):
    assert sk.compiler_options("cpu") == {}
    assert "WHILE" in sk.compiler_options("gpu")["xla_gpu_enable_command_buffer"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=x --xla_gpu_enable_command_buffer=")
    assert set(sk.compiler_options("gpu")) == {
        "xla_gpu_command_buffer_unroll_loops",
        "xla_gpu_graph_min_graph_size",
    }
