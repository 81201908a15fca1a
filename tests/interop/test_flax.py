"""Against real Flax: its weights, its cells under ``dynamic_rnn``, and the nnx adapter."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import seqkit as sk
from tests.helpers import assert_close, equations, flax_nnx, randomised

pytestmark = pytest.mark.usefixtures("with_optax")

KEY = jax.random.key(0)
DATA = [np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32) for n in (3, 0, 1, 2)]
KINDS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell"]


@pytest.fixture
def nnx():
    return flax_nnx()


def carry(kind):
    h, c = (randomised(jnp.zeros((len(DATA), 2)), seed) for seed in (1, 2))
    return h if kind == "GRUCell" else (c, h)


def flax_cell(api, kind, **options):
    """A callable cell with random weights, and the arguments for ``from_flax``."""
    if api == "nnx":
        nnx = flax_nnx()
        cell = getattr(nnx, kind)(3, 2, rngs=nnx.Rngs(0), **options)
        nnx.update(cell, randomised(nnx.state(cell, nnx.Param)))
        return cell, (cell,)
    cell = getattr(linen, kind)(2, **options)
    variables = randomised(jax.eval_shape(cell.init, KEY, carry(kind), jnp.ones((len(DATA), 3))))
    return cell.bind(variables), (cell, variables)


def stepped(cell, initial):
    finals, outputs = [], []
    for i, steps in enumerate(DATA):
        state, ys = jax.tree.map(lambda a, i=i: a[i], initial), np.zeros((len(steps), 2))
        for t, x in enumerate(steps):
            state, ys[t] = cell(state, x)
        finals.append(state)
        outputs.append(ys)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *finals), outputs


@pytest.mark.variants(1)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_flax_cell_runs_as_it_is_and_converted(api, kind):
    options = {"activation_fn": jax.nn.softplus} if kind == "LSTMCell" else {}
    (cell, arguments), initial = flax_cell(api, kind, **options), carry(kind)
    want, x = stepped(cell, initial), sk.pack(DATA)

    state, y = jax.jit(lambda: sk.dynamic_rnn(cell, x, initial_state=initial))()
    assert_close((state, sk.unpack(y)), want)

    ours = initial if kind == "GRUCell" else sk.LSTMState(h=initial[1], c=initial[0])
    state, y = sk.dynamic_rnn(sk.interop.from_flax(*arguments), x, initial_state=ours)
    assert_close((state if kind == "GRUCell" else (state.c, state.h), sk.unpack(y)), want)


@pytest.mark.parametrize("convert", [False, True])
def test_gradients_reach_an_nnx_cell(nnx, convert):
    (cell, _), initial, x = flax_cell("nnx", "GRUCell"), carry("GRUCell"), sk.pack(DATA)

    def ours(cell):
        cell = sk.interop.from_flax(cell) if convert else cell
        return sk.dynamic_rnn(cell, x, initial_state=initial)[0][2].sum()

    want = nnx.grad(lambda cell: cell(initial[2], DATA[2][0])[0].sum())(cell)
    assert_close(nnx.jit(nnx.grad(ours))(cell), want)


def test_a_step_matches_nnxs_with_the_weights_copied_by_hand(nnx):
    x, h, c = randomised((jnp.zeros(3), jnp.zeros(2), jnp.zeros(2)))
    lstm, ours = nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(0)), randomised(sk.LSTM.init(KEY, 3, 2))
    lstm.dense_i.kernel[...], lstm.dense_h.kernel[...] = ours.input_kernel, ours.recurrent_kernel
    lstm.dense_h.bias[...] = ours.bias
    assert_close(ours(sk.LSTMState(h, c), x)[0], lstm((c, h), x)[0][::-1])


def test_inside_a_linen_module_both_kinds_of_cell_are_initialised_and_trained():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            _, y = sk.dynamic_rnn(linen.GRUCell(2), x, initial_state=carry("GRUCell"))
            return sk.dynamic_rnn(self.param("top", sk.GRU.init, 2, 2), y)[0].sum()

    x = sk.pack(DATA)
    grads = jax.jit(lambda: jax.grad(Model().apply)(Model().init(KEY, x), x))()
    assert set(grads["params"]) == {"GRUCell_0", "top"}
    assert all(leaf.any() for leaf in jax.tree.leaves(grads))


def test_mistakes_with_flax_cells_name_the_remedy():
    x, cell = sk.pack(DATA), linen.GRUCell(2)
    with pytest.raises(TypeError, match=r"cell\.bind"):
        sk.dynamic_rnn(cell, x, initial_state=carry("GRUCell"))
    with pytest.raises(ValueError, match="initialize_carry"):
        sk.dynamic_rnn(flax_cell("linen", "GRUCell")[0], x)
    with pytest.raises(ValueError, match="Pass its variables"):
        sk.interop.from_flax(cell)
    with pytest.raises(ValueError, match="lacks one of"):
        sk.interop.from_flax(cell, {"params": {"other": {}}})
    with pytest.raises(TypeError, match="MGUCell"):
        sk.interop.from_flax(linen.MGUCell(2))


def test_adapted_layers_train_under_an_nnx_optimizer_as_under_optax(nnx):
    layers = (
        sk.GRU.init(KEY, 3, 2),
        sk.StackedRNN.init(KEY, 2, 2),
        sk.OutputHead.init(KEY, 2, 4),
    )

    def loss(layers, x):
        cell, rnn, head = layers
        _, y = rnn(sk.dynamic_rnn(cell, x)[1])
        return head.softmax_loss(sk.pool(y, "last"), jnp.arange(4)).mean()

    model, x = nnx.List(map(sk.interop.to_nnx, layers)), sk.pack(DATA)
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model, x)))
    plain = jax.jit(lambda w: jax.tree.map(lambda p, g: p - 0.5 * g, w, jax.grad(loss)(w, x)))
    start = layers
    for _ in range(2):
        step(model, optimizer)
        layers = plain(layers)
    assert_close([module.layer for module in model], layers)
    assert not np.allclose(model[0].layer.input_kernel, start[0].input_kernel)


def test_an_adapted_cell_keeps_the_fast_path_and_integer_leaves_are_not_trained(nnx):
    module = sk.interop.to_nnx(sk.LSTM.init(KEY, 3, 2))
    jaxpr = jax.make_jaxpr(lambda x: sk.dynamic_rnn(module, x))(sk.pack(DATA))
    assert any(e.primitive.name == "custom_jvp_call" for e, _ in equations(jaxpr))
    assert (module.hidden_size, module.zero_state(5).c.shape) == (2, (5, 2))
    mixed = sk.interop.to_nnx({"table": jnp.ones(2), "ids": jnp.arange(2)})
    assert len(jax.tree.leaves(nnx.state(mixed, nnx.Param))) == 1
    with pytest.raises(TypeError, match="not a pytree of arrays"):
        sk.interop.to_nnx(sk.LSTM)


@pytest.mark.parametrize("kind", [sk.LSTM, sk.GRU, sk.MinGRU])
def test_an_adapted_cell_runs_under_flaxs_own_rnn(nnx, kind):
    cell, x = kind.init(KEY, 3, 2), sk.Ragged.from_padded(*sk.pack(DATA).to_padded())
    rnn = nnx.RNN(sk.interop.to_nnx(cell))
    got = nnx.jit(lambda rnn: rnn(x.values))(rnn)
    assert_close(jnp.where(x.mask[..., None], got, 0), sk.dynamic_rnn(cell, x)[1].values)
    with pytest.raises(TypeError, match="not a cell"):
        nnx.RNN(sk.interop.to_nnx(sk.StackedRNN((cell,))))(x.values)


def test_nnx_filters_see_each_part_of_a_weights_path(nnx):
    rnn = randomised(sk.StackedRNN.init(KEY, 3, 2, num_layers=2))
    module = sk.interop.to_nnx(rnn)
    biases = jax.tree.leaves(nnx.state(module, nnx.PathContains("bias")))
    assert_close(biases, [cell.bias for cell in rnn.cells], 0)
    assert len(jax.tree.leaves(nnx.state(module, nnx.PathContains(1)))) == 3


@pytest.mark.parametrize(
    "make", [lambda: sk.StackedRNN.init(KEY, 3, 2), lambda: sk.RMSNorm.init(3)]
)
def test_nnx_tabulates_a_module_that_calls_a_layer(nnx, make):
    class Model(nnx.Module):
        def __init__(self):
            self.inner = sk.interop.to_nnx(make())

        def __call__(self, x):
            _, y = self.inner(x)
            return y.values

    model, x = Model(), sk.pack(DATA)
    count = sum(leaf.size for leaf in jax.tree.leaves(model.inner.layer))
    for module in (model, model.inner):
        table = nnx.tabulate(module, x, console_kwargs={"force_terminal": False, "width": 200})
        assert "1.values" in table
        assert f"Total Parameters: {count} " in table
    assert type(model.inner(x)) is tuple


def test_dropout_follows_train_and_eval(nnx):
    rnn, x = sk.StackedRNN.init(KEY, 3, 8, recurrent_dropout=0.5), sk.pack(DATA)
    module = sk.interop.to_nnx(rnn, rngs=nnx.Rngs(0))
    run = nnx.jit(lambda module: module(x)[1].values)
    assert not np.allclose(run(module), run(module))
    module.eval()
    assert_close(run(module), rnn(x)[1].values)
    with pytest.raises(ValueError, match=r"module\.eval"):
        sk.interop.to_nnx(rnn)(x)


def test_a_flax_that_does_not_suit_this_jax_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=rf"on jax {jax.__version__}.*Upgrade flax, or"):
        sk.interop.to_nnx(sk.GRU.init(KEY, 3, 2))


def test_so_is_one_that_fails_on_a_name_that_jax_has_dropped(monkeypatch):
    def old_flax(name):
        raise AttributeError("module 'jax.experimental.hijax' has no attribute 'Old'")

    cell = sk.GRU.init(jax.random.key(0), 1, 1)
    with monkeypatch.context() as patch:
        patch.setattr("importlib.import_module", old_flax)
        with pytest.raises(ImportError, match=r"no attribute 'Old'.*flax 0\.12\.10"):
            sk.interop.to_nnx(cell)
