"""What the kernel computes, on every instruction set that this CPU has."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.kernels import wrapper
from seqkit.kernels.native import run_pass
from seqkit.ragged import assemble
from seqkit.rnn.backends import native
from seqkit.rnn.backends.call import Call, Options
from seqkit.rnn.backends.native.passes import LIBRARY
from tests.helpers import (
    LAYOUTS,
    assert_close,
    assert_within,
    lay_out,
    layout_ids,
    randomised,
    temp_bytes,
)

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

KEY = jax.random.key(0)
CELLS = {
    "lstm": sk.LSTM.init,
    "gru": sk.GRU.init,
    "replacing": functools.partial(sk.GRU.init, update="replace"),
    "paddle": functools.partial(sk.GRU.init, reset_after=False, update="replace"),
    "reset_first": functools.partial(sk.GRU.init, reset_after=False),
}
# Relative to the largest entry of a result. They are a few roundings of each dtype.
TOLERANCE = {"float32": 2**-18, "bfloat16": 2**-6}


class Case(NamedTuple):
    cell: str
    inputs: int
    hidden: int
    dtype: str = "float32"
    mode: str = "forward"
    rows: int = 5
    time: int = 30

    def __str__(self):
        return "-".join(map(str, self))


CASES = [
    Case("lstm", 128, 128, mode="reverse", rows=16, time=90),  # Several blocks, on two threads.
    Case("lstm", 1, 1, mode="done", rows=300, time=4),  # More sequences than lanes.
    Case("lstm", 300, 272, rows=1, time=3),
    Case("reset_first", 37, 270, mode="done", rows=4, time=8),  # Weights read where they lie.
    Case("gru", 300, 21, mode="reverse", rows=2, time=9),
    Case("lstm", 50, 50),  # Rows that begin at no multiple of a vector.
    Case("lstm", 33, 65, "bfloat16", "done"),
    Case("lstm", 100, 100, mode="reverse"),
    Case("gru", 7, 33, mode="reset"),
    Case("replacing", 20, 64, mode="done"),
    Case("paddle", 17, 270, mode="reverse", rows=2),
    Case("reset_first", 64, 48, mode="reset"),
    Case("gru", 64, 64, "bfloat16", "reverse"),
    Case("paddle", 5, 19, "bfloat16"),
]


def arguments(case, layout="scattered"):
    """``(cell, values, initial)``, the batch, and the options. The padding holds NaN."""
    rng = np.random.default_rng(0)
    lengths = [0, *rng.integers(1, case.time + 1, case.rows - 1)] if case.rows > 1 else [case.time]
    data = [rng.normal(size=(n, case.inputs)).astype(case.dtype) for n in lengths]
    ids = layout_ids(layout, lengths, case.rows, case.time, rng)
    x = lay_out(data, ids, padding=np.nan, num_segments=len(data) + 1)
    cell = jax.eval_shape(lambda: CELLS[case.cell](KEY, case.inputs, case.hidden))
    cell = randomised(cell, scale=(case.inputs + case.hidden) ** -0.5)
    initial = randomised(cell.zero_state(x.num_segments, dtype=case.dtype), 1)
    options = {"reverse": case.mode == "reverse"}
    if case.mode in ("reset", "done"):
        options[case.mode] = rng.random(ids.shape) < 0.2
    return (cell, x.values, initial), x, options


def gradient(kernel, options):
    def loss(cell, values, initial, x):
        x = x.with_values(values)
        finals, y = sk.dynamic_rnn(cell, x, initial_state=initial, kernel=kernel, **options)
        leaves = jax.tree.leaves((finals, y.values))
        return sum(jnp.sin(1 + leaf.astype(jnp.float32)).sum() for leaf in leaves), (
            finals,
            y.values,
        )

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


@functools.cache
def by_the_scan(case):
    point, x, options = arguments(case)
    return gradient("scan", options)(*jax.tree.map(lambda a: a.astype(jnp.float32), point), x)


@pytest.fixture
def retraced(monkeypatch):
    """The instruction set is read while tracing."""
    monkeypatch.setattr(wrapper, "run", wrapper.run.__wrapped__)


@pytest.mark.variants(7)
@pytest.mark.usefixtures("retraced")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_every_gradient_match_the_scan(case, instruction_set):
    point, x, options = arguments(case)
    lowered = gradient("native", options).lower(*point, x)
    assert f"seqkit_backward_{instruction_set}_" in lowered.as_text()
    got = lowered.compile()(*point, x)
    chex.assert_trees_all_equal_shapes_and_dtypes(got[0], point)
    assert_within(got, by_the_scan(case), TOLERANCE[case.dtype])


@pytest.mark.usefixtures("retraced", "instruction_set")
def test_the_activations_are_accurate_from_tiny_to_saturated_and_keep_nan():
    """One step of this cell gives ``sigmoid(-x) * tanh(x)``."""
    cell = sk.GRU(jnp.array([[0.0, 1.0, 1.0]]), jnp.zeros((1, 3)), jnp.zeros(3))
    z = np.geomspace(1e-30, 1e30, 4001, dtype=np.float32)
    z = np.concatenate([z, -z, np.linspace(-12, 12, 4001, dtype=np.float32), [np.nan]])
    got = sk.dynamic_rnn(cell, sk.Ragged.from_padded(z[:, None, None]), kernel="native")[0][:, 0]
    z = z.astype(np.float64)
    want = (0.5 - 0.5 * np.tanh(z / 2)) * np.tanh(z)
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-7)
    np.testing.assert_allclose(got[z < 0], want[z < 0], rtol=1e-6)
    assert set(got[z > 30].tolist()) == {0}


@pytest.mark.parametrize("cell", ["lstm", "paddle"])
def test_a_sequence_gets_the_same_bits_in_any_layout(cell):
    def results(layout):
        point, x, options = arguments(Case(cell, 40, 72, rows=9), layout)
        (_, d_values, d_initial), (finals, y) = gradient("native", options)(*point, x)
        return sk.unpack(x.with_values((d_values, y))), d_initial, finals

    first, *others = map(results, LAYOUTS)
    for other in others:
        assert_close(other, first, 0)


def test_calls_that_crowd_the_thread_pool_all_end_with_the_same_bits():
    point, x, options = arguments(CASES[0])
    run = gradient("native", options)
    first = run(*point, x)
    with ThreadPoolExecutor(8) as pool:
        for again in pool.map(lambda _: jax.block_until_ready(run(*point, x)), range(24)):
            assert_close(again, first, 0)


@pytest.mark.variants(1)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_a_gradient_is_the_same_when_it_is_the_only_one_asked_for(cell, wanted):
    point, x, _ = arguments(Case(cell, 3, 5))

    def last_h(cell, values, initial, kernel):
        finals, _ = sk.dynamic_rnn(
            cell, x.with_values(values), initial_state=initial, kernel=kernel
        )
        return jax.tree.leaves(finals)[0].sum()

    assert_close(*(jax.grad(last_h, wanted)(*point, kernel) for kernel in ("native", "scan")))


def test_a_gru_without_its_second_bias_and_weights_in_half_precision():
    (cell, values, initial), x, options = arguments(Case("gru", 3, 5))
    cell = jax.tree.map(jnp.bfloat16, dataclasses.replace(cell, recurrent_bias=None))
    got, want = (gradient(k, options)(cell, values, initial, x) for k in ("native", "scan"))
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)
    assert_close(got[1], want[1])
    assert_close(got[0], want[0], 2**-7)


def test_the_kernel_survives_any_ids_and_leaves_the_sound_sequences_alone():
    cell, values = sk.LSTM.init(KEY, 3, 7), randomised(jnp.zeros((2, 6, 3)))
    ids = jnp.array([[0, 0, 0, -1, -1, -1], [2**31 - 1, 1, -(2**31), 1, 7, 1]])

    def run(ids):
        x = assemble(values, ids, jnp.ones(2, bool))
        return native.run(Call(cell, x, None, None, None, None, Options("native")))

    (finals, y), (sound, sound_y) = run(ids), run(ids.at[1].set(-1))
    assert_close((finals.c[0], y[0]), (sound.c[0], sound_y[0]), 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_it_needs_no_more_memory_than_the_scan(cell):
    cell = CELLS[cell](KEY, 128, 128)
    x = jax.eval_shape(lambda: sk.Ragged.from_padded(jnp.zeros((16, 1024, 128))))
    ours, scan = (temp_bytes(gradient(k, {}), cell, x.values, None, x) for k in ("native", "scan"))
    assert ours <= scan


@pytest.mark.parametrize(
    ("attributes", "count"),
    [((0, 0, 2, 3, 1, 1, 1, 1, 0, 0), 6), ((0, 0, 2, 3, 1, 1, 1, 1, 0, 0), 1), ((0, 0, 2), 6)],
    ids=["a short array", "too few arrays", "too few attributes"],
)
def test_arrays_that_do_not_fit_are_refused_by_the_kernel_itself(attributes, count):
    weights = jnp.zeros((1, 4))
    arrays = [jnp.zeros((2, 3), jnp.int32), None, None, jnp.zeros(5), weights, weights][:count]
    results = [jax.ShapeDtypeStruct((1,), jnp.float32)]
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit together"):
        jax.block_until_ready(run_pass(LIBRARY, "forward", attributes, arrays, results))


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("SEQKIT_ISA", "mmx")
    with pytest.raises(ValueError, match=r"SEQKIT_ISA is 'mmx'.*'portable'"):
        sk.dynamic_rnn(sk.GRU.init(KEY, 1, 1), sk.pack([[[1.0]]]))
