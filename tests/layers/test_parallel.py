"""A model that is divided among devices gives one device's results, for a share of the work."""

import dataclasses
import functools
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import seqkit as sk
from benchmarks import hlo
from tests.helpers import assert_within, randomised

KEY, WIDTH = jax.random.key(0), 8
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
exhaustive, release = pytest.mark.exhaustive, pytest.mark.release

pytestmark = pytest.mark.filterwarnings("error:sk.shard replicated")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@sk.tensor_parallel
class Averages:
    """A user's layer with a state: a moving average of each hidden unit."""

    up: jax.Array
    down: jax.Array
    offset: jax.Array

    def division(self):
        return sk.Division({"up": 1, "down": 0}, state=0, bias="offset")

    def zero_state(self, *batch, dtype=None, max_length=None):
        return jnp.zeros((*batch, self.up.shape[1]))

    def __call__(self, x, *, initial_state=None, reset=None, done=None, key=None):
        hidden = x.map(lambda step: sk.matmul(step, self.up))
        if initial_state is None:
            initial_state = self.zero_state(x.num_segments)
        state, y = sk.dynamic_rnn(average, hidden, initial_state=initial_state, reset=reset)
        return state, y.map(lambda h: sk.matmul(h, self.down) + self.offset)

    def step(self, state, x):
        state, h = average(state, sk.matmul(x, self.up))
        return state, sk.matmul(h, self.down) + self.offset


def average(state, x):
    return (0.5 * (state + x),) * 2


def attention(**options):
    return sk.Attention.init(KEY, WIDTH, heads=4, **options)


def scanned():
    block = sk.Residual([sk.RMSNorm.init(WIDTH), sk.MLP.init(KEY, WIDTH, 4)], dropout=0.3)
    return sk.Sequential([block] * 2, scan=True, remat=True)


LAYERS = {
    "mlp": lambda: sk.MLP.init(KEY, WIDTH, 6, bias=True),
    "attention": lambda: attention(key_heads=2, bias=True, gated=True, qk_norm=True),
    "one_key_head": lambda: attention(key_heads=1, bias=True),
    "mamba2": lambda: sk.Mamba2.init(KEY, WIDTH, head_size=4, state_size=2),
    "two_groups": lambda: sk.Mamba2.init(KEY, WIDTH, head_size=4, state_size=2, groups=2),
    "deltanet": lambda: sk.GatedDeltaNet.init(KEY, WIDTH, heads=4, key_heads=2),
    "own": lambda: Averages(jnp.ones((WIDTH, 4)), jnp.ones((4, WIDTH)), jnp.ones(WIDTH)),
    "scanned": scanned,
    "encoder_parts": lambda: sk.Sequential(
        [
            sk.Positions.init(KEY, 16, WIDTH),
            sk.Linear.init(KEY, WIDTH, WIDTH),
            sk.LayerNorm.init(WIDTH),
            sk.Conv.init(KEY, WIDTH, WIDTH, 3),
            sk.Conv.init(KEY, WIDTH, WIDTH, 2, groups=2),
        ]
    ),
    "recurrent": lambda: sk.Sequential(
        [
            sk.ShortConv.init(KEY, WIDTH),
            sk.Mamba.init(KEY, WIDTH, state_size=2, step_rank=2),
            sk.StackedRNN.init(KEY, WIDTH, WIDTH, peepholes=True),
        ]
    ),
}


def batch(width=WIDTH):
    """Shared rows, an empty sequence, and NaN at padding."""
    rng = np.random.default_rng(0)
    x = sk.pack([rng.normal(size=(n, width)).astype("f") for n in (5, 3, 0, 6)], rows=2, time=8)
    return x.with_values(np.where(np.asarray(x.mask)[..., None], x.values, np.nan))


@jax.jit
def run(layer, x):
    """The loss, the state and the gradients of a batch with a reset, and then of a further step."""

    def loss(layer, values):
        start = layer.zero_state(x.num_segments, max_length=8)
        options = {"initial_state": start, "reset": x.positions == 4, "key": KEY}
        state, y = layer(x.with_values(values), **options)
        state, last = jax.vmap(layer.step)(state, jnp.ones((x.num_segments, WIDTH)))
        return jnp.sin(y.values).sum() + jnp.sin(last).sum(), state

    return jax.value_and_grad(loss, (0, 1), has_aux=True)(layer, x.values)


@functools.cache
def on_one_device(name):
    layer = randomised(jax.eval_shape(LAYERS[name]))
    return layer, run(layer, batch())


def mesh(role, kind):
    return jax.set_mesh(jax.make_mesh((2,), ("model" if role == "tensor" else "data",), (kind,)))


def divided(tree, role):
    return sk.shard(tree, **{role: "model" if role == "tensor" else "data"})


