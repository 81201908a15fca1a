"""Runs an operation exported, and on a mesh with explicit axes, for the contract to compare."""

import re

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.contract.entries import OPERATIONS
from tests.contract.operations import SEGMENTS

# These move sequences from row to row, or are given a batch that the test has moved.
MOVING = {"concatenate", "repeat", "join", "rank_steps", "attend", "crf", "function_map"}
MOVING |= {
    "cross_attention",
    "take",
    "top_k_exclude",
    "take_into_rows",
    "zip",
    "discounted_returns",
    "ctc_loss",
    "ctc_align",
    "ctc_beam_search",
    "ctc_decode_edit_distance",
}


def exported(name, x):
    """The results for ``x``, which has 5 ids, from a program whose sizes are all symbolic."""
    params, scope = OPERATIONS[name].params, jax.export.SymbolicScope()

    def symbolic(leaf, leading):
        sizes = jax.export.symbolic_shape(leading, scope=scope)
        return jax.ShapeDtypeStruct((*sizes, *leaf.shape[len(sizes) :]), leaf.dtype)

    def with_states(function):
        """States are the last of the parameters, if there are any."""
        *weights, last = params if type(params) is tuple and params else [params]
        if [len(leaf) for leaf in jax.tree.leaves(last)][:1] != [SEGMENTS]:
            return params
        return (*weights, jax.tree.map(function, last)) if weights else function(last)

    like = jax.tree.map(lambda a: symbolic(a, "rows, time" if a.ndim > 1 else "n"), x)
    export = jax.export.export(jax.jit(OPERATIONS[name].run))
    program = export(with_states(lambda a: symbolic(a, "n")), like)
    if not name.startswith("hostile"):  # A user's own class has no serialised name.
        program = jax.export.deserialize(program.serialize())
    return program.call(with_states(lambda a: a[:5]), x)


def on_explicit_mesh(function, params, x):
    """``function(params, x.values, x)``, and every size in the shapes that devices exchange."""
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    def placed(leaf, *parts):
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec(*parts)))

    x = jax.tree.map(lambda a: placed(a, "data") if a.ndim > 1 else placed(a), x)
    arguments = jax.tree.map(placed, params), x.values, x
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*arguments).compile()
    exchanged = re.findall(r"= (.*) (?:all-\w+|collective-permute)(?:-start)?\(", program.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanged))
    return jax.device_get(program(*arguments)), {int(n) for s in shapes for n in s.split(",")}
