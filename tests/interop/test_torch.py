"""Against real PyTorch, whose own initial biases are not zero."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, flax_nnx, randomised

torch = pytest.importorskip("torch")
nn = torch.nn

KEY = jax.random.key(0)
DATA = [np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32) for n in (4, 1, 3)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def theirs(module, state=None):
    """Final states ``[part][cell, sequence, hidden]``, and each sequence's outputs."""
    packed = nn.utils.rnn.pack_sequence(list(map(torch.from_numpy, DATA)), enforce_sorted=False)
    y, state = module(packed, state)
    return (state if isinstance(state, tuple) else (state,)), nn.utils.rnn.unpack_sequence(y)


def assert_same(rnn, module):
    states, y = jax.jit(lambda rnn, x: rnn(x))(rnn, sk.pack(DATA))
    parts = [np.stack(part) for part in zip(*map(jax.tree.leaves, states), strict=True)]
    with torch.no_grad():
        assert_close((parts, sk.unpack(y)), theirs(module))


def loaded(module, saved):
    module.load_state_dict({name: torch.from_numpy(array) for name, array in saved.items()})
    return module


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("layers", "both"), [(1, False), (2, True), (11, False)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_there_and_back(kind, layers, both, bias):
    def make():
        return getattr(nn, kind)(3, 3, layers, bias=bias, bidirectional=both)

    module = make()
    rnn = sk.interop.from_torch(module.state_dict())
    back = loaded(make(), sk.interop.to_torch(rnn, bias=bias))
    with torch.no_grad():
        assert_close(theirs(back), theirs(module))
    if layers < 11:  # Eleven are there for the order of their names: l10 sorts before l2.
        assert_same(rnn, module)


def test_initial_states_and_gradients_agree():
    module, h, c = nn.LSTM(3, 2, 2), torch.randn(2, 3, 2), torch.randn(2, 3, 2)
    sum(y.sin().sum() for y in theirs(module, (h, c))[1]).backward()
    initial = tuple(map(sk.LSTMState, h.numpy(), c.numpy()))

    def loss(rnn, x):
        return jnp.sin(rnn(x, initial_state=initial)[1].values).sum()

    grads = jax.jit(jax.grad(loss))(sk.interop.from_torch(module.state_dict()), sk.pack(DATA))
    for name, got in sk.interop.to_torch(grads).items():
        if not name.startswith("bias_hh"):
            assert_close(got, getattr(module, name).grad)


def test_two_biases_act_as_their_sum():
    saved = {name: np.zeros(a.shape) for name, a in nn.LSTM(1, 1).state_dict().items()}
    saved.update(bias_ih_l0=np.full(4, 0.25), bias_hh_l0=np.full(4, 0.5))
    assert sk.interop.from_torch(saved).cells[0].bias.tolist() == [0.75] * 4


def test_a_gru_that_replaces_goes_out_as_one_that_keeps():
    cell = randomised(sk.GRU.init(KEY, 3, 3, update="replace"))
    assert_same(sk.StackedRNN((cell,)), loaded(nn.GRU(3, 3), sk.interop.to_torch(cell)))


def test_an_nnx_module_goes_out_as_its_layer():
    flax_nnx()
    rnn = sk.StackedRNN.init(KEY, 3, 3)
    assert_close(sk.interop.to_torch(sk.interop.to_nnx(rnn)), sk.interop.to_torch(rnn), 0)


def test_a_cell_a_prefix_bfloat16_and_later_training():
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "rnn": nn.GRUCell(3, 2)})
    with pytest.raises(ValueError, match=r"holds 'head.weight'.*prefix='rnn\.'"):
        sk.interop.from_torch(model.state_dict())
    (cell,) = sk.interop.from_torch(model.state_dict(), prefix="rnn.").cells
    with torch.no_grad():
        want = model["rnn"](torch.ones(3))
        model["rnn"].weight_ih.zero_()
    assert_close(cell(cell.zero_state(), jnp.ones(3))[1], want)
    half = sk.interop.from_torch(nn.LSTM(3, 2).bfloat16().state_dict())
    assert half.cells[0].input_kernel.dtype == jnp.bfloat16
    assert loaded(nn.LSTM(3, 2), sk.interop.to_torch(half)).weight_ih_l0.any()


def edited(**changes):
    saved = {**nn.LSTM(3, 2, 2).state_dict(), **changes}
    return {name: value for name, value in saved.items() if value is not None}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTM(3, 4, proj_size=2).state_dict(), "proj_size"),
        (lambda: nn.RNN(3, 2).state_dict(), "Elman"),
        (lambda: nn.LSTM(3, 2), r"Pass module.state_dict\(\)"),
        (lambda: edited(bias_hh_l1=None), "lacks 'bias_hh_l1'"),
        (lambda: edited(weight_hh_l0_orig=np.ones(1)), "weight_hh_l0_orig.*pruning"),
        (lambda: edited(weight_ih_l1=np.ones((8, 5))), r"weight_ih_l1 has shape \(8, 5\)"),
        (lambda: edited(weight_ih_l0=np.ones((8, 3), int)), "dequantise"),
        (lambda: {"epoch": 3, "model": edited()}, r"training checkpoint.*\['model'\]"),
        (dict, "has no key"),
    ],
)
def test_what_cannot_come_in_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.interop.from_torch(make())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peepholes": True}, "peepholes"),
        ({"layer_norm": True}, "layer_norm"),
        ({"cell_activation": "relu"}, "cell_activation='relu'"),
        ({"cell": sk.GRU, "reset_after": False}, "reset_after=False"),
        ({"cell": sk.MinGRU}, "MinGRU"),
        ({"direction": "alternating", "num_layers": 2}, "alternating"),
    ],
)
def test_what_cannot_go_out_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sk.interop.to_torch(sk.StackedRNN.init(KEY, 3, 3, **options))


def test_no_bias_and_no_layer_is_dropped_on_the_way_out():
    rnn = sk.StackedRNN.init(KEY, 3, 3)
    with pytest.raises(ValueError, match="bias_ih_l0 is not zero"):
        sk.interop.to_torch(rnn, bias=False)
    with pytest.raises(ValueError, match="different kinds"):
        sk.interop.to_torch(dataclasses.replace(rnn, cells=(*rnn.cells, sk.GRU.init(KEY, 3, 3))))
