"""Generated from the table of lowering rules: each primitive against JAX, in values and gradients.

A primitive is tried with every combination of dtypes that its rule lists and JAX allows, on each of
its examples below. The kernel is forced, so a refusal or an error in a pass fails the test.
"""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import seqkit as sk
from seqkit._base import jaxprs
from seqkit.rnn.backends.graph import Equation, Node, Source
from seqkit.rnn.backends.native.program import ir, rules

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

S, M = (), (2, 3)
SEQUENCES = 3


def on(shapes, function, *args, **options):
    return shapes, lambda *operands: function(*operands, *args, **options)


def dot(left, right, contracted, batch=((), ()), **options):
    return on([left, right], lax.dot_general, (contracted, batch), **options)


def reductions(function):
    return [on([(2, 3, 4)], function, axes) for axes in [(2,), (0,), (2, 0), (0, 1, 2), ()]]


def select_by_index(count):
    def select(*cases):
        return lax.select_n(lax.rem(lax.iota(np.int32, 7), np.int32(count)), *cases)

    return [(7,)] * count, select


# A primitive that is not here is element-wise, and is called as the function of its name in lax.
EXAMPLES = {
    "add_any": [on([M, M], jax.interpreters.ad.add_jaxvals_p.bind)],
    "and": [on([M, M], lax.bitwise_and)],
    "broadcast_in_dim": [
        on([S], lax.broadcast_in_dim, M, ()),
        on([(1, 3)], lax.broadcast_in_dim, (2, 4, 3), (0, 2)),
    ],
    "clamp": [on([M, M, M], lax.clamp)],
    "concatenate": [([M, (2, 1), M], lambda *xs: lax.concatenate(xs, 1))],
    "convert_element_type": [on([M], lax.convert_element_type, dtype) for dtype in rules.DTYPES],
    "copy": [on([M], jnp.copy)],
    "dot_general": [
        dot((4,), (4, 3), ((0,), (0,))),
        dot((3, 4), (4,), ((1,), (0,)), precision="highest"),
        dot((4,), (4,), ((0,), (0,)), preferred_element_type=np.float32),
        dot((2,), (3,), ((), ()), precision=("high", "default")),
        dot((3, 2, 4, 2), (4, 2, 2, 3), ((2, 0), (0, 3)), ((1,), (2,))),
    ],
    "integer_pow": [on([M], lax.integer_pow, y) for y in (-3, 0, 2, 5)],
    "name": [on([M], checkpoint_name, "a name")],
    "not": [on([M], lax.bitwise_not)],
    "optimization_barrier": [([M, S], lambda *xs: lax.optimization_barrier(xs))],
    "or": [on([M, M], lax.bitwise_or)],
    "pad": [
        on([M, S], lax.pad, [(1, 0, 0), (0, 2, 1)]),
        on([(3, 4), S], lax.pad, [(-1, 1, 2), (1, -2, 0)]),
    ],
    **{f"reduce_{n}": reductions(getattr(lax, f"reduce_{n}")) for n in ("and", "max", "min", "or")},
    "reduce_sum": reductions(lax.reduce_sum),
    "reshape": [on([M], lax.reshape, (3, 2)), on([(2, 3, 2)], lax.reshape, (4, 3), (2, 0, 1))],
    "rev": [on([M], lax.rev, (1,)), on([M], lax.rev, (1, 0))],
    "round": [on([M], lax.round, lax.RoundingMethod.TO_NEAREST_EVEN)],
    "select_n": [
        on([M, M, M], lax.select_n),
        on([S, M, M], lax.select_n),
        *map(select_by_index, (1, 2, 3, 5)),
    ],
    "slice": [on([M], lax.slice, (0, 1), (1, 3)), on([(3, 6)], lax.slice, (0, 1), (3, 6), (2, 3))],
    "split": [on([(2, 6)], lax.split, (1, 3, 2), 1)],
    "squeeze": [on([(1, 3, 1)], lax.squeeze, (2, 0))],
    "stack": [([M, M], lambda *xs, axis=axis: jnp.stack(xs, axis)) for axis in (0, 2)],
    "tile": [on([M], jnp.tile, (2, 3))],
    "transpose": [on([(2, 3, 4)], lax.transpose, (1, 2, 0))],
    "unstack": [on([M], jnp.unstack, axis=1)],
    "xor": [on([M, M], lax.bitwise_xor)],
}
# The first occurs only under shard_map, and the second only in the newest JAX's derivative of tanh.
TESTED_IN_CELLS = {"pvary", "one_minus_square"}
POSITIVE = {"sqrt", "rsqrt", "log", "log1p", "pow"}


class Case(NamedTuple):
    """``weight`` is the index of an operand that all tokens share. The others are in the state."""

    name: str
    function: object
    types: list
    weight: int | None = None


def examples(name):
    if name in EXAMPLES:
        return EXAMPLES[name]
    layouts = [[M]] if len(rules.RULES[name].operands) == 1 else [[M, M], [S, M], [(2, 1), (1, 3)]]
    return [(shapes, getattr(lax, name)) for shapes in layouts]


def cases(name):
    for shapes, function in examples(name):
        found = 0
        for dtypes in itertools.product(rules.DTYPES, repeat=min(len(shapes), 2)):
            dtypes = [*dtypes, *dtypes[-1:] * (len(shapes) - 2)]
            types = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
            try:
                equations = list(jaxprs.nested(jax.make_jaxpr(function)(*types).eqns))
            except (AssertionError, TypeError, ValueError):  # JAX does not allow these dtypes.
                continue
            tried = [as_node(each) for each in equations if each.primitive.name == name]
            if not any(map(rules.unsupported, tried)):
                found += 1
                weights = range(len(shapes)) if len(shapes) > 1 and "bool" not in dtypes[1:] else ()
                shared = weights if name == "dot_general" or dtypes[-1] == "float32" else ()
                yield from (Case(name, function, types, weight) for weight in (None, *shared))
        assert found, f"the rule of {name} refuses an example in every dtype"


