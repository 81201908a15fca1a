"""Scoring and decoding with a model that is divided among devices, against one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import seqkit as sk
from tests.helpers import assert_close, randomised
from tests.layers.models import KEY, WIDTH, attention, block

pytestmark = pytest.mark.exhaustive

MODEL = sk.CausalLM(randomised(jnp.zeros((6, WIDTH)), scale=2), block(attention()))
START, TOKENS = np.array([1, 2]), sk.pack([[1, 2, 3], [4], [5, 0]], rows=2, time=4)
FRAMES = sk.pack(list(np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)))
LIMITS = {"max_length": 3, "end": 0, "with_state": True}


def fused(step, state, start):
    return sk.ctc_beam_search(FRAMES, beam_size=2, step=step, state=state, start=start)


SEARCHES = {
    "sampling": functools.partial(sk.sample_decode, key=KEY, top_k=3, **LIMITS),
    "beam": functools.partial(sk.beam_search, beam_size=2, num_best=2, **LIMITS),
    "ctc": fused,
}


def mesh(shape, kind=AxisType.Explicit):
    return jax.set_mesh(
        jax.make_mesh(shape, ("data", "model"), (kind,) * 2, devices=jax.devices()[:2])
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sampling", AxisType.Explicit),
        ("beam", AxisType.Explicit),
        ("beam", AxisType.Auto),
        pytest.param("sampling", AxisType.Auto, marks=pytest.mark.release),
        pytest.param("ctc", AxisType.Explicit, marks=pytest.mark.release),
    ],
)
def test_tensor_parallelism_changes_no_result_and_keeps_the_kv_caches_divided(name, kind):
    def search(model):
        return SEARCHES[name](model.step, model.zero_state(2, max_length=5), START)

    want = jax.jit(search)(MODEL)
    with mesh((1, 2), kind):
        got = search(sk.shard(MODEL, tensor="model"))
    assert_close(got, want)
    if name != "ctc":
        keys = got.state[1].keys
        assert keys.addressable_shards[0].data.size == keys.size // 2


def test_a_step_that_knows_of_no_mesh_gets_whole_arrays():
    def step(weights, h, token, bias):
        h = jnp.tanh(h @ weights + bias + jax.nn.one_hot(token, 4, dtype=h.dtype))
        return h, 3 * h

    def search(weights, state, context):
        step_with = jax.tree_util.Partial(step, weights)
        return sk.beam_search(step_with, state, START, beam_size=2, context=context, **LIMITS)

    arrays = randomised((jnp.zeros((4, 4)), jnp.zeros((2, 4)), jnp.zeros((2, 4))))
    want = search(*arrays)
    with mesh((2, 1)):
        got = search(*jax.device_put(arrays, PartitionSpec("data")))
    assert_close(got, want)


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def scored(model, x):
    gaps = model.log_probs(x, start=1) - model.log_probs(x)
    losses = model.loss(x, where=x.values > 1, label_smoothing=0.1)
    return losses.sum() + gaps.values.sum(), (gaps, losses)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((1, 2), AxisType.Explicit),
        pytest.param((2, 1), AxisType.Explicit, marks=pytest.mark.release),
        pytest.param((1, 2), AxisType.Auto, marks=pytest.mark.release),
        ((2, 1), AxisType.Auto),
    ],
)
def test_scores_and_their_gradients_are_those_of_one_device(shape, kind):
    model = sk.CausalLM(MODEL.embedding, sk.RMSNorm.init(WIDTH))
    want = scored(model, TOKENS)
    with mesh(shape, kind):
        got = scored(*sk.shard((model, TOKENS), fsdp="data", tensor="model"))
    assert_close(got, want)
    assert got[0].embedding.addressable_shards[0].data.size == MODEL.embedding.size // 2
