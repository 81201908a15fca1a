"""The choices made for accelerators, against float64 on the CPU.

They are tested twice: on the CPU, by pretending that it is an accelerator, and under
``pytest -m gpu`` on a real one.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from tests import reference
from tests.contract import test_promises as contract
from tests.contract.operations import OPERATIONS
from tests.helpers import equations, randomised

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.fixture
def pretending(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    yield
    jax.clear_caches()


def assert_right(name, options=None):
    data = contract.sequences()
    x = contract.batch(data, padding=np.nan)
    gradient = jax.grad(functools.partial(contract.loss, name), (0, 1), has_aux=True)
    params = OPERATIONS[name].params
    (d_params, d_values), results = jax.jit(gradient, compiler_options=options)(params, x.values, x)
    got = jax.device_get((results, d_params, x.with_values(d_values)))
    with jax.default_device(jax.devices("cpu")[0]):
        contract.assert_matches_plain(name, data, [got], [2e-5])


@pytest.mark.usefixtures("pretending")
@pytest.mark.parametrize(
    "name", ["pool_mean", "pool_min", "softmax", "lstm_scan", "gru_paddle_reverse_scan"]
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
    assert all(e.params["unique_indices"] for e in scatters)


def test_compiler_options_are_for_gpus():
    assert sk.compiler_options("cpu") == {}
    assert "WHILE" in sk.compiler_options("gpu")["xla_gpu_enable_command_buffer"]


@on_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPERATIONS if OPERATIONS[name].plain])
def test_every_operation_on_a_gpu(name):
    assert_right(name, sk.compiler_options())


@pytest.mark.parametrize("kind", [sk.LSTM, sk.GRU])
@pytest.mark.parametrize(
    ("size", "dtype", "tolerance"),
    [
        (8, jnp.float32, 1e-4),
        *(
            pytest.param(128, dtype, tolerance, marks=[on_gpu, pytest.mark.gpu])
            for dtype, tolerance in [(jnp.float32, 1e-4), (jnp.float16, 1e-2), (jnp.bfloat16, 5e-2)]
        ),
    ],
)
def test_a_long_run_in_mixed_precision(kind, size, dtype, tolerance):
    cell = kind.init(jax.random.key(0), size, size)
    values = randomised(jnp.zeros((4, 203, size)))

    def ours(cell):
        x = sk.Ragged.from_padded(values.astype(dtype))
        return jnp.sin(sk.dynamic_rnn(cell, x)[1].values.astype(jnp.float32) + 1).sum()

    def plain(cell, values):
        step = functools.partial(reference.STEPS[kind], cell)
        return jnp.sin(
            jax.vmap(lambda xs: jax.lax.scan(step, cell.zero_state(), xs)[1])(values) + 1
        ).sum()

    got = jax.jit(jax.value_and_grad(ours), compiler_options=sk.compiler_options())(cell)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.tree.map(lambda a: np.asarray(a, np.float64), (cell, values))
        want = jax.device_get(jax.jit(jax.value_and_grad(plain))(*exact))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.asarray(a, np.float64) - b) <= tolerance * np.linalg.norm(b)
