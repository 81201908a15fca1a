"""The promises, swept over every operation, cell and back end.

All layouts here have one shape, so each operation compiles once for many tests.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from tests.contract import deployment
from tests.contract.entries import OPERATIONS
from tests.contract.operations import SEGMENTS, WIDTH, WITH_KERNELS, base_name
from tests.contract.pretending import patched
from tests.helpers import (
    LAYOUTS,
    assert_close,
    assert_within,
    compilations,
    lay_out,
    layout_ids,
    randomised,
)

ROWS, TIME = 5, 7
LENGTHS = (3, 0, 4, 1, 2)


@pytest.fixture(params=OPERATIONS, scope="module")
def name(request):
    with patched(OPERATIONS[request.param].patches):
        yield request.param
    compiled(request.param).clear_cache()


def sequences(lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, WIDTH)).astype(np.float32) for n in lengths]


def batch(data, kind="scattered", padding=0.0, seed=0):
    ids = layout_ids(kind, [len(s) for s in data], ROWS, TIME, np.random.default_rng(seed))
    return lay_out(data, ids, padding=padding, num_segments=SEGMENTS)


def is_ragged(node):
    return isinstance(node, sk.Ragged)


def part_of(results, i):
    """What belongs to sequence ``i``, as a list of arrays."""

    def pick(node):
        if is_ragged(node):
            return np.asarray(node.values)[np.asarray(node.segment_ids) == i]
        return np.asarray(node)[i]

    return [pick(node) for node in jax.tree.leaves(results, is_ragged)]


def score(array):
    """A scalar with curvature, in which every number counts, and zeros add nothing."""
    return jnp.sin(1.3 * array.astype(float)).sum()


def total(results):
    """Scores every slot, padding included, and every id but the unused last."""
    nodes = jax.tree.leaves(results, is_ragged)
    return sum(score(node.values if is_ragged(node) else node[:-1]) for node in nodes)


def loss(name, params, values, x):
    results = OPERATIONS[name].run(params, x.with_values(values))
    return total(results), results


@functools.cache
def compiled(name):
    return jax.jit(jax.grad(functools.partial(loss, name), (0, 1), has_aux=True))


def run(name, x, params=None):
    """The results, the gradient of the parameters, and that of the input as a ``Ragged``."""
    params = OPERATIONS[name].params if params is None else params
    (d_params, d_values), results = compiled(name)(params, x.values, x)
    return results, d_params, x.with_values(d_values)


def plain_loss(name, params, data):
    results = [OPERATIONS[name].plain(params, s, i) for i, s in enumerate(data)]
    return sum(map(score, jax.tree.leaves(results))), results


def needs_plain(name):
    if OPERATIONS[name].plain is None:
        pytest.skip("its draws have no independent version")


def assert_matches_plain(name, data, results, tolerances):
    """Compares each of ``results`` with the plain version, which runs in float64."""
    with jax.enable_x64():
        gradient = jax.grad(functools.partial(plain_loss, name), (0, 1), has_aux=True)
        arguments = cast((OPERATIONS[name].params, data), jnp.float64)
        quickly = {"xla_backend_optimization_level": 0}
        (d_params, d_data), want = jax.jit(gradient, compiler_options=quickly)(*arguments)
    for got, tolerance in zip(results, tolerances, strict=True):
        for i in range(len(data)):
            assert_close(part_of(got[0], i), want[i], tolerance)
            assert_close(part_of(got[2], i), d_data[i], tolerance)
        assert_close(got[1], d_params, tolerance)


def cast(tree, dtype):
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind in "fV" else a, tree)


def test_5_and_7_values_and_gradients_match_a_plain_loop_in_float32_and_float64(name):
    """The plain loop stores each output at its own input's step, reversed or not."""
    needs_plain(name)
    x = batch(sequences())
    single = run(name, x)
    with jax.enable_x64():
        double = run(name, *cast((x, OPERATIONS[name].params), jnp.float64))
    assert_matches_plain(name, sequences(), (single, double), (2e-5, 1e-12))


@pytest.mark.core
def test_5_the_optimised_program_matches_the_plain_loop_too(name):
    needs_plain(name)
    assert_matches_plain(name, sequences(), [run(name, batch(sequences()))], [2e-5])


@pytest.mark.core
@pytest.mark.parametrize("seed", range(5))
def test_1_layout_does_not_matter(name, seed):
    data = sequences(np.random.default_rng(seed).integers(0, TIME + 1, ROWS), seed)
    want = run(name, batch(data, "padded"))
    for kind in LAYOUTS[1:]:
        got = run(name, batch(data, kind, seed=seed))
        for i in range(len(data)):
            assert_close(part_of((got[0], got[2]), i), part_of((want[0], want[2]), i))
        assert_close(got[1], want[1])


