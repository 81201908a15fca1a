"""Cells of every kind on the kernel, what leaves the loop, and what is left to the scan."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from benchmarks.cells import SLSTM
from seqkit.rnn.backends.native.program import assembler
from seqkit.rnn.backends.native.program.disassembler import disassemble_step
from tests.helpers import LAYOUTS, assert_close, compilations, flax_nnx, randomised
from tests.rnn.backends.native.program.comparison import (
    assert_as_the_scan,
    batch,
    normal,
    results,
)

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

KEY = jax.random.key(0)
X, H, W = batch(6), normal(5, 6), normal(6, 6)
FLAGS = np.random.default_rng(0).random(X.mask.shape) < 0.3


def itself(cell):
    return cell


def elman(w):
    return lambda h, x: (jnp.tanh(h @ w + x),) * 2


def built_in(kind, inputs=6, hidden=20, **options):
    cell = jax.eval_shape(lambda: kind.init(KEY, inputs, hidden, **options))
    return randomised(cell, scale=(inputs + hidden) ** -0.5)


LSTM = built_in(sk.LSTM)
RESTART = randomised(LSTM.zero_state(5), 3)
CELLS = {
    "layer_norm": (built_in(sk.LSTM, layer_norm=True), {"reverse": True}),
    "dropout": (built_in(sk.GRU, reset_after=False), {"recurrent_dropout": 0.3, "key": KEY}),
    "done_reset_to_states": (LSTM, {"done": FLAGS, "reset_to": RESTART, "with_states": True}),
    "slstm": (SLSTM(*jax.tree.leaves(LSTM)), {"shrink": True, "unroll": 2}),
    "peepholes": (built_in(sk.LSTM, peepholes=True, activation="relu"), {"reset": FLAGS}),
    "gru_layer_norm": (built_in(sk.GRU, layer_norm=True), {}),
    "min_gru": (built_in(sk.MinGRU), {}),
}


@pytest.mark.variants(1)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_with_options(name):
    cell, options = CELLS[name]
    assert_as_the_scan(
        itself, cell, jax.tree.map(abs, randomised(cell.zero_state(5))), X, **options
    )


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("inputs", "hidden", "lengths"),
    [(30, 200, (9, 8)), (5, 17, (3, 1, 2) * 100), (64, 64, tuple(range(40, 70))), (9, 33, (600,))],
    ids=["shared weights", "more runs than lanes", "several blocks", "one run"],
)
def test_each_way_of_sharing_out_the_work(inputs, hidden, lengths):
    cell = built_in(sk.LSTM, inputs, hidden, peepholes=True)
    assert_as_the_scan(itself, cell, None, batch(inputs, lengths=lengths))


@pytest.mark.exhaustive
def test_bfloat16_is_as_near_to_float32_as_a_few_roundings():
    cell, x = CELLS["layer_norm"][0], batch(6, dtype=jnp.bfloat16)
    assert_as_the_scan(itself, cell, None, x, share=2**-5)


@pytest.mark.variants(1)
@pytest.mark.parametrize("kind", ["OptimizedLSTMCell", "LSTMCell", "GRUCell", "MGUCell"])
def test_a_linen_cell(kind):
    module = getattr(pytest.importorskip("flax.linen"), kind)(8)
    initial = randomised(module.initialize_carry(KEY, (5, 6)))
    variables = jax.eval_shape(module.init, KEY, initial, H)
    with jax.numpy_rank_promotion("allow"):
        assert_as_the_scan(module.bind, randomised(variables), initial, X)


@pytest.mark.exhaustive
def test_an_nnx_cell():
    nnx = flax_nnx()
    graph, weights = nnx.split(nnx.LSTMCell(6, 6, rngs=nnx.Rngs(0)))
    assert_as_the_scan(functools.partial(nnx.merge, graph), weights, (H, -H), X)


@pytest.mark.exhaustive
def test_equinox_cells():
    equinox = pytest.importorskip("equinox")

    def make(cells):
        return lambda state, x: ((cells[0](x, state[0]), h := cells[1](state[0][0], state[1])), h)

    cells = equinox.nn.LSTMCell(6, 6, key=KEY), equinox.nn.GRUCell(6, 6, key=KEY)
    assert_as_the_scan(make, cells, ((H, -H), H / 2), X)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decaying(sk.Cell):
    input_kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array

    def project(self, inputs):
        x, dt = inputs
        return super().project(x), jnp.exp(-dt * jnp.exp(self.bias))

    def step(self, h, projected, recurrent):
        return (jnp.tanh(recurrent(h * projected[1], plus=projected[0])),) * 2


@pytest.mark.exhaustive
def test_a_cell_takes_the_time_between_steps_too():
    cell, x = Decaying(W, -W.T, W[0]), X.with_values((X.values, abs(X.values[..., 0])))
    assert_as_the_scan(itself, cell, None, x, recurrent_dropout=0.2, key=KEY)
    h = cell.zero_state()
    for now in zip(*sk.unpack(x)[0], strict=True):
        h, _ = cell(h, now)
    assert_close(sk.dynamic_rnn(cell, x)[0][0], h)
    with pytest.raises(TypeError, match=r"LSTM takes one array.*project"):
        sk.dynamic_rnn(LSTM, x)


def test_work_on_the_input_that_the_kernel_lacks_is_left_to_jax():
    def make(table):
        def step(h, now):
            x = jnp.cumsum(table[now[0]] / jnp.linalg.norm(now[1]))
            return (jnp.where(now[0] == 1, h, jnp.tanh(h @ table + x)),) * 2

        return step

    tokens = np.arange(X.mask.size, dtype=np.int32).reshape(X.mask.shape) % 6
    assert_as_the_scan(make, W, H, X.with_values((tokens, X.values)))


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvp(lambda v, d: (spike(v[0]), d[0] / (1 + v[0] ** 2)))


@jax.custom_vjp
def clipping(h, w):
    return h @ w


clipping.defvjp(
    lambda h, w: (h @ w, (h, w)),
    lambda kept, d: (jnp.clip(kept[1] @ d, -0.1, 0.1), 2 * jnp.outer(kept[0], d)),
)


def test_a_users_own_derivatives_and_a_boolean_in_the_state():
    def make(w):
        def step(state, x):
            v = jnp.where(state[1], 0, state[0]) + clipping(spike(state[0]), w) + x
            return (v, v > 1), spike(v)

        return step

    assert_as_the_scan(make, W, (H, H > 0), X)


def matmuls(step):
    """The phase and the op of each matmul, forward and then backward."""
    found = []
    for listing in disassemble_step(step, X, H).split("backward"):
        phases = re.findall(r"(\w+):\n((?:    .*\n?)*)", listing)
        found.append(
            [(phase, op) for phase, text in phases for op in re.findall("matmul|outer", text)]
        )
    return [sorted(each) for each in found]


def test_only_the_product_with_the_state_stays_in_the_loop():
    both = normal(12, 6)

    def step(h, x):
        h = jnp.tanh(jnp.concatenate([x, h]) @ (both / jnp.linalg.norm(both)))
        return h, h @ W

    each = [("epilogue", "matmul"), ("loop", "matmul"), ("prologue", "matmul")]
    assert matmuls(step) == [each, sorted([("epilogue", "outer")] * 3 + each)]


def test_a_sequence_gets_the_same_bits_in_any_layout():
    cell = CELLS["layer_norm"][0]
    found = [sk.dynamic_rnn(cell, batch(6, layout=kind), kernel="native") for kind in LAYOUTS]
    for finals, y in found[1:]:
        assert_close((finals, sk.unpack(y)), (found[0][0], sk.unpack(found[0][1])), 0)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_a_batch_with_no_steps(shape):
    x = sk.Ragged.from_padded(np.full((*shape, 6), np.nan), np.zeros(shape[0], int))

    def make(w):
        return lambda h, x: elman(w / jnp.linalg.norm(w))(h, x)

    got = results(make, 0 * W, H[: shape[0]], x, "native")
    assert_close((got[0], got[3]), (0 * W, H[: shape[0]]), 0)
    assert not got[4].any()


def test_a_cell_is_translated_and_compiled_once_without_jit():
    traces = []

    def counting(z):
        traces.append(z)
        return jnp.tanh(z)

    cell = dataclasses.replace(LSTM, activation=counting)
    sk.dynamic_rnn(cell, X, kernel="native")
    with compilations() as seen:
        sk.dynamic_rnn(cell, X, kernel="native")
    assert (len(traces), seen) == (1, [])


def test_under_shard_map_the_weights_gradient_is_summed_over_devices():
    def total(kernel, w, values):
        x = sk.Ragged.from_padded(values)

        def step(h, x):
            return (jax.nn.relu(h @ w + w[0] * x) / 2,) * 2

        return sk.dynamic_rnn(step, x, initial_state=H[:1].repeat(len(values), 0), kernel=kernel)[0]

    mesh, rows = Mesh(jax.devices("cpu")[:2], "data"), PartitionSpec("data")
    specs = {"mesh": mesh, "in_specs": (PartitionSpec(), rows), "out_specs": rows}
    ways = (
        jax.shard_map(functools.partial(total, "native"), **specs),
        functools.partial(total, "scan"),
    )
    gradients = [jax.jit(jax.grad(lambda *a, f=f: f(*a).sum(), (0, 1))) for f in ways]
    assert_close(*(gradient(W, normal(4, 3, 6)) for gradient in gradients))


@jax.custom_vjp
def forward_only(h):
    return h


def _never(*_):
    raise NotImplementedError("It has none.")


forward_only.defvjp(lambda h: (h, None), _never)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (jnp.sort, "does not support sort, which the cell uses"),
        (jnp.cumsum, "does not support cumsum"),
        (lambda h: h[np.array([1, 0, 2, 5, 4, 3, 7, 6])], "does not support gather"),
        (lambda h: lax.cond(h[0] > 0, jnp.sin, jnp.cos, h), "does not support cond"),
        (lambda h: h.astype(jnp.int32).astype(h.dtype), "convert_element_type to int32"),
        (lambda h: h.astype(jnp.float16).astype(h.dtype), "to float16"),
        (lax.round, "round with rounding_method=AWAY_FROM_ZERO"),
        (lambda h: jax.debug.callback(lambda _: None, h) or h, "side effects"),
        (forward_only, "cannot differentiate the cell: It has none"),
        (lambda h: jnp.outer(h, jnp.ones(20_000)).mean(1), "one has 160,000"),
        (lambda h: h * jnp.tile(h, 2000)[::2].var(), "up to 4,096 instructions"),
    ],
)
def test_anything_else_goes_to_the_scan_and_is_named(change, message):
    def step(h, x):
        return (change(jnp.tanh(h + x)),) * 2

    x = sk.Ragged.from_padded(np.zeros((5, 30, 8)))
    choice = sk.which_kernel(step, x, initial_state=x.values[:, 0])
    assert choice.kernel == "scan"
    assert message in choice.declined["native"]
    with pytest.raises(ValueError, match=message):
        sk.dynamic_rnn(step, x, initial_state=x.values[:, 0], kernel="native")


@pytest.mark.parametrize("field", [0, 1, 2, 4, 5, 8])
def test_the_kernel_refuses_a_program_that_is_not_sound(field, monkeypatch):
    def broken(step, keep):
        program = sound(step, keep)
        program.code[0, field] = 10**6
        return program

    sound = assembler.forward
    monkeypatch.setattr(assembler, "forward", broken)
    with pytest.raises(jax.errors.JaxRuntimeError, match="not sound"):
        jax.block_until_ready(sk.dynamic_rnn(elman(W), X, initial_state=H, kernel="native"))
