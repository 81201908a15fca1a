"""Compares the fused kernel with the scan, wherever the kernel is made to run."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from tests.helpers import lay_out, layout_ids, randomised

INPUTS = 5
CELLS = {
    "lstm": sk.LSTM.init,
    "gru": sk.GRU.init,
    "replacing_gru": functools.partial(sk.GRU.init, update="replace"),
}
# Relative to the largest entry of a result. They are a few roundings of each dtype.
TOLERANCE = {"bfloat16": 2**-5, "float16": 2**-8}


class Case(NamedTuple):
    """Every case has shared rows, gaps, empty sequences, an unused id and NaN in its padding."""

    cell: str
    hidden: int
    dtype: str
    mode: str = "forward"
    """Or "reverse", "reset" or "done"."""
    states: bool = True
    """Whether it starts from given states, and scores the states as well as the outputs."""
    rows: int = 3
    time: int = 7

    def __str__(self):
        states = "-states" * self.states
        return f"{self.cell}-{self.hidden}-{self.dtype}-{self.mode}{states}-{self.rows}x{self.time}"


def arguments(case):
    """``(cell, values, initial)``, the batch's layout, and the options of ``dynamic_rnn``."""
    rng = np.random.default_rng(0)
    lengths = [0, *rng.integers(min(case.time, 1), case.time // 2 + 2, case.rows), 0]
    lengths = np.minimum([*lengths, *[1] * (case.rows * (case.time > 5))], case.time)
    data = [rng.normal(size=(n, INPUTS)).astype(np.float32) for n in lengths]
    ids = layout_ids("scattered", lengths, case.rows, case.time, rng)
    x = lay_out(data, ids, padding=np.nan, num_segments=len(data) + 1)

    shapes = jax.eval_shape(lambda: CELLS[case.cell](jax.random.key(0), INPUTS, case.hidden))
    cell = randomised(shapes, scale=0.4)
    cell = dataclasses.replace(cell, recurrent_kernel=cell.recurrent_kernel * 3 / case.hidden**0.5)
    initial = randomised(cell.zero_state(x.num_segments, dtype=case.dtype), 1)

    options = {"reverse": case.mode == "reverse", "with_states": case.states}
    if case.mode in ("reset", "done"):
        options[case.mode] = rng.random(ids.shape) < 0.3
    return (cell, x.values.astype(case.dtype), initial if case.states else None), x, options


def loss(kernel, x, options, cell, values, initial):
    """Weighs every number differently, so that none can be mistaken for another."""
    own = {"kernel": kernel, "unroll": 1 if kernel == "scan" else None}  # 1 compiles soonest.
    results = sk.dynamic_rnn(cell, x.with_values(values), initial_state=initial, **own, **options)
    results = results[0], results[1].values
    leaves = jax.tree.leaves(results if options["with_states"] else results[1])
    weights = randomised([np.zeros(leaf.shape, np.float32) for leaf in leaves], 2)
    pairs = zip(leaves, weights, strict=True)
    return sum((leaf.astype(jnp.float32) * weight).sum() for leaf, weight in pairs), results


def gradient(kernel, x, options):
    return jax.grad(functools.partial(loss, kernel, x, options), (0, 1, 2), has_aux=True)


def in_float32(tree):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), tree)


def assert_near(got, want, dtype):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        bound = TOLERANCE[dtype] * np.abs(b).max(initial=0)
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, equal_nan=False, err_msg=name)


def assert_matches_scan(case):
    """Values and every gradient agree with the scan in float32, in the half scan's dtypes."""
    point, x, options = arguments(case)
    got = jax.jit(gradient("fused", x, options))(*point)
    scan = gradient("scan", x, options)
    assert_near(got, jax.jit(scan)(*in_float32(point)), case.dtype)
    types = [[a.dtype for a in jax.tree.leaves(r)] for r in (got, jax.eval_shape(scan, *point))]
    assert types[0] == types[1]
    (_, d_values, _), (_, outputs) = got
    for leaf in jax.tree.leaves((d_values, outputs)):
        assert not np.asarray(leaf)[~np.asarray(x.mask)].any()


def assert_isolated(case):
    """NaN in every second sequence's inputs and initial state changes no bit of the others'."""
    (cell, values, initial), x, options = arguments(case)
    run = jax.jit(gradient("fused", x, options))
    well = np.arange(x.num_segments) % 2 == 0
    slots = well[np.asarray(x.segment_ids)] | ~np.asarray(x.mask)
    assert (~slots).any()

    def sicken(tree, spared):
        return jax.tree.map(lambda a: a.at[~spared].set(jnp.nan), tree)

    def own(result):
        (_, d_values, d_initial), (finals, outputs) = result
        parts = [(d_values, outputs), (d_initial, finals)]
        pairs = zip(parts, (slots, well), strict=True)
        return [np.asarray(a, np.float32)[at] for part, at in pairs for a in jax.tree.leaves(part)]

    sick = run(cell, sicken(values, slots), sicken(initial, well))
    assert np.isnan(np.asarray(sick[1][1][0], np.float32)).any()
    for a, b in zip(own(sick), own(run(cell, values, initial)), strict=True):
        np.testing.assert_array_equal(a, b)
        assert np.isfinite(a).all()


def assert_vmap_works(case):
    (cell, values, initial), x, options = arguments(case)
    cells = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), cell)

    def mapped(kernel, *point):
        return jax.jit(jax.vmap(gradient(kernel, x, options), (0, None, None)))(*point)

    want = mapped("scan", *in_float32((cells, values, initial)))
    assert_near(mapped("fused", cells, values, initial), want, case.dtype)
