"""The kernels beside the RNN's, against their definitions, at sizes that need several tiles."""

import functools
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.kernels.choice import Unsupported
from seqkit.ops.matmul import matmul
from tests.helpers import LAYOUTS, assert_close, assert_within, lay_out, layout_ids, randomised

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

KEY, WIDTH, LENGTHS = jax.random.key(0), 72, (150, 0, 33, 1)


def heads(x, count, size, first=0):
    return x.with_values(x.values[..., first : first + count * size].reshape(4, -1, count, size))


def matrix(state, x):
    keys, rates = heads(x, 1, 19, 5) / 5, heads(x, 2, 19, 9)
    gates = {"log_decay": -rates * rates, "beta": x.with_values(0.2 * x.values[..., :2] + 0.5)}
    reset = x.values[..., 0] > 2
    return sk.linear_attention(
        heads(x, 1, 19), keys, heads(x, 2, 35), **gates, initial_state=state, reset=reset
    )


def cached(layer, x):
    cache, first = layer(x, initial_state=layer.zero_state(4, dtype=x.values.dtype))
    cache, second = layer(x, initial_state=cache, done=x.values[..., 0] > 2)
    return jax.vmap(layer.step)(cache, sk.pool(x, "first"))[1], first + second


def products(w, x):
    hidden = matmul(sk.pool(x, "first"), w)
    return matmul(jnp.tanh(hidden), w, transposed=True), x


def weights(make, scale=0.2):
    return randomised(jax.eval_shape(make), scale=scale)


# Each takes weights and a batch, and returns an array for each sequence and a batch.
CASES = {
    "linear_attention": (matrix, weights(lambda: jnp.zeros((4, 2, 19, 35)))),
    "attention": (
        cached,
        weights(lambda: sk.Attention.init(KEY, WIDTH, heads=4, key_heads=2, window=100)),
    ),
    "convolution": (
        lambda p, x: sk.causal_conv(x, p[0], initial_state=p[1], done=x.values[..., 0] > 2),
        weights(lambda: (jnp.zeros((4, WIDTH)), jnp.zeros((4, 3, WIDTH)))),
    ),
    "matmul": (products, weights(lambda: jnp.zeros((WIDTH, 301)))),
}


def batch(layout="scattered"):
    rng = np.random.default_rng(0)
    data = [rng.normal(size=(n, WIDTH)).astype(np.float32) for n in LENGTHS]
    return lay_out(data, layout_ids(layout, LENGTHS, 4, 160, rng))


def gradient(name, wanted=(0, 1)):
    def loss(params, values, x):
        state, y = results = CASES[name][0](params, x.with_values(values))
        return sum(jnp.sin(jnp.float32(a)).sum() for a in (state, y.values)), results

    return jax.jit(jax.grad(loss, wanted, has_aux=True))


@functools.cache
def by_the_definition(name, dtype):
    params, values = jax.tree.map(lambda a: jnp.float32(a.astype(dtype)), point(name))
    with sk.without_kernels():
        return gradient(name)(params, values, batch())


def point(name):
    return CASES[name][1], batch().values


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_values_and_gradients_match_the_definition(name, dtype, instruction_set):
    jax.clear_caches()  # The instruction set is read while tracing.
    own = jax.tree.map(lambda a: a.astype(dtype), point(name))
    lowered = gradient(name).lower(*own, batch())
    assert f"seqkit_forward_{instruction_set}_{name}" in lowered.as_text()
    got = lowered.compile()(*own, batch())
    chex.assert_trees_all_equal_shapes_and_dtypes(got[0], own)
    assert_within(got, by_the_definition(name, dtype), 2**-16 if dtype == "float32" else 2**-3)


@pytest.mark.parametrize("name", ["linear_attention", "convolution"])
def test_a_sequence_gets_the_same_bits_in_any_layout(name):
    run = gradient(name, 1)

    def results(x):
        d_values, (state, y) = run(CASES[name][1], x.values, x)
        return sk.unpack(x.with_values((d_values, y.values))), state

    first, *others = (results(batch(layout)) for layout in LAYOUTS)
    for other in others:
        assert_close(other, first, 0)


def test_so_does_one_that_attends():
    first, *others = (
        sk.unpack(sk.attend(*[heads(batch(layout), 3, 24)] * 2, causal=True)) for layout in LAYOUTS
    )
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.variants(2)
@pytest.mark.parametrize("name", CASES)
def test_calls_that_crowd_the_thread_pool_all_end_with_the_same_bits(name):
    run = functools.partial(gradient(name), *point(name), batch())
    first = run()
    with ThreadPoolExecutor(8) as pool:
        for again in pool.map(lambda _: jax.block_until_ready(run()), range(16)):
            assert_close(again, first, 0)


@pytest.mark.parametrize("operation", [sk.attend, sk.linear_attention])
def test_what_a_kernel_cannot_take_goes_to_the_definition_unless_it_was_asked_for(operation, x64):
    x = sk.Ragged.from_padded(np.ones((1, 3, 1, 2)))
    ((_, choice),) = sk.which_kernels(operation, x, x, x)
    assert choice.kernel == "xla"
    assert "this call is in float64. Cast it" in choice.declined["native"]
    with pytest.raises(Unsupported, match=r'kernel="native" .*Cast it, or pass kernel="xla"'):
        operation(x, x, x, kernel="native")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_program_for_another_platform_holds_no_kernel(platform):
    traced = gradient("attention").trace(*point("attention"), batch())
    assert "@seqkit_" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("rows", "kernel"), [(1, "native"), (32, "native"), (33, "xla")])
def test_the_product_takes_a_few_rows_of_a_layer(rows, kernel):
    mlp, x = sk.MLP.init(KEY, 128, 128), sk.Ragged.from_padded(jnp.ones((1, rows, 128)))
    assert [(name, c.kernel) for name, c in sk.which_kernels(mlp, x)] == [("matmul", kernel)]


def test_a_vmap_of_many_steps_gives_each_steps_own_result():
    mlp, steps = sk.MLP.init(KEY, 128, 128), randomised(jnp.zeros((40, 128)))
    many, few = (jax.vmap(mlp.step, (None, 0))((), steps[:n])[1] for n in (40, 3))
    assert_close(many[:3], few)


def test_without_kernels_holds_for_a_function_that_is_already_compiled_and_then_ends():
    x = heads(batch(), 1, 8)
    run = jax.jit(lambda x: sk.attend(x, x))

    def has_kernel():
        return "@seqkit_" in run.lower(x).as_text()

    before = has_kernel()
    with sk.without_kernels():
        inside = has_kernel()
        assert sk.which_kernels(sk.attend, x, x, kernel="native")[0][1].kernel == "native"
    assert (before, inside, has_kernel()) == (True, False, True)
