"""``dynamic_rnn`` with a context. The contract suite checks its layouts and transforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import seqkit as sk
from seqkit._base import jaxprs
from tests import reference
from tests.helpers import assert_close, has_native, lay_out, layout_ids, randomised

NATIVE = pytest.param("native", marks=pytest.mark.skipif(not has_native(), reason="not built"))
KERNELS = ["scan", NATIVE]
LENGTHS = (3, 0, 4, 1)
DATA = [randomised(jnp.zeros((n, 2)), n) for n in LENGTHS]
X = lay_out(DATA, layout_ids("scattered", LENGTHS, 2, 6), padding=np.nan)
W, INITIAL, MEMORY = randomised((jnp.zeros((6, 2)), jnp.zeros((4, 2)), jnp.zeros((4, 3, 2))))


def attending(w, h, x, memory):
    read = jax.nn.softmax(jnp.tanh(memory @ w[:2] + h[None]) @ w[2]) @ memory
    h = jnp.tanh(jnp.concatenate([x, read, memory[0]]) @ w)
    return h, h


def gradients(run, *arguments):
    def loss(*arguments):
        results = run(*arguments)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return jax.jit(jax.grad(loss, range(len(arguments)), has_aux=True))(*arguments)


def by_sequence(y):
    return [y.values[np.asarray(X.segment_ids) == i] for i in range(len(LENGTHS))]


def run(w, initial, memory, x=X, cell=attending, **options):
    step = functools.partial(cell, w)
    return sk.dynamic_rnn(step, x, initial_state=initial, context=memory, **options)


@pytest.mark.parametrize(
    ("kernel", "flag", "options"),
    [
        ("scan", "done", {}),
        pytest.param("native", "reset", {"reset_to": 0.5}, marks=NATIVE.marks),
        pytest.param(
            "native", None, {"reverse": True}, marks=[*NATIVE.marks, pytest.mark.exhaustive]
        ),
        pytest.param("scan", None, {"shrink": True, "unroll": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_it_matches_a_plain_loop_whatever_an_empty_sequence_s_context(kernel, flag, options):
    def flags(values):
        return {flag: np.asarray(values)[..., 0] > 0} if flag else {}

    def batched(*arguments):
        finals, y = run(*arguments, kernel=kernel, **options, **flags(X.values))
        return list(zip(finals, by_sequence(y), strict=True))

    def plain(w, initial, memory):
        same = {name: options[name] for name in options.keys() & {"reverse", "reset_to"}}
        cells = (functools.partial(attending, w, memory=each) for each in memory)
        each = zip(cells, initial, DATA, strict=True)
        return [reference.loop(cell, h, s, **same, **flags(s)) for cell, h, s in each]

    arguments = W, INITIAL, MEMORY.at[1].set(np.nan)
    assert_close(gradients(batched, *arguments), gradients(plain, *arguments))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_nan_in_one_context_reaches_no_other_sequence(kernel):
    """Padding is computed with the first sequence's context, so try each in turn."""

    @jax.jit
    def results(memory):
        finals, pullback = jax.vjp(lambda *a: run(W, *a, kernel=kernel)[0], INITIAL, memory)
        return finals, *pullback(jnp.ones_like(finals))

    for i in range(len(LENGTHS)):
        others = np.arange(len(LENGTHS)) != i
        for got, want in zip(results(MEMORY.at[i].set(np.nan)), results(MEMORY), strict=True):
            np.testing.assert_array_equal(got[others], want[others])


def test_work_on_the_context_alone_leaves_the_loop():
    def cell(w, h, x, c):
        return jnp.concatenate([x, jnp.cos(c.sum(0)), h]) @ w, None

    traced = jax.make_jaxpr(functools.partial(run, cell=cell, kernel="scan"))(W, INITIAL, MEMORY)
    loop = next(each for each in jaxprs.nested(traced.eqns) if each.primitive.name == "scan")
    names = [each.primitive.name for each in jaxprs.nested([loop])]
    assert "cos" not in names
    assert names.count("dot_general") == 2  # One for x and one for h.


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_backward_pass_keeps_no_copy_of_the_context_for_each_step(kernel):
    def saved_per_step(memory):
        def saved(time):
            x = sk.pack([np.ones((time, 2))] * 4, rows=2)
            forward = functools.partial(run, x=x, kernel=kernel)
            pullback = jax.eval_shape(lambda: jax.vjp(forward, W, INITIAL, memory)[1])
            return sum(leaf.size for leaf in jax.tree.leaves(pullback))

        return (saved(40) - saved(20)) / (4 * 20)

    # The scan keeps the attention's 40 scores, but neither the memory nor its keys.
    assert saved_per_step(jnp.ones((4, 40, 2))) < 40 * 2


@pytest.mark.skipif(not has_native(), reason="the native kernels were not built")
def test_the_native_kernel_takes_a_small_context_but_not_a_large_one_for_few_steps():
    gru, table = sk.GRU.init(jax.random.key(0), 7, 8), jnp.ones((3, 2))
    x, initial = sk.pack([np.ones((70, 2))] * 2), jnp.zeros((2, 8))

    def covariates(h, x, c):
        return gru(h, jnp.concatenate([x, c["static"], table[c["task"]]]))

    def choice(cell, context):
        return sk.which_kernel(cell, x, initial_state=initial, context=context)

    assert choice(covariates, {"static": np.ones((2, 3)), "task": [2, 0]}) == ("native", {})
    large = choice(lambda h, x, c: ((c @ h) @ c, None), np.ones((2, 600, 8)))
    assert "so large a context" in large.declined["native"]


