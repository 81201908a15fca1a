"""Everything around the kernel, on any machine: a plain loop stands in for the one GPU function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from seqkit.recipes.cli import main
from seqkit.rnn.backends import fused
from tests.helpers import equations, sum_cell
from tests.rnn.backends.fused import comparison
from tests.rnn.backends.fused.comparison import Case

KEY = jax.random.key(0)


def plain_sweep(step, weights, cut, inputs, outputs, *, reverse):
    _, hidden, width = weights.shape

    def turn(state, now):
        (carry, message), (cut, inputs) = state, now
        planes = [jnp.split(a.astype(jnp.float32), a.shape[1] // hidden, axis=1) for a in inputs]
        products = [jnp.inner(message, w, preferred_element_type=jnp.float32) for w in weights]
        carry, results = step(carry, cut[:, None], planes, products)
        results = [jnp.hstack(r).astype(o.dtype) for r, o in zip(results, outputs, strict=True)]
        return (carry, results[0][:, :width]), results

    junk = functools.partial(jax.lax.full_like, inputs[0], jnp.nan)
    state = junk(jnp.float32, (cut.shape[1], hidden)), junk(weights.dtype, (cut.shape[1], width))
    return jax.lax.scan(turn, state, (cut, inputs), reverse=reverse)[1]


@pytest.fixture(scope="module", autouse=True)
def _stand_in():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqkit.rnn.backends.fused.sweep.sweep", plain_sweep)
        patch.setattr(fused, "_OLDEST_JAX", (0,))
        patch.setattr(fused, "_UNCHECKED_JAX", (99,))
        yield


@pytest.fixture
def anywhere(monkeypatch):
    monkeypatch.setattr(fused, "cannot_lower", lambda context: None)


@pytest.mark.variants(1)
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 64, "float16", "done", rows=9),
        Case("gru", 64, "bfloat16", "reverse"),
        Case("replacing_gru", 64, "float16", "reset", states=False),
    ],
    ids=str,
)
def test_values_and_every_gradient_match_the_scan(case):
    comparison.assert_matches_scan(case)


@pytest.mark.usefixtures("anywhere")
def test_the_gradient_of_a_rematerialised_vmap():
    (cell, values, _), x, options = comparison.arguments(Case("gru", 64, "float16", states=False))

    def total(kernel, cell, both):
        one = jax.checkpoint(lambda v: comparison.loss(kernel, x, options, cell, v, None)[0])
        return jax.vmap(one)(both).sum()

    gradient, both = (
        jax.jit(jax.grad(total, (1, 2)), static_argnums=0),
        jnp.stack([values, -values]),
    )
    comparison.assert_near(gradient("fused", cell, both), gradient("scan", cell, both), "float16")


@pytest.mark.usefixtures("anywhere")
def test_under_shard_map_the_weights_gradient_is_the_sum_over_devices():
    (cell, values, initial), x, options = comparison.arguments(Case("lstm", 64, "float16"))
    gradient, both = comparison.gradient("fused", x, options), jnp.stack([values, -values])
    whole, split = PartitionSpec(), PartitionSpec("data")

    @jax.jit
    @jax.shard_map(
        mesh=Mesh(jax.devices("cpu")[:2], "data"), in_specs=(whole, split), out_specs=whole
    )
    def mapped(cell, values):
        return gradient(cell, values[0], initial)[0][0]

    alone = map(jax.jit(lambda values: gradient(cell, values, initial)[0][0]), both)
    comparison.assert_near(mapped(cell, both), jax.tree.map(jnp.add, *alone), "float16")


@pytest.mark.usefixtures("anywhere")
def test_forward_mode_and_second_derivatives_are_the_scans():
    (cell, values, _), x, options = comparison.arguments(Case("lstm", 64, "float16", states=False))

    def curvature(kernel):
        gradient = comparison.gradient(kernel, x, options)
        return jax.jit(lambda c: jax.jvp(lambda c: gradient(c, values, None), (c,), (c,))[1])(cell)

    comparison.assert_near(curvature("fused"), curvature("scan"), "bfloat16")


def total(values, cell=None, **options):
    cell = cell or sk.LSTM.init(KEY, 3, 64)
    x = sk.Ragged.from_padded(values)
    return sk.dynamic_rnn(cell, x, kernel="fused", **options)[1].values.sum()


def compiled_for(platform, function, dtype="bfloat16"):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct((2, 4, 3), dtype))
    return traced.lower(lowering_platforms=(platform,))


def refusal(message):
    return pytest.raises(ValueError, match=f'kernel="fused" .*{message}.*kernel="scan"')


def test_the_device_is_judged_by_the_platform_that_is_compiled_for():
    assert "stablehlo" in compiled_for("cuda", jax.grad(total)).as_text()
    for platform in ("cpu", "tpu"):
        with refusal(f"compiled for '{platform}'"):
            compiled_for(platform, jax.grad(total))
    with refusal("compiled for 'cpu'"), jax.default_device(jax.devices("cpu")[0]):
        total(jnp.ones((1, 1, 3), jnp.float16))


def test_an_older_gpu_is_refused(monkeypatch):
    class A100:
        compute_capability, device_kind = "8.0", "NVIDIA A100"

    monkeypatch.setattr(jax.extend.backend, "get_default_device", A100)
    jax.clear_caches()
    with refusal("this is NVIDIA A100"):
        compiled_for("cuda", total)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: total(v.astype(jnp.float32)), "but x has float32"),
        (lambda v: total(v, sk.GRU.init(KEY, 3, 96)), "the cell's is 96"),
        (lambda v: total(v, sk.LSTM.init(KEY, 3, 64, peepholes=True)), "has peepholes"),
        (lambda v: total(v, sk.GRU.init(KEY, 3, 64, layer_norm=True)), "has layer_norm"),
        (lambda v: total(v, sk.GRU.init(KEY, 3, 64, activation="relu")), "cell has 'relu'"),
        (lambda v: total(v, sk.GRU.init(KEY, 3, 64, reset_after=False)), "reset_after=True"),
        (lambda v: total(v, sk.MinGRU.init(KEY, 3, 64)), "cell is a MinGRU"),
        (lambda v: total(v, sum_cell, initial_state=v[:, 0]), "cell is a function"),
        (lambda v: total(v, remat=2), "does not support remat"),
        (lambda v: total(v, recurrent_dropout=0.1, key=KEY), "does not support recurrent_dropout"),
    ],
)
def test_what_it_cannot_do_is_named(function, message):
    with refusal(message):
        compiled_for("cuda", function)


def test_an_unchecked_jax_is_refused(monkeypatch):
    monkeypatch.setattr(fused, "_OLDEST_JAX", (98,))
    with refusal(f"but this is {jax.__version__}"):
        jax.eval_shape(total, np.ones((1, 9, 3), np.float16))


def test_a_stack_passes_it_on_and_auto_never_picks_it():
    rnn = sk.StackedRNN.init(KEY, 3, 64, direction="bidirectional")

    def fused_layers(kernel):
        x = sk.pack([np.ones((2, 3), np.float16)])  # The native kernel declines float16.
        jaxpr = jax.make_jaxpr(functools.partial(rnn, kernel=kernel))(x)
        return sum(e.primitive.name == "seqkit_kernel" for e, _ in equations(jaxpr))

    assert (fused_layers("fused"), fused_layers("auto")) == (2, 0)


@pytest.mark.parametrize(
    ("dtype", "ending"),
    [
        ("float16", "but the cell's is 96. Pass --kernel scan."),
        ("float32", "needs --dtype bfloat16 or float16. Pass one, or --kernel scan."),
    ],
)
def test_a_recipe_refuses_in_one_line_before_it_touches_its_folder(dtype, ending, tmp_path, capsys):
    arguments = ["tag", "--kernel", "fused", "--dtype", dtype, "--out", str(tmp_path / "out")]
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(ending)
    assert not (tmp_path / "out").exists()
