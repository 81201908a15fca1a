import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.paddle.cases import cases, flat, ragged, verify

pytestmark = pytest.mark.core


def scores(transition):
    return {"start": transition[0], "end": transition[1], "transitions": transition[2:]}


@pytest.mark.variants(1)
@cases("linear_chain_crf")
def test_linear_chain_crf(case):
    def loss(emission, lengths, transition, labels):
        batches = ragged(emission, lengths), ragged(jnp.array(labels), lengths)
        return {"nll": sk.crf_loss(*batches, **scores(transition))[:, None]}

    verify(case, loss)


@pytest.mark.variants(2)
@cases("crf_decoding")
def test_crf_decoding(case, x64):
    inputs = case["inputs"]
    emissions = ragged(jnp.array(inputs["emission"], float), inputs["lengths"])
    path = sk.crf_decode(emissions, **scores(jnp.array(inputs["transition"], float)))
    np.testing.assert_array_equal(flat(path)[:, None], case["outputs"]["path"])
