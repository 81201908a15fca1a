"""Steps that a careless compiler would get wrong. Each gives the scan's result, or is declined."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import seqkit as sk
from tests.helpers import assert_close
from tests.rnn.backends.native.program.comparison import normal

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

STEPS, UNITS = 128, 12
X = sk.Ragged.from_padded(np.asarray(normal(1, STEPS, UNITS)))
ZEROS, ONES = np.zeros((1, UNITS), np.float32), np.ones(UNITS, np.float32)
either_kernel = pytest.mark.parametrize("kernel", ["auto", "scan"])


def assert_chosen(step, reason, x=X, initial=ZEROS):
    """A ``reason`` of None means that "auto" takes the native kernel."""
    choice = sk.which_kernel(step, x, initial_state=initial)
    assert choice.kernel == ("scan" if reason else "native"), choice
    assert reason is None or reason in choice.declined["native"]


def select_of_three(z):
    i = jnp.arange(UNITS)
    return jnp.select([i < 4, i < 8], [z + 1, z + 2], z + 3)


def switch_of_three(z):
    branches = [lambda z: z + 1, lambda z: z + 2, lambda z: z + 3]
    return jax.vmap(lambda i, z: lax.switch(i, branches, z))(jnp.arange(UNITS) // 4, z)


def boolean_product(z):
    return ((z > -1) @ jnp.ones((UNITS, UNITS), bool)).astype(np.float32)


def transposing_broadcast(z):
    matrix = (z + np.arange(UNITS, dtype=np.float32)).reshape(3, 4)
    return lax.broadcast_in_dim(matrix, (4, 1, 3), (2, 0)).ravel()


def bfloat16_cancellation(z):
    large = lax.optimization_barrier((z + 0.25).astype(jnp.bfloat16) + 256)
    return (large - 256).astype(np.float32)


def dot_algorithm(z):
    return jnp.dot(z + 1, np.eye(UNITS, dtype=np.float32), precision="F32_F32_F32")


@either_kernel
@pytest.mark.parametrize(
    ("function", "want", "reason"),
    [
        (select_of_three, np.repeat([1, 2, 3], 4), None),
        (switch_of_three, np.repeat([1, 2, 3], 4), None),
        (boolean_product, ONES, "dot_general of bool"),
        (
            transposing_broadcast,
            np.arange(UNITS).reshape(3, 4).T.ravel(),
            "broadcast_dimensions=(2, 0)",
        ),
        (bfloat16_cancellation, 0 * ONES, None),
        (dot_algorithm, ONES, "dot_general with precision=F32_F32_F32"),
    ],
)
def test_a_function_of_a_state_of_zeros(function, want, reason, kernel):
    def step(h, x):
        return h, function(h)

    assert_chosen(step, reason)
    _, y = sk.dynamic_rnn(step, X, initial_state=ZEROS, kernel=kernel)
    np.testing.assert_array_equal(y.values[0, -1], want)


# Each is a function of a weight, the state and the input, whose derivative is not finite here.
LOGGED = {
    "a norm": lambda w, h, x: jnp.linalg.norm(w * h),
    "a matmul of NaN": lambda w, h, x: (jnp.sqrt(h - 9) @ jnp.outer(w, w)).sum(),
    "hoisted weights": lambda w, h, x: h.sum() * jnp.linalg.norm(w - 1),
    "hoisted inputs": lambda w, h, x: h.sum() * jnp.sqrt(jnp.cumsum(0 * w * x)).sum(),
}


@pytest.mark.variants(1)
@pytest.mark.parametrize("name", LOGGED)
def test_a_state_or_an_output_that_the_loss_never_reads_sends_back_nothing(name):
    def cell(w, logged):
        def step(state, x):
            h, log = state
            log += logged(w, h, x)
            return (jnp.tanh(w * h + x), log), (h, log)

        return step

    def loss(w, logged):
        initial = ZEROS, jnp.sqrt(w[:1] - 1)
        return sk.dynamic_rnn(cell(w, logged), X, initial_state=initial)[1].values[0].sum()

    def plain_loss(w):
        return lax.scan(lambda h, x: (jnp.tanh(w * h + x), h), ZEROS[0], X.values[0])[1].sum()

    assert_chosen(cell(ONES, LOGGED[name]), None, initial=(ZEROS, ZEROS[:, 0]))
    got = jax.jit(jax.grad(loss), static_argnums=1)(ONES, LOGGED[name])
    assert_close(got, jax.grad(plain_loss)(ONES))


def test_a_state_that_the_loss_reads_only_through_another_gets_its_gradient():
    def loss(w, kernel):
        def step(state, x):
            a, b, c = state
            return (b, c / 2 + a / 4, jnp.tanh(w * x)), None

        return sk.dynamic_rnn(step, X, initial_state=(ZEROS,) * 3, kernel=kernel)[0][0].sum()

    got, want = (jax.jit(jax.grad(loss), static_argnums=1)(ONES, k) for k in ("native", "scan"))
    assert np.all(want != 0)
    assert_close(got, want)


def with_backward(rule):
    """The identity, with ``rule`` applied to its cotangent."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, d: (rule(d),))
    return function


