"""``dynamic_rnn`` against a loop in NumPy, on what Hypothesis draws from a fixed seed.

Each size costs a compilation, so few are drawn, and each is run on many layouts.
"""

import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqkit as sk
from tests.helpers import assert_close, has_native, randomised

pytestmark = pytest.mark.core

seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)
MODES = ("forward", "reverse", "reset", "done")


@st.composite
def layouts(draw, rows, time):
    """Ids for rows that are cut anywhere into sequences and gaps, named in any order."""
    size = rows * time
    flags = st.lists(st.booleans(), min_size=size, max_size=size).map(np.array)
    starts = draw(flags).reshape(rows, time) | (np.arange(time) == 0)
    pieces = np.cumsum(starts).reshape(rows, time) - 1
    names = np.where(draw(flags), -1, draw(st.permutations(range(size))))
    return names[pieces].astype(np.int32), draw(flags).reshape(rows, time)


def gru_step(cell, h, x):
    x_r, x_z, x_n = np.split(x @ cell.input_kernel + cell.bias, 3)
    h_r, h_z, h_n = np.split(h @ cell.recurrent_kernel, 3)
    r, z = 1 / (1 + np.exp(-x_r - h_r)), 1 / (1 + np.exp(-x_z - h_z))
    return z * h + (1 - z) * np.tanh(x_n + r * (h_n + cell.recurrent_bias))


def by_loop(cell, values, ids, initial, mode, flags):
    cell, states = jax.tree.map(lambda a: np.array(a, np.float64), (cell, initial))
    y = np.zeros((*ids.shape, states.shape[1]))
    for slot in list(zip(*np.nonzero(ids >= 0), strict=True))[:: -1 if mode == "reverse" else 1]:
        before = states[ids[slot]] * (not (mode == "reset" and flags[slot]))
        y[slot] = gru_step(cell, before, values[slot])
        states[ids[slot]] = y[slot] * (not (mode == "done" and flags[slot]))
    return states, y


@functools.cache
def compiled(mode, options, shapes):
    """The cache gives each size a function of its own, which no layout may trace again."""

    @chex.assert_max_traces(n=1)
    def run(cell, x, initial, flags):
        given = {mode: flags} if mode in ("reset", "done") else {"reverse": mode == "reverse"}
        finals, y = sk.dynamic_rnn(cell, x, initial_state=initial, **given, **dict(options))
        return finals, y.values

    chex.clear_trace_counter()
    return jax.jit(run)


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": "scan"}, {"remat": 3}, {"shrink": True, "remat": 2}, {"unroll": 4}],
    ids=str,
)
@seeded(max_examples=6)
@given(
    st.integers(1, 6),
    st.integers(1, 9),
    st.integers(1, 20),
    st.integers(6, 40),
    st.sampled_from(MODES),
    st.data(),
)
def test_any_layout_of_any_size_gives_what_a_loop_does(
    options, rows, time, inputs, hidden, mode, data
):
    cell = randomised(
        jax.eval_shape(lambda: sk.GRU.init(jax.random.key(0), inputs, hidden)), scale=0.3
    )
    rng = np.random.default_rng(0)
    initial = rng.normal(size=(rows * time, hidden)).astype(np.float32)
    run = compiled(mode, tuple(options.items()), (rows, time, inputs, hidden))
    for ids, flags in data.draw(st.lists(layouts(rows, time), min_size=8, max_size=8)):
        values = np.where(ids[..., None] < 0, np.nan, rng.normal(size=(rows, time, inputs)))
        x = sk.Ragged(values.astype(np.float32), ids, np.ones(rows * time, bool))
        if not options and has_native():
            assert sk.which_kernel(cell, x).kernel == "native"
        assert_close(run(cell, x, initial, flags), by_loop(cell, values, ids, initial, mode, flags))