def test_a_context_may_hold_integers_and_keys_and_be_unread():
    def cell(h, x, c):
        return h + c["scale"] * x, jax.random.bits(c["key"])

    keys = jax.random.split(jax.random.key(0), 2)
    context = {"scale": [10, 100], "key": keys, "unread": np.ones((2, 5))}
    x = sk.pack([[1, 2], [3]], rows=1)
    totals, y = jax.jit(lambda: sk.dynamic_rnn(cell, x, initial_state=0, context=context))()
    assert totals.tolist() == [30, 300]
    assert y.values.tolist() == [[int(jax.random.bits(keys[i])) for i in (0, 0, 1)]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_custom_vjp_of_the_context_runs_at_every_step(kernel):
    clipped = jax.custom_vjp(lambda c: c)
    clipped.defvjp(lambda c: (c, None), lambda _, d: (d.clip(-1, 1),))

    def total(c):
        cell = lambda w, h, x, c: (h + 5 * clipped(c), None)  # noqa: E731
        return run(W, INITIAL, c, cell=cell, kernel=kernel)[0].sum()

    assert jax.jit(jax.grad(total))(INITIAL)[:, 0].tolist() == list(LENGTHS)


@pytest.mark.exhaustive
def test_a_side_effect_of_the_context_happens_at_every_step():
    seen = []

    def cell(h, x, c):
        jax.debug.callback(seen.append, c)
        return h + x, None

    sk.dynamic_rnn(cell, sk.pack([[1, 2], [3]], rows=1), initial_state=0, context=[7, 8])
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [7, 7, 8]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_half_precision_context_s_gradient_adds_up_in_float32(kernel):
    x = sk.pack([np.ones(1000, jnp.bfloat16)])

    def total(c):
        options = {"initial_state": jnp.zeros(1), "context": c, "kernel": kernel}
        return sk.dynamic_rnn(lambda h, x, c: (h + (x * c).astype(h.dtype), None), x, **options)[0][
            0
        ]

    assert jax.jit(jax.grad(total))(jnp.ones(1, jnp.bfloat16)).tolist() == [1000]


@pytest.mark.exhaustive
def test_a_flax_cell_that_draws_random_numbers_takes_a_context():
    nnx = pytest.importorskip("flax.nnx")

    class Noisy(nnx.Module):
        def __init__(self):
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, h, x, c):
            return h, self.dropout(x * c)

    x = sk.pack([np.ones(30), np.ones(30)], rows=1)
    _, y = sk.dynamic_rnn(Noisy(), x, initial_state=0.0, context=[1.0, 3.0])
    assert [set(s.tolist()) for s in sk.unpack(y)] == [{0, 2}, {0, 6}]


@pytest.mark.exhaustive
def test_on_a_mesh_a_context_may_be_sharded_and_is_not_exchanged_in_the_loop():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    def split(leaf):
        spec = PartitionSpec("data") if leaf.ndim > 1 else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    def loss(memory, x):
        return jnp.sin(run(np.asarray(W), np.asarray(INITIAL), memory, x)[1].values).sum()

    want = jax.jit(jax.grad(loss))(MEMORY, X)
    with jax.set_mesh(mesh):
        arguments = jax.tree.map(split, (MEMORY, X))
        program = jax.jit(jax.grad(loss)).lower(*arguments).compile()
        assert_close(program(*arguments), want)
    exchanges = re.findall(r".* all-\w+(?:-start)?\(.*", program.as_text())
    assert exchanges
    assert not [line for line in exchanges if "while/body" in line]


@pytest.mark.parametrize(
    ("cell", "context", "error", "message"),
    [
        (None, MEMORY[:3], ValueError, r"context has shape \(3, 3, 2\).*num_segments"),
        (None, {"task": 1}, ValueError, r"context\['task'\] has shape \(\)"),
        (None, {"memory": X}, TypeError, r"context holds a Ragged.*to_padded"),
        (lambda h, x: (h, h), MEMORY, TypeError, r"cannot take it.*\(state, x, context\)"),
        (sk.GRU(W, W, W), MEMORY, TypeError, r"a GRU takes only a state and an input.*lambda"),
    ],
)
def test_a_bad_context_is_refused_with_the_remedy(cell, context, error, message):
    with pytest.raises(error, match=message):
        sk.dynamic_rnn(cell or (lambda h, x, c: (h, h)), X, initial_state=INITIAL, context=context)


def test_a_tree_of_batches_is_refused_with_sk_zip_as_the_remedy():
    with pytest.raises(TypeError, match=r"x is a dict.*sk\.zip"):
        sk.dynamic_rnn(lambda h, x: (h, h), {"a": X, "b": X}, initial_state=0.0)


@pytest.mark.skipif(not has_native(), reason="the native kernels were not built")
@pytest.mark.exhaustive
def test_a_key_for_each_step_is_drawn_from_alike_on_both_back_ends():
    def cell(w, h, now, c):
        return (c[0] * h + jax.random.normal(now[1], (2,)),) * 2

    x = X.with_values((X.values, jax.random.split(jax.random.key(0), X.mask.shape)))
    got, want = (
        jax.jit(functools.partial(run, cell=cell, kernel=k))(W, INITIAL, MEMORY, x)
        for k in ("native", "scan")
    )
    assert_close(got, want)
