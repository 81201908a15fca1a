"""Each operation that a step may use, alone at the edges of its domain, and in random company."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import seqkit as sk
from seqkit.rnn.backends.native.program import rules
from tests.helpers import equations
from tests.rnn.backends.native.program.comparison import assert_as_the_scan, batch, normal

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

EDGES = np.float32([0, -0.0, 1, -1, 0.5, 2.5, -2, 1e-20, 88.6, -80, 3e30, np.inf, -np.inf, np.nan])
UNARY = {
    **{name: getattr(lax, name) for name in ["neg", "abs", "sign", "floor", "ceil", "square"]},
    **{name: getattr(lax, name) for name in ["sqrt", "rsqrt", "exp", "expm1", "log", "log1p"]},
    **{name: getattr(lax, name) for name in ["tanh", "logistic", "sin", "cos", "atan", "erf"]},
    "erfc": lax.erfc,
    "exp2": lambda x: jnp.exp2(x / 64),
    "round": jnp.round,
    "is_finite": lax.is_finite,
    "integer_pow": lambda x: jnp.stack([x**0, x**3, x**-2]),
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
    "bfloat16": lambda x: x.astype(jnp.bfloat16),
    "bool": lambda x: x.astype(bool),
}
BINARY = {
    **{name: getattr(lax, name) for name in ["add", "sub", "mul", "div", "max", "min", "pow"]},
    **{name: getattr(lax, name) for name in ["rem", "eq", "ne", "lt", "le", "gt", "ge"]},
    "logic": lambda x, y: jnp.stack([(x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0) ^ (y > 0)]),
    "where": lambda x, y: jnp.where(x > y, x, y),
}
REDUCTIONS = [np.sum, np.max, np.min, lambda x: (x > 1).any(), lambda x: (x < 3).all()]


def on_each(function, steps, kernel="native"):
    """The state is the argument, so that the work cannot be left to XLA."""
    x = sk.Ragged.from_padded(np.zeros((len(steps), 1), np.float32))
    _, y = sk.dynamic_rnn(lambda h, _: (h, function(h)), x, initial_state=steps, kernel=kernel)
    return jax.tree.map(lambda a: np.float32(a[:, 0]), y.values)


def assert_alike(got, want, name):
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-37, err_msg=name)
    zero = (want == 0) & (got == 0)
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(want[zero]), err_msg=name)


@pytest.mark.variants(1)
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("width", [1, 37])
def test_nan_infinities_and_both_zeros_come_out_as_in_xla(width):
    def everything(pair):
        found = {name: f(pair[0]) for name, f in UNARY.items()}
        return found | {name: f(*pair) for name, f in BINARY.items()}

    pairs = np.float32(list(itertools.product(EDGES, EDGES)))
    pairs = np.stack([np.roll(pairs, i, axis=0) for i in range(width)], axis=2)
    got, want = on_each(everything, pairs), jax.jit(jax.vmap(everything))(pairs)
    for name in got:
        assert_alike(got[name], np.float32(want[name]), name)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("width", [2, 85])
def test_a_reduction_sees_an_odd_number_wherever_it_lies(width):
    """NumPy is the judge, since XLA's maximum along a long row can miss a NaN."""

    def reduced(row):
        return [reduce(row) for reduce in REDUCTIONS]

    rows = np.float32([np.where(one, odd, 1) for odd in EDGES for one in np.eye(width, dtype=bool)])
    for got, want in zip(on_each(reduced, rows), np.float32([*map(reduced, rows)]).T, strict=True):
        assert_alike(got, want, "a reduction")


@pytest.mark.usefixtures("instruction_set")
def test_the_functions_are_within_a_few_roundings_everywhere():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 87, 3000)])
    z = np.float32([sizes, -sizes, 1 + sizes / 100]).reshape(-1, 100)
    names = "exp", "expm1", "log", "log1p", "tanh", "sqrt"
    got = on_each(lambda x: [*(UNARY[name](x) for name in names), lax.logistic(x)], z)
    with np.errstate(all="ignore"):
        z = np.float64(z)
        want = np.float32([*(getattr(np, name)(z) for name in names), 1 / (1 + np.exp(-z))])
    np.testing.assert_allclose(got, want, rtol=6e-7, atol=1e-37)


def test_every_arithmetic_rule_is_tried_at_the_edges():
    def everything(x):
        return [
            *(f(x) for f in [*UNARY.values(), *REDUCTIONS]),
            *(f(x, x) for f in BINARY.values()),
        ]

    used = {e.primitive.name for e, _ in equations(jax.make_jaxpr(everything)(np.ones(3)))}
    assert rules.ARITHMETIC.keys() - used == {"add_any", "dot_general", "one_minus_square"}


ACTIVATIONS = (
    "relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid leaky_relu "
    "hard_sigmoid hard_silu hard_tanh elu celu selu gelu glu squareplus mish softmax log_softmax "
    "logsumexp standardize"
)


