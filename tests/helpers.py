"""Layouts built without the library's own packing, and comparisons over pytrees."""

import contextlib
import importlib
import os

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.rnn.backends.native.passes import LIBRARY

LAYOUTS = ("padded", "left", "packed", "scattered")


def layout_ids(kind, lengths, rows, time, rng=None):
    """Segment ids ``[rows, time]``. "scattered" has random rows, order and gaps."""
    rng = rng or np.random.default_rng(0)
    ids, used = np.full((rows, time), -1, np.int32), np.zeros(rows, int)
    order = rng.permutation(len(lengths)) if kind == "scattered" else range(len(lengths))
    for i in order:
        n = lengths[i]
        if kind in ("padded", "left"):
            row, start = i, 0 if kind == "padded" else time - n
        elif kind == "packed":
            row = np.flatnonzero(used + n <= time)[0]
            start = used[row]
        else:
            row = rng.choice(np.flatnonzero(used + n <= time))
            start = used[row] + rng.integers(min(2, time - used[row] - n) + 1) * (n > 0)
        ids[row, start : start + n] = i
        used[row] = max(used[row], start + n)
    return ids


def lay_out(sequences, ids, *, padding=0.0, num_segments=None):
    first = np.asarray(sequences[0])
    values = np.full(ids.shape + first.shape[1:], padding, first.dtype)
    for i, sequence in enumerate(sequences):
        values[ids == i] = sequence
    return sk.Ragged(values, ids, np.arange(num_segments or len(sequences)) < len(sequences))


def lists(x):
    return [sequence.tolist() for sequence in sk.unpack(x)]


def randomised(tree, seed=0, scale=0.5):
    """Random values in every leaf, so that no bias or peephole hides behind a zero."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: jnp.asarray(rng.normal(0, scale, a.shape), a.dtype), tree)


def assert_close(got, want, tolerance=2e-5):
    """``abs(got - want) <= tolerance * (1 + abs(want))`` in every leaf. A NaN never passes."""
    got, want = (
        [np.asarray(a).astype(np.float64) for a in jax.tree.leaves(t)] for t in (got, want)
    )
    chex.assert_trees_all_equal_shapes(got, want)
    assert not any(np.isnan(a).any() for a in got)
    chex.assert_trees_all_close(got, want, rtol=tolerance, atol=tolerance)


def assert_within(got, want, share):
    """Each leaf is right to within that share of its own largest entry."""
    got, want = (
        [np.asarray(a).astype(np.float64) for a in jax.tree.leaves(t)] for t in (got, want)
    )
    chex.assert_trees_all_equal_shapes(got, want)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, 0, share * np.abs(b).max(initial=0), equal_nan=False)


def equations(jaxpr, inside=()):
    """Every equation at any depth, with the names of the primitives around it."""
    for equation in jaxpr.eqns:
        yield equation, inside
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner, (*inside, equation.primitive.name))


@contextlib.contextmanager
def compilations():
    """Collects the name of every program that XLA compiles within the block."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def temp_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def sum_cell(h, x):
    return h + x, h + x


def flax_nnx():
    """``flax.nnx``, or a skip: it uses JAX's internals, so a new JAX can break its import."""
    try:
        return importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        pytest.skip(f"nnx cannot be imported: {error}", allow_module_level=True)


def has_native():
    """CI sets SEQKIT_EXPECT_NATIVE, so that a build that was left out cannot pass as a skip."""
    expected = bool(os.environ.get("SEQKIT_EXPECT_NATIVE"))
    return expected or (jax.default_backend() == "cpu" and not LIBRARY.unavailable())
