import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised

pytestmark = pytest.mark.usefixtures("with_optax")

PARAMS = randomised({"table": jnp.zeros((7, 2)), "bias": jnp.zeros(7), "dense": jnp.zeros(2)})
SPARSE = {"table": True, "bias": True, "dense": False}
SOME = [jnp.array(ids) for ids in ([0, 3, 3], [6, 1, 0], [3, 3, 3], [1, 0, 6])]
SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.3, 2, 5)


def loss(params, ids):
    return jnp.sin(params["table"][ids] @ params["dense"] + params["bias"][ids]).sum()


def trained(optimizer, batches, sparse=SPARSE, start=None):
    @jax.jit
    def step(params, state, ids):
        _, grads = sk.sparse_value_and_grad(loss, sparse=sparse)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return sk.apply_updates(params, updates), state

    carry = start or (PARAMS, optimizer.init(PARAMS))
    for ids in batches:
        carry = step(*carry, ids)
    return carry


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(SCHEDULE),
        optax.adagrad(0.3),
        optax.chain(optax.clip_by_global_norm(0.5), optax.adagrad(SCHEDULE)),
        optax.chain(optax.clip_by_block_rms(0.1), optax.zero_nans(), optax.sgd(0.1)),
        optax.stateless_with_tree_map(lambda g, _: g / jnp.exp(g).sum()),
        optax.partition(
            {True: optax.sgd(0.1), False: optax.sgd(0.5)},
            lambda tree: jax.tree.map(lambda a: len(a) > 5, tree),
        ),
    ],
)
def test_sgd_and_adagrad_equal_their_dense_results(optimizer):
    assert_close(trained(sk.lazy(optimizer), SOME), trained(optimizer, SOME, False))


@pytest.mark.variants(4)
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, momentum=0.9, nesterov=True),
        optax.adam(SCHEDULE, mu_dtype=jnp.bfloat16),
        optax.chain(
            optax.clip_by_global_norm(0.5), optax.adamw(0.1, mask={**SPARSE, "bias": False})
        ),
        optax.rmsprop(0.1),
        optax.adamw(0.1, weight_decay=0.5, mask=lambda t: jax.tree.map(lambda a: len(a) > 5, t)),
        *(rule(0.1) for rule in (optax.adadelta, optax.amsgrad, optax.adabelief, optax.lion)),
        *(rule(0.1) for rule in (optax.radam, optax.yogi, optax.adamax, optax.nadam)),
        optax.inject_hyperparams(optax.adam)(SCHEDULE),
        optax.partition(
            {"a": optax.adam(0.1), "b": optax.sgd(0.1)}, {"table": "a", "bias": "b", "dense": "a"}
        ),
    ],
)
def test_rows_that_are_always_read_get_the_dense_result_and_others_stay(optimizer):
    always = [jnp.array([2, 5, 2])] * 4
    got, want = trained(sk.lazy(optimizer), always)[0], trained(optimizer, always, False)[0]
    read = np.isin(np.arange(7), [2, 5])
    assert_close(got["dense"], want["dense"])
    for name in ("table", "bias"):
        assert_close(got[name][read], want[name][read])
        assert_close(got[name][~read], PARAMS[name][~read], 0)


def test_adam_is_pytorchs_sparse_adam_while_gradients_dwarf_its_epsilon():
    torch = pytest.importorskip("torch")
    table, bias, dense = (torch.tensor(np.array(PARAMS[n]), requires_grad=True) for n in SPARSE)
    bias = bias.detach()[:, None].requires_grad_()
    optimizers = torch.optim.SparseAdam([table, bias], 0.1), torch.optim.Adam([dense], 0.1)
    for ids in SOME:
        rows, own = (
            torch.nn.functional.embedding(torch.tensor(ids.tolist()), t, sparse=True)
            for t in (table, bias)
        )
        (rows @ dense + own[:, 0]).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    want = {"table": table, "bias": bias[:, 0], "dense": dense}
    assert_close(
        trained(sk.lazy(optax.adam(0.1)), SOME)[0], {n: t.detach().numpy() for n, t in want.items()}
    )


def test_its_state_saves_and_training_goes_on(tmp_path):
    optimizer = sk.lazy(optax.adam(SCHEDULE))
    sk.save(tmp_path, trained(optimizer, SOME[:2]))
    start = sk.restore(tmp_path, (PARAMS, optimizer.init(PARAMS)))
    assert_close(trained(optimizer, SOME[2:], start=start), trained(optimizer, SOME), 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lamb(0.1),
        optax.lars(0.1),
        optax.adafactor(0.1),
        optax.sm3(0.1),
        optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
        optax.chain(optax.sgd(0.1), optax.ema(0.9)),
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(0.1)),
        optax.chain(optax.apply_every(2), optax.sgd(0.1)),
        optax.stateless_with_tree_map(lambda g, _: g.at[0].set(0)),
        optax.stateless_with_tree_map(lambda g, _: jnp.roll(g, 1, 0)),
        optax.chain(optax.adaptive_grad_clip(1.0), optax.sgd(0.1)),
        optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)),
    ],
)
def test_an_optimiser_that_needs_the_other_rows_is_refused(optimizer):
    with pytest.raises(ValueError, match="cannot visit only some rows"):
        trained(sk.lazy(optimizer), SOME)


def test_arithmetic_on_every_leaf_is_loud():
    rows, table = sk.SparseRows.of(jnp.array([5, 6]), jnp.ones(2), 7), jnp.zeros(7)

    def doubled(rows):
        return sk.apply_updates(table, jax.tree.map(jnp.add, rows, rows))

    assert np.isnan(jax.jit(doubled)(rows)).any()
    for call in (doubled, jax.jit(lambda rows: jax.tree.map(lambda g: g / 2, rows).to_dense())):
        with pytest.raises(TypeError, match=r"inside sk\.lazy"):
            call(rows)


@pytest.mark.variants(4)
@pytest.mark.parametrize(
    "read",
    [
        lambda table: jax.vmap(lambda i: table[i])(jnp.array([3, 6, 3])),
        lambda table: table[3] * table[-1],
        lambda table: table[1:6:2],
        lambda table: jax.jit(lambda i: table[i])(5),
        lambda table: jax.lax.dynamic_slice_in_dim(table, 9, 2),
        lambda table: jax.vmap(jax.lax.dynamic_index_in_dim, (None, 0))(table, jnp.array([0, 4])),
    ],
)
@pytest.mark.parametrize("name", ["table", "bias"])
def test_other_reads_of_whole_rows_have_sparse_gradients(read, name):
    def total(table):
        return jnp.sin(read(table)).sum()

    _, rows = sk.sparse_value_and_grad(total, sparse=True)(PARAMS[name])
    assert len(rows.ids) <= 3
    assert_close(rows.to_dense(), jax.grad(total)(PARAMS[name]))
