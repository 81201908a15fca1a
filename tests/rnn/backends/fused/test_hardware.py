"""The kernels on a real Hopper GPU."""

import itertools

import jax
import numpy as np
import pytest

import seqkit as sk
from seqkit.recipes.training.kernels import refusal
from seqkit.rnn.backends import fused
from tests.rnn.backends.fused import comparison
from tests.rnn.backends.fused.comparison import Case

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

SHAPES = itertools.product(("lstm", "gru"), fused.HIDDEN_SIZES, fused.DTYPES)
MODES = itertools.cycle(("forward", "reverse", "reset", "done", "reverse"))
CASES = [Case(*s, next(MODES), i % 3 != 1, rows=19, time=40) for i, s in enumerate(SHAPES)]
CASES += [Case("replacing_gru", 128, "float16", time=1), Case("lstm", 64, "float16", time=0)]
EACH_EXCHANGE = [Case("lstm", 128, "bfloat16"), Case("lstm", 256, "bfloat16")]


@pytest.fixture
def hopper():
    if refused := refusal("fused", sk.LSTM, 64, "bfloat16"):
        pytest.skip(str(refused))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_every_gradient_match_the_scan(case):
    comparison.assert_matches_scan(case)


@pytest.mark.parametrize("case", EACH_EXCHANGE, ids=str)
def test_a_nan_stays_in_its_sequence(case):
    comparison.assert_isolated(case)


def test_vmap_over_weights():
    comparison.assert_vmap_works(Case("gru", 256, "float16"))


@pytest.mark.parametrize("hidden", fused.HIDDEN_SIZES)
def test_more_tiles_than_the_gpu_holds_give_the_same_bits_again_and_again(hidden):
    """Every row is the same, so a race shows as a row, or a run, that differs from the rest."""
    cell = sk.LSTM.init(jax.random.key(0), 8, hidden)
    row = jax.random.normal(jax.random.key(1), (1, 200, 8), "bfloat16")

    def total(values):
        y = sk.dynamic_rnn(cell, sk.Ragged.from_padded(values), kernel="fused")[1].values
        return (y * y).sum(dtype="float32"), y

    run, values = jax.jit(jax.grad(total, has_aux=True)), row.repeat(1200, axis=0)
    d_first, first = run(values)
    assert np.isfinite(np.asarray(d_first, np.float32)).all()
    assert (first == first[:1]).all()
    for _ in range(20):
        d_values, y = run(values)
        assert (y == first).all()
        assert (d_values == d_first).all()


@pytest.mark.usefixtures("with_optax")
def test_the_sentiment_recipe_learns_with_it():
    result = sk.recipes.train("sentiment", kernel="fused", dtype="bfloat16", epochs=2, quiet=True)
    assert result.metrics["dev_accuracy"] > 0.7