clip = with_backward(lambda d: jnp.clip(d, -1, 1))


def clip_both(pair):
    joint = with_backward(lambda d: [each / jnp.maximum(d[0], jnp.exp(d[1])) for each in d])
    return joint(list(pair))[0]


def sign_of_weights_gradient(w, h):
    function = jax.custom_vjp(lambda w, h: w + h)
    function.defvjp(lambda w, h: (w + h, None), lambda _, d: ((d > 0).astype(d.dtype), d))
    return function(w, h)


@either_kernel
@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("output", "each_step", "reason"),
    [
        (lambda w, h, x: 3 * clip(w) + h, 1, "custom_vjp of the weights"),
        (lambda w, h, x: 3 * lax.map(clip, w) + h, 1, "custom_vjp of the weights"),
        (lambda w, h, x: 3 * clip(w + x) + h, 1, None),
        (lambda w, h, x: 3 * jnp.cumsum(clip(w + x)[None], 0)[0] + h, 1, None),
        (lambda w, h, x: clip_both((w + h, h)) / 2, 0.5, None),
        (lambda w, h, x: 3 * sign_of_weights_gradient(w, h), 1, None),
    ],
    ids=["weight", "nested", "input", "hoisted input", "one result unused", "through a bool"],
)
def test_a_users_derivative_rule_applies_at_every_step(output, each_step, reason, kernel):
    def cell(w):
        return lambda h, x: (h, output(w, h, x))

    def loss(w):
        return sk.dynamic_rnn(cell(w), X, initial_state=ZEROS, kernel=kernel)[1].values.sum()

    jax.eval_shape(lambda w: assert_chosen(cell(w), reason), ONES)
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(ONES), STEPS * each_step * ONES)


def test_a_callback_in_a_users_derivative_rule_is_called():
    calls = []
    watched = with_backward(lambda d: jax.debug.callback(calls.append, d) or d)

    def step(h, x):
        return (watched(jnp.tanh(h + x)),) * 2

    assert_chosen(step, "side effects")
    jax.grad(lambda h: sk.dynamic_rnn(step, X, initial_state=h)[0].sum())(ZEROS)
    jax.effects_barrier()
    assert len(calls) == STEPS


@pytest.mark.parametrize(
    ("embed", "reason"),
    [
        (lambda table, token: jax.nn.one_hot(token, len(table)) @ table, "MiB"),
        (lambda table, token: jnp.sort(table[:, 0] * token.astype(table.dtype))[:UNITS], "MiB"),
        (lambda table, token: table[token], None),
    ],
    ids=["one_hot", "a large intermediate", "a lookup"],
)
def test_hoisting_needs_little_more_memory_than_the_scan(embed, reason):
    def run(table, tokens, ask=False):
        def step(h, token):
            return (jnp.tanh(h + embed(table, token)),) * 2

        x, initial = sk.Ragged.from_padded(tokens), ZEROS.repeat(8, 0)
        if ask:
            assert_chosen(step, reason, x, initial)
        return sk.dynamic_rnn(step, x, initial_state=initial)[0]

    types = (
        jax.ShapeDtypeStruct((20_000, UNITS), "float32"),
        jax.ShapeDtypeStruct((8, 1280), "int32"),
    )
    compiled = jax.jit(functools.partial(run, ask=True)).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2**20


@pytest.mark.exhaustive
def test_a_very_long_step_goes_to_the_scan():
    def step(w, h, x):
        for _ in range(1000):
            h = lax.sin(lax.mul(h, w))
        return h, None

    jax.eval_shape(lambda w: assert_chosen(functools.partial(step, w), "4,096 instructions"), ONES)


def test_which_kernels_does_not_list_the_operations_that_become_part_of_a_program():
    cell = sk.GRU.init(jax.random.key(0), UNITS, UNITS)
    choices = sk.which_kernels(sk.dynamic_rnn, lambda h, x: cell(h, x), X, initial_state=ZEROS)
    assert "without_kernels" not in str(choices)
    assert ("dynamic_rnn", sk.KernelChoice("native", {})) in choices