def cases():
    quick = {("mlp", "tensor", EXPLICIT), ("mlp", "fsdp", AUTO), ("own", "tensor", AUTO)}
    in_ci = {("one_key_head", "tensor", EXPLICIT), ("encoder_parts", "fsdp", EXPLICIT)}
    in_ci |= {("mamba2", "tensor", AUTO), ("scanned", "tensor", EXPLICIT)}
    for name in LAYERS:
        for role in ("fsdp",) if name in ("encoder_parts", "recurrent") else ("tensor", "fsdp"):
            for kind in (EXPLICIT, AUTO):
                case = name, role, kind
                marks = () if case in quick else exhaustive if case in in_ci else release
                yield pytest.param(*case, marks=marks, id=f"{name}-{role}-{kind.name}")


@pytest.mark.parametrize(("name", "role", "kind"), list(cases()))
def test_values_states_and_gradients_are_one_devices_with_no_collective_over_time(name, role, kind):
    layer, want = on_one_device(name)
    with mesh(role, kind):
        layer, x = divided((layer, batch()), role)
        program = run.lower(layer, x).compile()
    got, over_layers = program(layer, x), int(name == "scanned")
    assert max(each.loops for each in hlo.collectives(program.as_text())) == over_layers
    assert_within(got[0], want[0], 2e-5)
    assert_within(
        *(np.concatenate(list(map(np.ravel, jax.tree.leaves(r[1])))) for r in (got, want)), 2e-5
    )
    for weight, gradient in zip(*map(jax.tree.leaves, (layer, got[1][0])), strict=True):
        assert weight.is_fully_replicated or not gradient.is_fully_replicated


@exhaustive
def test_dynamic_rnn_steps_a_layer_whose_state_is_divided():
    @jax.jit
    def stepped(layer, x):
        return sk.dynamic_rnn(layer.step, x, initial_state=layer.zero_state(x.num_segments))

    layer = randomised(jax.eval_shape(LAYERS["own"]))
    with mesh("tensor", EXPLICIT):
        got = stepped(*divided((layer, batch()), "tensor"))
    assert_within(got, layer(batch()), 2e-5)


def test_a_kv_cache_starts_divided_and_a_step_keeps_it_so():
    with mesh("tensor", EXPLICIT):
        layer = divided(jax.eval_shape(lambda: attention(key_heads=2)), "tensor")
        start = jax.eval_shape(lambda layer: layer.zero_state(3, max_length=5), layer)
        step = jax.vmap(sk.Attention.step, (None, 0, 0))
        after, _ = jax.eval_shape(step, layer, start, jnp.ones((3, WIDTH)))
    for cache in (start, after):
        assert cache.keys.sharding.shard_shape(cache.keys.shape) == (3, 1, 5, 2)


@exhaustive
@pytest.mark.usefixtures("native_kernels")
@pytest.mark.parametrize(("role", "kind"), [("tensor", AUTO), ("fsdp", EXPLICIT)])
def test_native_kernels_run_on_each_share_and_no_weight_is_gathered_by_tensor(role, kind):
    layer = randomised(jax.eval_shape(lambda: attention(key_heads=2)))
    forced = jax.jit(lambda layer, x: layer(x, kernel="native")[1].values)
    with mesh(role, kind):
        arguments = divided((layer, batch()), role)
        program = forced.lower(*arguments).compile()
    assert_within(program(*arguments), forced(layer, batch()), 2e-5)
    kinds = [each.kind for each in hlo.collectives(program.as_text())]
    assert kinds == ["all-reduce"] if role == "tensor" else "all-gather" in kinds


@pytest.mark.parametrize(
    ("role", "kind"),
    [
        pytest.param("tensor", EXPLICIT, marks=exhaustive),
        *(pytest.param(*c, marks=release) for c in [("tensor", AUTO), ("fsdp", EXPLICIT)]),
    ],
)
def test_adapters_train_on_a_quantised_base(role, kind):
    def init():
        mixer = sk.Mamba2.init(KEY, 64, head_size=32, state_size=2, expand=1)
        return sk.Sequential([mixer, sk.Linear.init(KEY, 64, 64), sk.MLP.init(KEY, 64, 64)])

    base = jax.jit(sk.quantize)(randomised(jax.eval_shape(init), scale=0.2))
    adapters = randomised(jax.eval_shape(lambda: sk.init_lora(base, KEY, rank=2)), scale=0.2)

    @jax.jit
    @jax.value_and_grad
    def loss(adapters, base, x):
        return jnp.sin(sk.with_lora(base, adapters)(x)[1].values).sum()

    arguments = adapters, base, batch(64)
    with mesh(role, kind), warnings.catch_warnings(action="ignore"):  # Linear has no division.
        got = loss(*divided(arguments, role))
    assert_within(got, loss(*arguments), 1e-4)


@pytest.mark.parametrize(
    "options",
    [pytest.param("--tensor 2 --axes explicit", marks=exhaustive), pytest.param("", marks=release)],
)
def test_a_hybrid_on_four_devices_is_within_its_limits(options):
    command = [sys.executable, "-m", "benchmarks.sharding", *options.split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("OK") == (1 if options else 6)
