"""A bfloat16 KV cache is updated in place, with the values and gradients of plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.ops.attention.cache_write import cache_write
from tests.helpers import assert_close, randomised

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]


def test_it_writes_one_entry_of_each_example_and_leaves_its_argument_alone():
    cached, step = randomised(
        [jnp.zeros((2, 3, 5, 4), "bfloat16"), jnp.zeros((2, 3, 4), "bfloat16")]
    )
    entries, before = jnp.array([4, 1]), np.array(cached)
    assert sk.which_kernels(cache_write, cached[0], step[0], entries[0])[0][1].kernel == "native"

    def written(cached, step):
        expected = np.array(cached)
        expected[0, :, 4], expected[1, :, 1] = step
        return expected

    result, pull_back = jax.vjp(lambda *both: jax.vmap(cache_write)(*both, entries), cached, step)
    assert_close([result, cached], [written(before, step), before], 0)
    d_step = np.stack([before[0, :, 4], before[1, :, 1]])
    assert_close(pull_back(cached), [written(before, 0 * step), d_step], 0)


def test_a_decoding_loop_neither_converts_nor_copies_the_kv_cache():
    layer = sk.Attention.init(jax.random.key(0), 8, heads=2, dtype="bfloat16")

    def run(cache, steps):
        return jax.lax.scan(jax.vmap(layer.step), cache, steps)

    arguments = layer.zero_state(3, max_length=77), jnp.ones((5, 3, 8), "bfloat16")
    program = jax.jit(run, donate_argnums=0).lower(*arguments).compile().as_text()
    assert not re.findall(r"\[[\d,]*77,4\]\S* (?:copy|convert|fusion)\(", program)
