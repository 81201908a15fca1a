import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import seqkit as sk
from tests.helpers import assert_close, randomised

KEY, SIZE = jax.random.key(0), 997
SPARSE = {"embedding": True, "rnn": False, "head": True}
X = sk.pack([[5, 5, 7], [], [996, 0], [7]], rows=2, time=4)


def model(size=SIZE):
    head = sk.OutputHead.init(KEY, (6, 2), size, weights=("tied", None))
    return {"embedding": jnp.zeros((size, 6)), "rnn": sk.GRU.init(KEY, 6, 6), "head": head}


def loss(params, x, method="nce_loss"):
    """A tied table that is read three times, with repeats, beside a second input and a bias."""
    table = params["embedding"]
    _, y = sk.dynamic_rnn(params["rnn"], sk.lookup(table, sk.shift(x)))
    drawn = {"key": KEY, "noise": sk.LogUniformNoise(len(table)), "num_samples": 9}
    inputs = y.values, sk.lookup(table, x).values[..., :2]
    return getattr(params["head"].tie(table), method)(inputs, x.values, **drawn, where=x.mask).sum()


def dense(tree):
    def is_sparse(node):
        return isinstance(node, sk.SparseRows)

    return jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, tree, is_leaf=is_sparse)


def assert_as_dense(loss, sparse, *arguments, tolerance=2e-5):
    got = jax.jit(sk.sparse_value_and_grad(loss, sparse=sparse))(*arguments)
    assert_close(dense(got), jax.jit(jax.value_and_grad(loss))(*arguments), tolerance)
    return got[1]


@pytest.mark.variants(1)
@pytest.mark.core
@pytest.mark.parametrize("method", ["nce_loss", "sampled_softmax_loss"])
def test_it_equals_the_dense_gradient_in_only_the_rows_that_were_read(method):
    grads = assert_as_dense(functools.partial(loss, method=method), SPARSE, randomised(model()), X)
    noise = sk.LogUniformNoise(SIZE).sample(KEY, 9).tolist()
    ids = grads["head"].bias.ids.tolist()
    assert (len(ids), [i for i in ids if i < SIZE]) == (8 + 9, sorted({0, 5, 7, 996, *noise}))


IDS = jnp.array([[3, 1], [3, -1]])
READS = {
    "indexing": lambda t: t[IDS],
    "clipped": lambda t: jnp.take(t, IDS + 9, axis=0, mode="clip"),
    "filled": lambda t: t.at[IDS + 3].get(mode="fill", fill_value=0),
    "jit": jax.jit(lambda t: jax.jit(lambda t: t)(t)[IDS]),
    "vmap": lambda t: jax.vmap(lambda ids: t[ids])(IDS),
    "cast": lambda t: t.astype(jnp.float16)[IDS[0]].astype(float),
    "frozen": lambda t: t[IDS] * jax.lax.stop_gradient(t).sum(),
    "never": lambda t: jnp.ones(t.shape),
    "own_noise": lambda t: sk.negative_sampling_loss(
        jnp.ones((2, 2)), IDS[0], weights=t, noise=abs(IDS)
    ),
}


@pytest.mark.parametrize("read", READS)
def test_other_ways_to_read_rows(read):
    assert_as_dense(lambda t: jnp.sin(READS[read](t)).sum(), True, randomised(jnp.zeros((5, 2))))


@pytest.mark.parametrize(
    ("use", "where"),
    [
        (lambda t: t[IDS].sum() + jnp.square(t).sum(), "square"),
        (lambda t: sk.OutputHead((t,)).softmax_loss(jnp.ones(2), 0), ""),
        (lambda t: t[IDS, IDS].sum(), "gather"),
        (lambda t: jax.lax.map(lambda i: t[i], IDS).sum(), "scan"),
        (jax.checkpoint(lambda t: t[IDS].sum()), ""),
    ],
)
def test_a_dense_use_is_an_error_and_never_a_part_of_the_gradient(use, where):
    with pytest.raises(
        ValueError, match=rf"params\['t'\] is marked as sparse, but it reaches {where}"
    ):
        sk.sparse_value_and_grad(lambda p: use(p["t"]), sparse=True)({"t": jnp.ones((5, 2))})


def test_aux_masks_and_bad_arguments():
    params = {"a": jnp.ones((5, 2)), "b": jnp.ones(2)}

    def with_aux(params, ids, *, gain):
        return gain * params["a"][ids].sum(), {"n": 7}

    def matrices(params):
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    def gradient(sparse):
        return sk.sparse_value_and_grad(with_aux, sparse=sparse, has_aux=True)(params, IDS, gain=2)

    (value, aux), grads = gradient(matrices)
    assert (value, aux, grads["a"].ids.tolist()) == (16, {"n": 7}, [1, 3, 4, 5])
    for sparse, message in [({"a": True}, "not a prefix"), ({"a": 1, "b": 0}, "True or False")]:
        with pytest.raises((ValueError, TypeError), match=message):
            gradient(sparse)


def training_step(optimizer):
    def step(params, state, x):
        value, grads = sk.sparse_value_and_grad(loss, sparse=SPARSE)(params, x)
        updates, state = optimizer.update(grads, state, params)
        return sk.apply_updates(params, updates), state, value

    return step


@pytest.mark.exhaustive
@pytest.mark.core
@pytest.mark.usefixtures("with_optax")
def test_a_steps_temporary_memory_does_not_grow_with_the_classes():
    optimizer = sk.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))

    def needed(size):
        params = jax.eval_shape(lambda: model(size))
        step = jax.jit(training_step(optimizer), donate_argnums=(0, 1))
        program = step.lower(params, jax.eval_shape(optimizer.init, params), X).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert needed(1_000_000) == needed(10_000)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["explicit", "auto", "shard_map", "shard_map_unchecked"])
def test_between_devices_only_the_touched_rows_travel(way):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))
    whole, split = PartitionSpec(), PartitionSpec("data")
    params, gradient = randomised(model()), sk.sparse_value_and_grad(loss, sparse=SPARSE)
    want = jax.jit(jax.grad(loss))(params, X)

    def on_device(params, shards):
        grads = gradient(params, jax.tree.map(lambda leaf: leaf[0], shards))[1]
        if way == "shard_map":
            return grads
        return jax.tree.map(
            lambda g: (
                g.sum_over("data") if isinstance(g, sk.SparseRows) else jax.lax.psum(g, "data")
            ),
            grads,
            is_leaf=lambda node: isinstance(node, sk.SparseRows),
        )

    if way.startswith("shard_map"):
        x = next(sk.batches(sk.unpack(X), rows=2, time=4, num_shards=2))[0]
        options = {"in_specs": (whole, split), "out_specs": whole, "check_vma": way == "shard_map"}
        function = jax.shard_map(on_device, mesh=mesh, **options)
    else:
        x = jax.tree.map(
            lambda a: jax.device_put(a, NamedSharding(mesh, split if a.ndim > 1 else whole)), X
        )
        params, function = (
            jax.device_put(params, NamedSharding(mesh, whole)),
            lambda *a: gradient(*a)[1],
        )
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(params, x).compile()
        got = jax.device_get(program(params, x))
    assert_close(dense(got), want)
    exchanged = re.findall(r"= (.*) all-\w+\(", program.as_text())
    assert exchanged
    assert str(SIZE) not in " ".join(exchanged)
