"""Which back end a call gets, and what the others say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from tests.helpers import assert_close, compilations, equations, sum_cell

KEY = jax.random.key(0)
LSTM, MIN_GRU = sk.LSTM.init(KEY, 3, 2), sk.MinGRU.init(KEY, 3, 2)
X = sk.pack([np.ones((4, 3), np.float32), np.ones((1, 3), np.float32)])


def primitives(cell, **options):
    jaxpr = jax.make_jaxpr(lambda x: sk.dynamic_rnn(cell, x, **options))(X)
    return {equation.primitive.name for equation, _ in equations(jaxpr)}


def test_the_scan_comes_last_and_every_other_gives_its_reason():
    with compilations() as seen:
        choice = sk.which_kernel(LSTM, X, remat=2)
    assert choice == (
        "scan",
        {
            "native": "does not support remat. Leave that out",
            "fused": "has not yet run on a GPU, so it must be asked for",
            "associative": "needs a cell that is linear in its state. Use a MinGRU",
        },
    )
    assert seen == []
    assert sk.which_kernel(sum_cell, X, initial_state=jnp.zeros((2, 3))).kernel == "scan"
    assert sk.which_kernel(LSTM, X, kernel="scan") == ("scan", {})


@pytest.mark.parametrize(
    ("on_cpu", "options", "kernel"),
    [
        (True, {}, "scan"),
        (True, {"parallel": True}, "associative"),
        (True, {"kernel": "associative"}, "associative"),
        (True, {"kernel": "scan", "parallel": True}, "associative"),
        (False, {}, "associative"),
        (False, {"parallel": False}, "scan"),
        (False, {"remat": 2}, "scan"),
    ],
)
def test_a_linear_cell_runs_in_parallel_on_an_accelerator_or_on_request(
    on_cpu, options, kernel, monkeypatch
):
    want = sk.dynamic_rnn(MIN_GRU, X, parallel=False)
    monkeypatch.setattr(hardware, "on_cpu", lambda: on_cpu)
    assert sk.which_kernel(MIN_GRU, X, **options).kernel == kernel
    assert ("scan" in primitives(MIN_GRU, **options)) == (kernel == "scan")
    assert_close(sk.dynamic_rnn(MIN_GRU, X, **options), want)


@pytest.mark.parametrize("ask", [sk.which_kernel, sk.dynamic_rnn])
@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (
            LSTM,
            {"kernel": "associative"},
            'kernel="associative" needs.*MinGRU, or pass kernel="scan"',
        ),
        (MIN_GRU, {"kernel": "associative", "remat": 2}, "does not support remat. Leave that out"),
        (MIN_GRU, {"kernel": "associative", "parallel": False}, "ruled out by parallel=False"),
        (MIN_GRU, {"kernel": "native", "parallel": True}, "does not support parallel"),
        (MIN_GRU, {"kernel": "fused"}, 'kernel="fused" runs sk.LSTM and sk.GRU'),
        (LSTM, {"kernel": "cudnn"}, "kernel is 'cudnn'.*native"),
        (LSTM, {"reversed": True}, "unexpected keyword argument 'reversed'"),
    ],
)
def test_a_kernel_that_is_named_must_take_the_call(ask, cell, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ask(cell, X, **options)