@pytest.mark.exhaustive
def test_the_activations_of_jax_nn():
    def make(w):
        def step(h, x):
            z = 4 * (h @ w + x)
            ys = [getattr(jax.nn, name)(z) for name in ACTIVATIONS.split()]
            return jnp.tanh(z / 4), [*ys, jax.nn.gelu(z, approximate=False)]

        return step

    assert_as_the_scan(make, normal(6, 6), normal(5, 6), batch(6))


def _fitted(b, a):
    return jnp.tile(b, -(-len(a) // len(b)))[: len(a)]


def _in_groups(a):
    return a[: len(a) // 2 * 2].reshape(2, -1)


# Each makes a vector of two others, and of a source of weights. None has a kink where ties are
# likely, or makes a large number.
MIXERS = [
    lambda a, b, w: a @ w(len(a), 2 + len(b)),
    lambda a, b, w: w(3 + len(b) // 2, len(a)) @ a,
    lambda a, b, w: jnp.concatenate([a, b]) @ w(len(a) + len(b), 17),
    lambda a, b, w: a @ jnp.tanh(w(9, len(a))).T + w(9),
    lambda a, b, w: jnp.einsum("hi,hio->ho", _in_groups(a), w(2, len(a) // 2, 5)).ravel(),
    lambda a, b, w: (w(4, len(a) // 2) @ _in_groups(a).T).ravel(),
    lambda a, b, w: a * jnp.tanh(b @ w(len(b))),
    lambda a, b, w: jnp.outer(a[:3], b[:4]) @ jnp.tanh(b[:4]),
    lambda a, b, w: a * jax.nn.sigmoid(_fitted(b, a)) + w(len(a)),
    lambda a, b, w: a - w() * _fitted(b, a)[::-1],
    lambda a, b, w: a / (2 + jnp.sin(b[0])),
    lambda a, b, w: jnp.where(a > 0.1, jnp.log1p(jnp.abs(a)), -a * b[-1]),
    lambda a, b, w: jnp.maximum(a, 0.3 * b.mean()) + jnp.minimum(a, w(len(a))),
    lambda a, b, w: (a - a.mean()) * lax.rsqrt(a.var() + 0.5),
    lambda a, b, w: jax.nn.softmax(_in_groups(a), axis=len(b) % 2).ravel() + b.max(),
    lambda a, b, w: jnp.concatenate([a[1:], jnp.cos(b[::2]), jnp.ones(2)]),
    lambda a, b, w: jnp.pad(jnp.roll(a, 1), (1, 2)) ** 2 / 4,
    lambda a, b, w: jnp.stack([a, _fitted(b, a)], 1).ravel(),
    lambda a, b, w: jax.checkpoint(lambda a, m: jax.nn.gelu(a @ m))(a, w(len(a), 20)),
    lambda a, b, w: a + lax.stop_gradient(jnp.exp(-(b**2)).sum() / len(b)),
]


def random_step(seed, weight):
    """``weight(*shape)`` gives the next weight."""

    def step(state, x):
        rng = np.random.default_rng(seed)
        (h, c, scalar), values = state, [x[0], x[1].ravel(), state[0], state[1].ravel() * state[2]]
        for _ in range(rng.integers(3, 10)):
            a, b = (values[-1 - rng.integers(4 + i * (len(values) - 4))] for i in range(2))
            values.append(MIXERS[rng.integers(len(MIXERS))](a, b, weight))
        a, b, y = (values[-1 - rng.integers(4)] for _ in range(3))
        state = jnp.tanh(_fitted(a, h)), c / 2 + _fitted(b, c.ravel()).reshape(c.shape) / 4
        return (*state, jnp.tanh(scalar + a[0])), {"y": y, "last": values[-1], "old": h}

    return step


@pytest.mark.variants(2)
@pytest.mark.parametrize("seed", range(24))
def test_a_random_step_gives_what_the_scan_gives(seed):
    rng, shapes = np.random.default_rng([seed, 1]), []
    inputs, hidden = rng.integers(4, 40, 2)
    x = batch(inputs + 6)
    x = x.with_values((x.values[..., 6:], x.values[..., :6].reshape(*x.mask.shape, 2, 3)))
    initial = normal(5, hidden), normal(5, 3, 4), normal(5)
    one = jax.tree.map(lambda a: a[0], (initial, jax.tree.map(lambda a: a[0], x.values)))
    jax.eval_shape(random_step(seed, lambda *shape: shapes.append(shape) or jnp.ones(shape)), *one)
    weights = [normal(*s, seed=i) * 0.7 for i, s in enumerate(shapes)]

    def make(weights):
        def step(state, x):
            unused = iter(weights)
            return random_step(seed, lambda *_: next(unused))(state, x)

        return step

    flags = rng.random(x.mask.shape) < 0.2
    options = [{}, {"reverse": True}, {"done": flags}, {"reset": flags, "reset_to": initial}]
    read = slice(seed % 5, None, 4) if seed % 3 == 1 else slice(None)
    options = {"with_states": seed % 3 == 0, "read": read, **options[seed % 4]}
    assert_as_the_scan(make, weights, initial, x, **options)