@pytest.mark.core
@pytest.mark.parametrize("junk", [99.0, np.nan, -np.inf])
def test_2_padding_is_inert(name, junk):
    for kind in LAYOUTS:
        got = run(name, batch(sequences(), kind, junk))
        assert_close(got, run(name, batch(sequences(), kind)), 0)
        for node in filter(is_ragged, jax.tree.leaves(got, is_ragged)):
            assert not np.asarray(node.values)[~np.asarray(node.mask)].any()


@pytest.mark.core
@pytest.mark.parametrize("with_nan", [0, 2, 3])
def test_3_sequences_are_isolated(name, with_nan):
    data = sequences()
    want = run(name, batch(data, "packed"))
    data[with_nan][:] = np.nan
    got = run(name, batch(data, "packed"))
    assert any(np.isnan(part).any() for part in part_of(got[0], with_nan)) or name.startswith(
        "shift"
    )
    for i in set(range(SEGMENTS)) - {with_nan}:
        assert_close(part_of((got[0], got[2]), i), part_of((want[0], want[2]), i), 0)


@pytest.mark.core
@pytest.mark.parametrize("extreme", [3e38, -1e20, 1e-38, np.inf])
def test_3_an_extreme_value_stays_in_its_sequence(name, extreme):
    data = sequences()
    want = run(name, batch(data, "packed"))
    data[0][1:] = extreme
    got = run(name, batch(data, "packed"))
    for i in range(1, SEGMENTS):
        assert_close(part_of((got[0], got[2]), i), part_of((want[0], want[2]), i), 0)


def test_4_an_all_empty_batch_and_a_time_axis_of_0_are_ordinary(name):
    data = sequences([0] * ROWS)
    layouts = (np.full((ROWS, time), -1) for time in (TIME, 0))
    got = [run(name, lay_out(data, ids, padding=np.nan, num_segments=SEGMENTS)) for ids in layouts]
    chex.assert_tree_all_finite(got)
    if OPERATIONS[name].plain:
        assert_matches_plain(name, data, got, (2e-5, 2e-5))


@pytest.mark.usefixtures("x64")
def test_6_forward_mode_and_second_derivatives_match_finite_differences(name):
    x, params = cast((batch(sequences(), padding=np.nan), OPERATIONS[name].params), jnp.float64)
    point, direction, step = (params, x.values), randomised((params, x.values), 5), 1e-6

    def gradient(point):
        grads, results = compiled(name)(*point, x)
        return grads, total(results)

    ahead, behind = (
        gradient(jax.tree.map(lambda p, d, h=h: p + h * d, point, direction)) for h in (step, -step)
    )
    want = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)
    slope = jax.jit(lambda point, direction: jax.jvp(gradient, (point,), (direction,))[1])
    if name.endswith(("native", "cudnn")) or name in WITH_KERNELS:  # Kernels take no float64.
        assert_close(slope(*cast((point, direction), jnp.float32)), want, 2e-5)
    else:
        assert_close(slope(point, direction), want, 1e-6)


def test_6_vmap_and_shard_map_over_batches_and_weights(name):
    """Two devices, each mapping over two copies of the weights and two batches of its own."""
    models = [randomised(OPERATIONS[name].params, seed) for seed in (7, 8)]
    batches = [batch(sequences(seed=seed), kind) for seed, kind in enumerate(LAYOUTS)]
    want = [run(name, x, models[i % 2]) for i, x in enumerate(batches)]
    want = [(d_params, (results, d_x.values)) for results, d_params, d_x in want]

    def stack(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def one(model, x):
        (d_params, d_values), results = compiled(name)(model, x.values, x)
        return d_params, (results, d_values)

    def on_device(models, x):
        # JAX cannot vmap a switch inside a shard_map, so shrink meets each of them alone.
        if "shrink" in name:
            return jax.lax.map(lambda pair: one(*pair), (models, x))
        return jax.vmap(one)(models, x)

    mesh, whole, split = (
        Mesh(jax.devices("cpu")[:2], "data"),
        PartitionSpec(),
        PartitionSpec("data"),
    )
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(whole, split), out_specs=(whole, split))
    d_params, rest = jax.jit(mapped)(stack(models), stack(batches))

    assert_close(rest, stack([rest for _, rest in want]), 1e-4)
    summed = [jax.tree.map(jnp.add, want[i][0], want[i + 2][0]) for i in (0, 1)]
    assert_close(d_params, stack(summed), 1e-4)
    if "shrink" in name:
        assert_close(
            jax.jit(jax.vmap(one))(stack(models), stack(batches[:2])), stack(want[:2]), 1e-4
        )


