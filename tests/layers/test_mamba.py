"""Mamba's selective scan, on each back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base import hardware
from seqkit.kernels import wrapper
from tests.helpers import assert_within, lay_out, layout_ids, randomised, temp_bytes
from tests.layers import models

pytestmark = pytest.mark.core


def assert_matches_the_scan(flags, back_end):
    rng, lengths = np.random.default_rng(0), (70, 0, 33, 1)
    ids = layout_ids("scattered", lengths, 2, 81)
    x = lay_out([np.float32(rng.normal(size=(n, 19))) for n in lengths], ids, padding=np.nan)
    layer, given = models.slow(sk.Mamba.init, 19, state_size=5), rng.random(ids.shape) < 0.03
    given[ids == 2] = np.arange(33) == 32  # A flag on a last step.

    def results():
        def loss(layer, state, values):
            found = layer(x.with_values(values), initial_state=state, **{flags: given})
            leaves = [*found[0], found[1].values]
            return sum(jnp.square(leaf).sum() for leaf in leaves), leaves

        jax.clear_caches()
        start = randomised(layer.zero_state(4))
        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(layer, start, x.values)

    assert dict(sk.which_kernels(layer, x))["selective_scan"].kernel == back_end
    got = results()
    with sk.without_kernels():
        assert_within(got, results(), 2**-16)


@pytest.mark.variants(1)
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("flags", ["done", "reset"])
def test_the_kernel_gives_the_values_and_gradients_of_plain_jax(flags, monkeypatch):
    monkeypatch.setattr(wrapper, "run", wrapper.run.__wrapped__)
    assert_matches_the_scan(flags, "native")


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["done", "reset"])
def test_an_accelerators_chunks_give_the_values_and_gradients_of_the_scan(flags, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    assert_matches_the_scan(flags, "accelerator")
    jax.clear_caches()


@pytest.mark.variants(1)
@pytest.mark.usefixtures("either_path")
def test_training_holds_no_state_for_each_token():
    layer = sk.Mamba.init(models.KEY, 32, state_size=128)
    x = jax.eval_shape(lambda: sk.Ragged.from_padded(jnp.zeros((1, 4096, 32))))
    gradient = jax.grad(lambda layer, x: layer(x)[1].values.sum())
    assert temp_bytes(gradient, layer, x) < 4096 * layer.log_rate.nbytes / 2
