"""The promise of every transform, for ``jax.export`` and for meshes with explicit axes."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.contract import test_promises as contract
from tests.contract.operations import OPERATIONS, SEGMENTS
from tests.helpers import assert_close, lay_out, layout_ids

# These move sequences from row to row, or are given a batch that the test has moved.
MOVING = {"concatenate", "repeat", "join", "rank_steps", "attend", "crf", "function_map"}
MOVING |= {"discounted_returns", "ctc_loss", "ctc_decode_edit_distance"}


def batch(lengths, rows, time, num_segments=SEGMENTS):
    ids = layout_ids("scattered", lengths, rows, time)
    return lay_out(contract.sequences(lengths), ids, padding=np.nan, num_segments=num_segments)


def by_sequence(results, count):
    return [contract.own_part(results, i) for i in range(count)]


@pytest.mark.parametrize("name", [name for name in OPERATIONS if not name.endswith("native")])
def test_6_one_exported_program_serves_any_rows_time_and_num_segments(name):
    operation, scope = OPERATIONS[name], jax.export.SymbolicScope()

    def symbolic(leaf, leading):
        sizes = jax.export.symbolic_shape(leading, scope=scope)
        return jax.ShapeDtypeStruct((*sizes, *leaf.shape[len(sizes) :]), leaf.dtype)

    def with_states(function):
        """States are the last of the parameters, if there are any."""
        *weights, last = (
            operation.params
            if type(operation.params) is tuple and operation.params
            else [operation.params]
        )
        if [len(leaf) for leaf in jax.tree.leaves(last)][:1] != [SEGMENTS]:
            return operation.params
        return (*weights, jax.tree.map(function, last)) if weights else function(last)

    x = contract.batch(contract.sequences(), padding=np.nan)
    like = jax.tree.map(lambda a: symbolic(a, "rows, time" if a.ndim > 1 else "n"), x)
    exported = jax.export.export(jax.jit(operation.run))(
        with_states(lambda a: symbolic(a, "n")), like
    )
    if name.startswith("hostile"):  # A user's own class has no serialised name.
        call = exported.call
    else:
        call = jax.export.deserialize(exported.serialize()).call
    want = contract.run(name, x)[0]
    assert_close(by_sequence(call(operation.params, x), 5), by_sequence(want, 5))
    wider = batch(contract.LENGTHS, 2, 70, num_segments=5)
    assert_close(by_sequence(call(with_states(lambda a: a[:5]), wider), 5), by_sequence(want, 5))


@pytest.mark.parametrize("name", OPERATIONS)
def test_6_rows_divided_over_an_explicit_mesh(name):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    x, params = batch(contract.LENGTHS, 4, 13), OPERATIONS[name].params

    def on_mesh(leaf, *parts):
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec(*parts)))

    divided = jax.tree.map(lambda a: on_mesh(a, "data") if a.ndim > 1 else on_mesh(a), x)
    arguments = jax.tree.map(on_mesh, params), divided.values, divided
    gradient = jax.grad(functools.partial(contract.loss, name), (0, 1), has_aux=True)
    with jax.set_mesh(mesh):
        program = jax.jit(gradient).lower(*arguments).compile()
    (d_params, d_values), results = jax.device_get(program(*arguments))
    want = contract.run(name, contract.batch(contract.sequences()))
    assert_close(by_sequence((results, x.with_values(d_values)), 5), by_sequence(want[::2], 5))
    assert_close(d_params, want[1])
    if name not in MOVING:
        exchanged = re.findall(
            r"= (.*) (?:all-\w+|collective-permute)(?:-start)?\(", program.as_text()
        )
        sizes = re.findall(r"\[([\d,]+)\]", " ".join(exchanged))
        assert not [s for s in sizes if {"13", "26", "52"} & set(s.split(","))]