def by_sequence(results):
    return [part_of(results, i) for i in range(len(LENGTHS))]


def test_6_a_program_exported_with_symbolic_sizes(name):
    if name.endswith("native"):
        pytest.skip("a kernel that is asked for by name refuses to be exported")
    x = lay_out(sequences(), layout_ids("scattered", LENGTHS, 2, 70), padding=np.nan)
    want = run(name, batch(sequences()))[0]
    assert_close(by_sequence(deployment.exported(name, x)), by_sequence(want))


def test_6_rows_divided_over_an_explicit_mesh_stay_on_their_devices(name):
    ids = layout_ids("scattered", LENGTHS, 4, 13)
    x = lay_out(sequences(), ids, padding=np.nan, num_segments=SEGMENTS)
    gradient = jax.grad(functools.partial(loss, name), (0, 1), has_aux=True)
    got, exchanged = deployment.on_explicit_mesh(gradient, OPERATIONS[name].params, x)
    ((d_params, d_values), results), want = got, run(name, batch(sequences()))
    assert_close(by_sequence((results, x.with_values(d_values))), by_sequence(want[::2]))
    assert_close(d_params, want[1])
    assert base_name(name) in deployment.MOVING or not exchanged & {13, 2 * 13, 4 * 13}


def test_7_half_precision(name):
    """bfloat16 has 8 bits, and a result may lose a few roundings' worth of its largest entry."""
    params, x = cast((OPERATIONS[name].params, batch(sequences(), padding=np.nan)), jnp.bfloat16)
    got = run(name, x, params)
    assert_within(got, run(name, *cast((x, params), jnp.float32)), 2**-5)
    chex.assert_trees_all_equal_dtypes((got[1], got[2].values), (params, x.values))


def test_8_a_broken_layout_is_an_error_or_under_jit_nan_in_that_sequence_alone(name):
    if base_name(name) in ("nce", "negative_sampling", "sampled_softmax", "softmax_loss"):
        pytest.skip("it takes arrays, and no layout")
    x = batch(sequences(), "padded")
    want = run(name, x)[0]

    def with_id_in_an_empty_row(i):
        ids = x.segment_ids.at[1, 2].set(i)
        return jax.tree.unflatten(
            jax.tree.structure(x),
            [x.values + 0.5 * (ids != x.segment_ids)[..., None].astype(float), ids, x.segment_mask],
        )

    def is_nan(results, i):
        parts = [part for part in part_of(results, i) if part.dtype.kind == "f"]
        return all(np.isnan(part).all() for part in parts) and any(part.size for part in parts)

    split, stray = with_id_in_an_empty_row(0), with_id_in_an_empty_row(SEGMENTS)
    got = run(name, split)[0]
    assert is_nan(got, 0)
    for i in range(1, SEGMENTS):
        assert_close(part_of(got, i), part_of(want, i), 0)
    assert is_nan(run(name, stray)[0], 2)
    with pytest.raises(ValueError, match=r"id 0 in several places.*sk\.join"):
        OPERATIONS[name].run(OPERATIONS[name].params, split)


def test_9_lengths_and_layouts_are_data(name):
    run(name, batch(sequences()))
    others = [batch(sequences((7, 1, 0, 0, 5)), kind) for kind in LAYOUTS]
    with compilations() as seen:
        for x in others:
            run(name, x)
    assert seen == []


def test_9_and_10_eager_calls_compile_nothing_new_and_repeat_exactly(name):
    operation, x = OPERATIONS[name], batch(sequences())
    other = batch(sequences((7, 1, 0, 0, 5)), "packed")
    first = operation.run(operation.params, x)
    assert_close(first, run(name, x)[0])
    if not name.startswith("function"):
        with compilations() as seen:
            operation.run(operation.params, other)
            again = operation.run(operation.params, x)
        assert seen == []
        assert_close(again, first, 0)


def test_8_a_bare_array_is_refused_with_the_remedy():
    x = batch(sequences())
    calls = [sk.softmax, sk.reverse, sk.shift, sk.rank_table, sk.unpack, sk.check]
    calls += [lambda a: sk.pool(a, "sum"), lambda a: sk.lookup(a, a), lambda a: sk.expand(a, a)]
    calls += [lambda a: sk.slice(a, 0), lambda a: sk.repeat(a, 1), lambda a: sk.attend(x, a)]
    calls += [lambda a: sk.concatenate([x, a]), lambda a: sk.context_conv(a, a)]
    calls += [lambda a: sk.dynamic_rnn(OPERATIONS["lstm_scan"].params[0], a)]
    for call in [*calls, OPERATIONS["alternating"].params]:
        with pytest.raises(TypeError, match=r"not a Ragged.*sk\.pack"):
            call(x.values)