def as_node(eqn):
    return Equation(eqn, [Node(atom.aval, Source.STATE) for atom in eqn.invars])


def operand(rng, case, index):
    """Odd multiples of 1/16, which bfloat16 holds exactly, and which differ so that none tie."""
    like = case.types[index]
    shape = like.shape if index == case.weight else (SEQUENCES, *like.shape)
    values = (
        rng.permutation(np.arange(1 + 2 * index, 900, 6))[: np.prod(shape, dtype=int)] % 96 / 32
    )
    signs = 1 if case.name in POSITIVE else rng.choice([-1, 1], values.shape)
    values = (signs * values).reshape(shape)
    return values > 0 if like.dtype == bool else values.astype(like.dtype)


def run_cases(group, kernel):
    """For each case, its results and then its gradients, with the kernel or with ``vmap`` alone."""
    rng = np.random.default_rng(0)
    operands = [[operand(rng, case, i) for i in range(len(case.types))] for case in group]

    def loss(operands):
        pairs = list(zip(group, operands, strict=True))
        state = [[a for i, a in enumerate(arrays) if i != case.weight] for case, arrays in pairs]

        def apply(state):
            for (case, arrays), own in zip(pairs, map(list, state), strict=True):
                if case.weight is not None:
                    own.insert(case.weight, arrays[case.weight])
                yield [y.astype(np.float32) for y in jax.tree.leaves(case.function(*own))]

        if kernel:
            x = sk.Ragged.from_padded(np.zeros((SEQUENCES, 1), np.float32))
            step = lambda state, _: (state, list(apply(state)))  # noqa: E731
            ys = sk.dynamic_rnn(step, x, initial_state=state, kernel="native")[1].values
            ys = jax.tree.map(lambda y: y[:, 0], ys)
        else:
            ys = jax.vmap(lambda state: list(apply(state)))(state)
        flat = jnp.concatenate([y.ravel() for y in jax.tree.leaves(ys)])
        return flat @ np.float32(1 + np.arange(flat.size) % 7 / 4), ys

    # Without excess precision XLA rounds bfloat16 after every operation, as the kernel does.
    options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    gradient = jax.jit(jax.grad(loss, has_aux=True, allow_int=True), compiler_options=options)
    gradients, ys = gradient(operands)
    return zip(ys, gradients, strict=True)


NAMES = sorted(rules.RULES.keys() - TESTED_IN_CELLS)
# Compiling takes most of the time, so each test runs many primitives in one step.
GROUPS = [[name for name in NAMES if name != "dot_general"][i::8] for i in range(8)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("names", [["dot_general"], *GROUPS], ids=" ".join)
def test_a_rule_gives_jaxs_values_and_gradients(names):
    everything = [case for name in names for case in cases(name)]
    for start in range(0, len(everything), 24):  # One step holds only so many instructions.
        group = everything[start : start + 24]
        results = zip(group, run_cases(group, True), run_cases(group, False), strict=True)
        for case, got, want in results:
            check(case, got, want)


def check(case, got, want):
    label = f"{case.name} of {case.types}, with weight={case.weight}"
    half = any(each.dtype == jnp.bfloat16 for each in case.types)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if b.dtype != jax.dtypes.float0:
            a, b = np.float32(a), np.float32(b)
            share = 2**-6 if half else 2**-19
            np.testing.assert_allclose(a, b, 0, share * np.abs(b).max(), False, label)
    likes = jax.tree.leaves(jax.eval_shape(case.function, *case.types))
    for y, like in zip(map(np.asarray, got[0]), likes, strict=True):
        np.testing.assert_array_equal(y, np.float32(y.astype(like.dtype)), f"not rounded: {label}")


@pytest.mark.parametrize("name", NAMES)
def test_a_rule_refuses_what_it_does_not_list(name):
    traced = (jax.make_jaxpr(case.function)(*case.types) for case in cases(name))
    eqn = next(e for jaxpr in traced for e in jaxprs.nested(jaxpr.eqns) if e.primitive.name == name)
    assert rules.unsupported(as_node(eqn)) is None

    later = eqn.replace(params={**eqn.params, "novelty": 1})
    assert rules.unsupported(as_node(later)) == f"{name} with novelty=1"
    halves = [Node(jax.ShapeDtypeStruct((), np.float16), Source.STATE) for _ in eqn.invars]
    assert rules.unsupported(Equation(eqn, halves)) == f"{name} of float16"
    assert rules.unsupported(Equation(eqn, [])) == f"{name} with 0 operands"


@pytest.mark.parametrize("enum", [ir.Space, ir.Phase, ir.Op])
def test_python_and_cpp_number_the_instruction_set_alike(enum):
    header = Path(__file__).parents[5] / "native/program/program.h"
    source = re.sub("//.*", "", header.read_text())
    body = re.search(rf"enum {enum.__name__} : std::int32_t {{(.*?)}}", source, re.DOTALL)[1]
    spelled = ["k" + member.name.title().replace("_", "").replace("1P", "1p") for member in enum]
    assert body.replace(",", " ").split() == [*spelled, f"k{enum.__name__}s"]
