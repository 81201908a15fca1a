"""The wrapper around the kernel: every transform gives the scan's result, by the right route."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import seqkit as sk
from seqkit.recipes.cli import main
from tests.helpers import assert_close, randomised

pytestmark = pytest.mark.usefixtures("native_kernels")

KEY = jax.random.key(0)
CELL = randomised(sk.LSTM.init(KEY, 3, 6))
X = sk.pack([np.zeros((n, 3), np.float32) for n in (3, 0, 4, 1)], rows=2, time=5)
VALUES = randomised(X.values, 1)
BOTH = jnp.stack([VALUES, -VALUES])
CELLS = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), CELL)
OTHER = sk.pack([np.ones((n, 3), np.float32) for n in (1, 5, 0, 2)], rows=2, time=5)
BATCHES = jax.tree.map(lambda *leaves: jnp.stack(leaves), X.with_values(VALUES), OTHER)


def loss(kernel, cell, values, x=X, activation="tanh"):
    cell = dataclasses.replace(cell, activation=activation)
    start = randomised(CELL.zero_state(x.num_segments), 2)
    finals, y = sk.dynamic_rnn(cell, x.with_values(values), initial_state=start, kernel=kernel)
    return jnp.sin(y.values).sum() + jnp.square(finals.c).sum()


def passes(text):
    return "".join(re.findall(r"custom_call @seqkit_(f|b)", text))


def summed(function):
    return lambda *arguments: function(*arguments).sum()


def over_values(f):
    return lambda cell, values: jax.vmap(f, (None, 0))(cell, BOTH * values[None])


def over_layouts(f):
    return lambda cell, values: jax.vmap(lambda x: f(cell, x.values * values, x))(BATCHES)


def over_weights(f):
    def mapped(cell, values):
        cells = jax.tree.map(lambda many, one: many * one[None], CELLS, cell)
        return jax.vmap(f, (0, None))(cells, values)

    return mapped


def grad(f):
    return jax.grad(f, (0, 1))


def along_itself(f):
    return lambda *point: jax.jvp(f, point, point)


def penalty(f):
    return lambda *point: sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(grad(f)(*point)))


def transposed(f):
    return lambda *point: jax.linear_transpose(jax.linearize(f, *point)[1], *point)(1.0)


def in_a_loop(f):
    return lambda cell, values: jax.lax.map(lambda scale: f(cell, scale * values), BOTH).sum()


# Each transform, and the kernel's passes that its program should hold.
TRANSFORMS = {
    "grad": (grad, "fb"),
    "checkpoint": (lambda f: jax.value_and_grad(jax.checkpoint(f), (0, 1)), "ffb"),
    "linear_transpose": (transposed, "fb"),
    "grad_of_scan": (lambda f: grad(in_a_loop(f)), "fb"),
    "grad_of_vmap": (lambda f: grad(summed(over_layouts(f))), "fb"),
    "vmap_of_grad": (lambda f: over_values(grad(f)), "fb"),
    "grad_of_vmap_over_weights": (lambda f: grad(summed(over_weights(f))), "fb"),
    "weights_outside_values": (lambda f: grad(summed(over_weights(over_values(f)))), "fb"),
    "values_outside_weights": (lambda f: grad(summed(over_values(over_weights(f)))), "fb"),
    "jacrev": (lambda f: jax.jacrev(over_values(f), 1), "fb"),
    "jacfwd": (lambda f: jax.jacfwd(f, 1), None),
    "jvp": (along_itself, None),
    "jvp_of_jvp": (lambda f: along_itself(along_itself(f)), None),
    "grad_of_jvp": (lambda f: grad(lambda *point: along_itself(f)(*point)[1]), None),
    "grad_of_grad": (lambda f: grad(penalty(f)), None),
    "hessian": (lambda f: jax.hessian(f, 1), None),
}


@pytest.mark.variants(4)
@pytest.mark.parametrize("activation", ["tanh", jax.nn.softplus], ids=["by hand", "as a program"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_with_the_scan(name, activation):
    transform, expected = TRANSFORMS[name]
    losses = (functools.partial(loss, k, activation=activation) for k in ("native", "scan"))
    ours, scan = (jax.jit(transform(each)) for each in losses)
    lowered = ours.lower(CELL, VALUES)
    assert_close(lowered.compile()(CELL, VALUES), scan(CELL, VALUES))
    if expected:
        assert sorted(passes(lowered.as_text())) == sorted(expected)


def test_vmap_with_shared_weights_is_one_call_and_keeps_a_bad_id_to_its_own_batch():
    run = jax.jit(jax.vmap(lambda x: sk.dynamic_rnn(CELL, x)[0]))
    assert "while" not in run.lower(BATCHES).as_text()
    values, ids, in_use = jax.tree.leaves(BATCHES)
    broken = jax.tree.unflatten(jax.tree.structure(BATCHES), [values, ids.at[0, 0].set(5), in_use])
    assert_close(run(broken).c[1], sk.dynamic_rnn(CELL, OTHER)[0].c, 0)


def test_without_jit_and_while_looking_for_nans():
    want = grad(functools.partial(loss, "scan"))(CELL, VALUES)
    for setting in (jax.disable_jit, jax.debug_nans):
        with setting(True):
            assert_close(grad(functools.partial(loss, "native"))(CELL, VALUES), want)


def refusal(message):
    return pytest.raises(ValueError, match=f'kernel="native" .*{message}.*kernel="scan"')


def step(kernel):
    return jax.jit(jax.value_and_grad(lambda values: loss(kernel, CELL, values)))


@pytest.mark.parametrize("platforms", [("cpu",), ("cpu", "cuda")])
def test_an_exported_program_holds_the_scan(platforms):
    exported = jax.export.export(step("auto"), platforms=platforms)(VALUES)
    assert not passes(exported.mlir_module())
    assert_close(exported.call(VALUES), step("scan")(VALUES))
    with refusal("cannot be exported"):
        jax.export.export(step("native"))(VALUES)


def test_an_exported_forward_pass_can_be_differentiated():
    exported = jax.export.export(jax.jit(lambda values: loss("auto", CELL, values)))(VALUES)
    assert_close(jax.grad(exported.call)(VALUES), step("scan")(VALUES)[1])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_program_for_another_platform_holds_the_scan(platform):
    def text(kernel):
        return step(kernel).trace(VALUES).lower(lowering_platforms=(platform,)).as_text()

    assert not passes(text("auto"))
    assert "stablehlo.while" in text("auto")
    with refusal(f"compiled for '{platform}'"):
        text("native")


def test_rows_that_jit_divides_among_devices_go_to_the_scan():
    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=(AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    divided = jax.device_put(VALUES, rows)
    assert sk.which_kernel(CELL, X) == ("native", {})
    assert "divided" in sk.which_kernel(CELL, X.with_values(divided)).declined["native"]
    late = jax.jit(jax.grad(lambda values: loss("auto", CELL, values)), out_shardings=rows)
    assert not passes(late.lower(np.asarray(VALUES)).as_text())
    assert_close(
        (step("auto")(divided)[1], late(np.asarray(VALUES))), [step("scan")(VALUES)[1]] * 2
    )
    with refusal("inside jax.shard_map"):
        step("native")(divided)


@pytest.mark.parametrize(
    ("cell", "values", "options", "message"),
    [
        (CELL, VALUES.astype(jnp.float16), {}, "this call is in float16"),
        (CELL, VALUES, {"remat": 2}, "does not support remat"),
    ],
)
def test_what_it_declines_goes_to_the_scan(cell, values, options, message):
    choice = sk.which_kernel(cell, X.with_values(values), **options)
    assert choice.kernel == "scan"
    assert message in choice.declined["native"]
    with refusal(message):
        sk.dynamic_rnn(cell, X.with_values(values), kernel="native", **options)


@pytest.mark.parametrize(
    ("hidden", "rows", "time", "kernel"),
    [(5, 9, 9, "scan"), (128, 1, 1, "native"), (256, 1, 127, "scan"), (256, 32, 4, "native")],
)
def test_auto_leaves_to_the_scan_what_that_runs_faster(hidden, rows, time, kernel):
    cell, x = sk.LSTM.init(KEY, 128, hidden), sk.Ragged.from_padded(jnp.zeros((rows, time, 128)))
    assert sk.which_kernel(cell, x).kernel == kernel
    assert sk.which_kernel(cell, x, kernel="native").kernel == "native"


@pytest.mark.parametrize(
    ("hidden", "rows", "time", "kernel"),
    [(7, 32, 4, "scan"), (8, 1, 127, "scan"), (8, 64, 3, "scan"), (8, 32, 4, "native")],
)
def test_and_the_same_for_a_program(hidden, rows, time, kernel):
    cell = sk.LSTM.init(KEY, 3, hidden, peepholes=True)
    x = sk.Ragged.from_padded(jnp.zeros((rows, time, 3)))
    assert sk.which_kernel(cell, x).kernel == kernel
    assert sk.which_kernel(cell, x, kernel="native").kernel == "native"


def test_the_scans_hints_do_not_cost_the_kernel():
    run = jax.jit(lambda x: sk.dynamic_rnn(CELL, x, shrink=True, unroll=2))
    assert re.search(r"seqkit_forward_\w+_rnn_", run.lower(X).as_text())


def test_a_program_gives_way_to_the_scan_in_an_export():
    x = sk.Ragged.from_padded(randomised(jnp.zeros((8, 16, 8))))

    def total(w):
        def step(h, x):
            return (jnp.tanh(h @ w + x),) * 2

        return sk.dynamic_rnn(step, x, initial_state=x.values[:, 0])[0].sum()

    gradient, w = jax.jit(jax.grad(total)), randomised(jnp.zeros((8, 8)), scale=0.2)
    exported = jax.export.export(gradient)(w)
    assert (passes(gradient.lower(w).as_text()), passes(exported.mlir_module())) == ("fb", "")
    assert_close(exported.call(w), gradient(w))


@pytest.mark.variants(1)
@pytest.mark.usefixtures("with_optax")
@pytest.mark.parametrize(
    ("flags", "kernel", "line"),
    [
        ([], "native", "on the native kernel.\n"),
        (["--hidden-dim", "192"], "native", "on the native kernel.\n"),
        (["--kernel", "scan"], "scan", "on the scan kernel.\n"),
        (["--dtype", "float16"], "scan", "The native one needs float32 or bfloat16"),
    ],
)
def test_a_recipe_says_which_kernel_it_runs_on(flags, kernel, line, tmp_path, capsys):
    rows = (f"{i % 2}\tword{i % 2} and enough words to repay a large cell {i}\n" for i in range(40))
    (tmp_path / "train.tsv").write_text("".join(["label\ttext\n", *rows]))
    small = ["--epochs", "1", "--emb-dim", "4", "--hidden-dim", "8", "--stacked-num", "1"]
    data = str(tmp_path / "train.tsv")
    files = ["--train", data, "--test", data, "--out", str(tmp_path / "run")]
    assert main(["sentiment", *small, *files, *flags]) == 0
    assert line in capsys.readouterr().err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["kernel"] == kernel
