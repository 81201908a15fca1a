"""A flag other than 0 or 1 is an error, or under ``jit`` makes its own example NaN and no other."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import seqkit as sk
from seqkit._base.arrays import mark_invalid
from tests.helpers import assert_close, equations, lay_out, randomised, sum_cell

KEY, WIDTH, CLASSES = jax.random.key(0), 4, 5
FLAG_NAMES = {"reset", "done", "where", "keep", "finished", "mask"}

# Every call has three examples, and the bad flag belongs to example 1, which shares a row.
IDS = np.array([[0, 0, 1, 1, 1], [2, 2, -1, -1, -1]], np.int32)
X = lay_out([np.random.default_rng(n).random((n, WIDTH), np.float32) for n in (2, 3, 2)], IDS)
TOKENS = X.with_values(np.abs(IDS))
INPUTS, LABELS = X.values[0, :3], np.array([[0, 1], [2, 3], [4, 0]])

# Valid flags, and the place of the one to replace.
STEPS = np.array([[1, 0, 1, 0, 1], [0, 1, 0, 0, 0]], np.float32), (0, 3)
EXAMPLES = np.array([1, 1, 0], np.float32), 1
PAIRS = np.array([[1, 1], [1, 0], [0, 1]], np.float32), (1, 1)


def made(init, *sizes, **options):
    return randomised(jax.eval_shape(lambda: init(KEY, *sizes, **options)))


RNN = made(sk.StackedRNN.init, WIDTH, WIDTH, cell=sk.GRU)
HEAD = made(sk.OutputHead.init, WIDTH, CLASSES)
TABLE, NOISE = HEAD.weights[0], sk.UniformNoise(CLASSES)
LAYERS = {
    "Attention": made(sk.Attention.init, WIDTH, heads=1),
    "Conv": made(sk.Conv.init, WIDTH, WIDTH, 2),
    "LayerNorm": sk.LayerNorm.init(WIDTH),
    "Linear": made(sk.Linear.init, WIDTH, WIDTH),
    "Positions": made(sk.Positions.init, 3, WIDTH),
    "GatedDeltaNet": made(sk.GatedDeltaNet.init, WIDTH, heads=1),
    "MLP": made(sk.MLP.init, WIDTH, 2),
    "Mamba": made(sk.Mamba.init, WIDTH, state_size=2),
    "Mamba2": made(sk.Mamba2.init, WIDTH, state_size=2, head_size=4),
    "RMSNorm": sk.RMSNorm.init(WIDTH),
    "Residual": sk.Residual([RNN]),
    "Sequential": sk.Sequential([RNN], remat=True),
    "ShortConv": made(sk.ShortConv.init, WIDTH),
    "StackedRNN": RNN,
    "Stepwise": sk.Stepwise(jnp.sin),
}
MODEL = sk.CausalLM(TABLE, RNN)


def given(function, *args, **kwargs):
    return functools.partial(function, *args, **kwargs)


def linear_attention(**flags):
    x = X.with_values(X.values[:, :, None])
    return sk.linear_attention(x, x, x, **flags)


def decoder(search, **options):
    def step(state, token):
        return state, TABLE @ TABLE[token]

    return lambda **flags: search(step, (), np.arange(3), max_length=2, **options, **flags).scores


def sampled(loss, **options):
    return given(loss, INPUTS, LABELS, weights=TABLE, noise=np.array([1, 2]), **options)


def drawn(loss):
    return given(loss, INPUTS, LABELS, key=KEY, noise=NOISE, num_samples=2)


RECURRENCES = {
    **{f"{name}.__call__": given(layer, X) for name, layer in LAYERS.items()},
    "CausalLM.__call__": given(MODEL, TOKENS),
    "CausalLM.features": given(MODEL.features, TOKENS),
    "CrossAttention.__call__": given(made(sk.CrossAttention.init, WIDTH, heads=1), X, context=X),
    "Embedding.__call__": given(sk.Embedding(TABLE), TOKENS),
    "causal_conv": given(sk.causal_conv, X, TABLE[:2]),
    "dynamic_rnn": given(sk.dynamic_rnn, sum_cell, X, initial_state=jnp.zeros((3, WIDTH))),
    "linear_attention": linear_attention,
    "linear_recurrence": given(sk.linear_recurrence, 0.5, X),
}
SAMPLED = {
    "nce_loss": sampled(sk.nce_loss, noise_log_probs=NOISE.log_probs),
    "negative_sampling_loss": sampled(sk.negative_sampling_loss),
    "sampled_softmax_loss": sampled(sk.sampled_softmax_loss, noise_log_probs=NOISE.log_probs),
    "OutputHead.nce_loss": drawn(HEAD.nce_loss),
    "OutputHead.sampled_softmax_loss": drawn(HEAD.sampled_softmax_loss),
}
CASES = {
    **{(name, flag): (f, STEPS) for name, f in RECURRENCES.items() for flag in ("reset", "done")},
    **{(name, "where"): (f, EXAMPLES) for name, f in SAMPLED.items()},
    **{(name, "label_mask"): (f, PAIRS) for name, f in SAMPLED.items()},
    ("OutputHead.softmax_loss", "where"): (
        given(HEAD.softmax_loss, INPUTS, LABELS[:, 0]),
        EXAMPLES,
    ),
    ("CausalLM.loss", "where"): (given(MODEL.loss, TOKENS), STEPS),
    ("pool", "where"): (given(sk.pool, X, "max"), STEPS),
    ("filter", "keep"): (given(sk.filter, X), STEPS),
    ("greedy_decode", "finished"): (decoder(sk.greedy_decode), EXAMPLES),
    ("sample_decode", "finished"): (decoder(sk.sample_decode, key=KEY), EXAMPLES),
    ("beam_search", "finished"): (decoder(sk.beam_search, beam_size=2), EXAMPLES),
    ("Ragged.from_padded", "mask"): (given(sk.Ragged.from_padded, INPUTS[:, :2]), PAIRS),
    ("Ragged", "segment_mask"): (given(sk.Ragged, X.values, IDS), (np.ones(3, np.float32), 1)),
}
NO_FLAGS_READ = {
    ("Layer.__call__", "reset"),  # The protocol has no body.
    ("Layer.__call__", "done"),
    ("Decoded", "finished"),  # A result, which only holds them.
    ("UnigramNoise", "keep"),  # Probabilities.
    ("quantize", "where"),  # A function that picks matrices.
    ("init_lora", "where"),
}


def by_example(results):
    """For each of the three examples, its part of every array of floats among the results."""
    parts = [[], [], []]
    for node in jax.tree.leaves(results, lambda node: isinstance(node, sk.Ragged)):
        for i, part in enumerate(parts):
            if isinstance(node, sk.Ragged):
                part.append(np.asarray(node.values)[np.asarray(node.segment_ids) == i])
            elif jnp.issubdtype(node.dtype, jnp.floating):
                part.append(np.asarray(node)[i])
    return parts


def assert_only_example_1_is_nan(results, clean):
    got, want = by_example(results), by_example(clean)
    assert any(part.size for part in got[1])
    assert all(np.isnan(part).all() for part in got[1])
    assert not any(np.isnan(part).any() for part in want[1])
    assert_close(got[::2], want[::2], 0)


def replaced(flags, place, value):
    flags = flags.copy()
    flags[place] = value
    return flags


def test_every_public_argument_of_flags_has_a_case():
    functions = {name: getattr(sk, name) for name in sk.__all__}
    for name, owner in list(functions.items()):
        for member in dir(owner) if inspect.isclass(owner) else ():
            method = getattr(owner, member)
            if inspect.isfunction(method) and (member == "__call__" or member[0] != "_"):
                functions[f"{name}.{member}"] = method
    found = {
        (name, parameter.name)
        for name, function in functions.items()
        if callable(function) and name != "CheckpointError"
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name in FLAG_NAMES
        or parameter.name.endswith("_mask")
        or "Flags" in str(parameter.annotation)
    }

    assert found - set(CASES) == NO_FLAGS_READ


@pytest.mark.parametrize(("name", "argument"), CASES)
def test_another_value_is_an_error_outside_jit(name, argument):
    function, (flags, place) = CASES[name, argument]

    with pytest.raises(ValueError, match=rf"{argument}\[.*is 2.*only 0 and 1"):
        function(**{argument: replaced(flags, place, 2)})


# A layer reads both flags with one call, so the quick tests compile it only for ``reset``.
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        pytest.param(name, argument, marks=pytest.mark.exhaustive)
        if argument == "done" and name.endswith("__call__")
        else (name, argument)
        for name, argument in CASES
    ],
)
def test_another_value_makes_only_its_example_nan_under_jit(name, argument):
    function, (flags, place) = CASES[name, argument]
    run = jax.jit(lambda flags: function(**{argument: flags}))

    for value in (-100, 0.25, 2, np.nan):
        assert_only_example_1_is_nan(run(replaced(flags, place, value)), run(flags))


def test_integer_results_are_marked_too():
    flags, place = STEPS
    total = jax.jit(lambda where: sk.pool(TOKENS + 1, "sum", where=where))

    assert total(flags).tolist() == [1, 4, 3]
    assert total(replaced(flags, place, 7)).tolist() == [1, np.iinfo(np.int32).min, 3]

    # The two markers of sequence 0 would add up to 0.
    total = jax.jit(lambda keep: sk.pool(sk.filter(TOKENS + 1, keep), "sum"))
    assert total(replaced(flags, (0, 0), 7)).tolist() == [np.iinfo(np.int32).min, 4, 3]


@pytest.mark.parametrize("traced", ["flags", "batch"])
def test_flags_at_padding_may_hold_anything(traced):
    labels = np.where(IDS < 0, -100, STEPS[0]).astype(np.int32)

    def run(labels):
        if traced == "flags":
            return jax.jit(lambda labels: sk.pool(X, "sum", where=labels))(labels)
        return jax.jit(lambda x: sk.pool(x, "sum", where=labels))(X)

    clean = sk.pool(X, "sum", where=labels == 1)
    assert_close(run(labels), clean)
    assert_only_example_1_is_nan(run(replaced(labels, STEPS[1], -100)), run(labels))


def test_flags_in_another_layout_and_on_a_mesh():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))
    run = jax.jit(lambda x, reset: sk.linear_recurrence(0.5, x, reset=reset))
    good, bad = (sk.pack([[1, 0], [1, flag, 1], [0, 1]]) for flag in (0, 3))
    assert_only_example_1_is_nan(run(X, bad), run(X, good))

    rows = NamedSharding(mesh, PartitionSpec("data"))
    x = sk.Ragged(*jax.device_put((X.values, X.segment_ids), rows), X.segment_mask)
    with jax.set_mesh(mesh):
        assert_only_example_1_is_nan(run(x, replaced(*STEPS, 3)), run(x, STEPS[0]))


@pytest.mark.parametrize("case", [("dynamic_rnn", "reset"), ("nce_loss", "where")])
def test_booleans_are_not_checked(case):
    function, (flags, _) = CASES[case]

    def additions_of_nan(flags):
        program = jax.make_jaxpr(lambda flags: function(**{case[1]: flags}))(flags)
        return sum(
            mark_invalid.__name__ in e.params.get("name", "") for e, _ in equations(program.jaxpr)
        )

    assert additions_of_nan(flags == 1) == 0 < additions_of_nan(flags)
