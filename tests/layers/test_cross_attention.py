"""``CrossAttention``, and the ``context`` that containers hand to it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import seqkit as sk
from tests.contract.pretending import ACCELERATOR, patched
from tests.helpers import assert_close, assert_within, equations, randomised, temp_bytes
from tests.layers import models
from tests.layers.models import KEY, WIDTH, batch, slow
from tests.layers.test_weight_types import Halved

LAYER = slow(sk.CrossAttention.init, WIDTH, heads=4, key_heads=2, head_size=3, bias=True)
BLOCK = sk.Sequential([models.block(models.attention()), models.block(LAYER)])
X, MEMORY = batch((3, 2, 0, 4), rows=1), batch((5, 0, 2, 1), rows=2)


def plain(layer, x, memory):
    """One sequence, one head at a time, in NumPy."""

    def project(name, z):
        kernel, bias = (np.asarray(getattr(layer, f"{name}_{part}")) for part in ("kernel", "bias"))
        return np.float64(z) @ kernel + bias

    q = np.split(project("query", x), layer.heads, axis=1)
    k, v = (np.split(project(name, memory), layer.key_heads, axis=1) for name in ("key", "value"))
    heads = []
    for head in range(layer.heads):
        shared = head * layer.key_heads // layer.heads
        weights = np.exp(q[head] @ k[shared].T * (layer.scale or layer.head_size**-0.5))
        heads.append(weights / weights.sum(axis=1, keepdims=True) @ v[shared])
    return project("output", np.hstack(heads))


def expected(layer, x=X, memory=MEMORY):
    return [plain(layer, *pair) for pair in zip(sk.unpack(x), sk.unpack(memory), strict=True)]


def first_steps(layer, state):
    """The outputs of the sequences that have a first step."""
    return jax.jit(jax.vmap(layer.step))(state, sk.pool(X, "first"))[1][np.array([0, 1, 3])]


def test_a_call_a_later_call_and_a_step_match_plain_attention_with_an_empty_source_too():
    state, y = LAYER(X, context=MEMORY)
    want = expected(LAYER)
    assert_close(sk.unpack(y), want)
    assert_close(sk.unpack(LAYER(X, initial_state=state)[1]), want)
    assert_close(first_steps(LAYER, state), np.stack([s[0] for s in want if len(s)]))


@pytest.mark.exhaustive
def test_a_context_of_another_width_and_a_scale():
    layer = slow(sk.CrossAttention.init, WIDTH, heads=2, context_width=3, bias=True, scale=0.3)
    memory = MEMORY.with_values(MEMORY.values[..., :3])
    assert_close(sk.unpack(layer(X, context=memory)[1]), expected(layer, X, memory))


@pytest.mark.exhaustive
def test_a_new_context_replaces_the_old_and_keeps_the_shape_of_the_state():
    old, _ = LAYER(X, context=batch((9, 9, 9, 9)))
    state, y = LAYER(X, initial_state=old, context=MEMORY)
    assert state.keys.shape == old.keys.shape
    assert_close(sk.unpack(y), expected(LAYER))
    assert_close(sk.unpack(LAYER(X, initial_state=state)[1]), expected(LAYER))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["quantized", "lora", "own"])
def test_every_weight_type(kind):
    if kind == "own":
        names = [f"{name}_kernel" for name in ("query", "key", "value", "output")]
        layer = dataclasses.replace(LAYER, **{n: Halved(getattr(LAYER, n) / 2) for n in names})
    elif kind == "lora":
        layer = sk.with_lora(LAYER, randomised(sk.init_lora(LAYER, KEY, rank=2)))
    else:
        layer = sk.quantize(LAYER, bits=4)
    state, y = layer(X, context=MEMORY)
    want = expected(sk.merge_weights(layer))
    assert_close(sk.unpack(y), want)
    assert_close(first_steps(layer, state), np.stack([s[0] for s in want if len(s)]))


@pytest.mark.exhaustive
def test_mixed_precision_covers_a_float32_context():
    state, y = LAYER(X.with_values(X.values.astype(jnp.bfloat16)), context=MEMORY)
    assert state.keys.dtype == y.values.dtype == jnp.bfloat16
    assert_within(np.concatenate(sk.unpack(y)), np.concatenate(expected(LAYER)), 2**-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("patches", [None, ACCELERATOR], ids=["cpu", "accelerator"])
def test_beams_that_share_a_state_match_plain_attention_when_exported(patches):
    beams = batch((3, 3, 3, 3))
    over_beams = jax.jit(jax.vmap(lambda state, x: jax.vmap(lambda x: LAYER.step(state, x)[1])(x)))
    with patched(patches):
        state, _ = LAYER(X, context=MEMORY)
        y = jax.export.export(over_beams)(state, beams.values).call(state, beams.values)
    assert_close(list(y), expected(LAYER, beams))


def test_a_step_projects_no_key_or_value():
    state = jax.eval_shape(lambda: LAYER(X, context=MEMORY)[0])
    program = jax.make_jaxpr(jax.vmap(LAYER.step))(state, jnp.ones((4, WIDTH)))
    read = {v.aval.shape for eqn, _ in equations(program.jaxpr) for v in eqn.invars}
    assert LAYER.query_kernel.shape in read
    assert LAYER.key_kernel.shape not in read


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LAYER(X), ValueError, "CrossAttention has no context.*context=memory"),
        (lambda: BLOCK(X), ValueError, "CrossAttention has no context"),
        (lambda: LAYER(X, initial_state=LAYER.zero_state(4)), ValueError, "has no context"),
        (lambda: LAYER.step(LAYER.zero_state(), jnp.ones(WIDTH)), ValueError, "has no context"),
        (lambda: LAYER.step((), jnp.ones(WIDTH)), TypeError, "state is a tuple.*ContextCache"),
        (lambda: LAYER(X, context=MEMORY.values), TypeError, "context.*not a Ragged"),
        (lambda: LAYER(X, context=batch((1, 2))), ValueError, "context"),
        (lambda: LAYER(X, context=sk.pack([np.ones((1, 3))] * 4)), ValueError, "context_width"),
        (lambda: LAYER(X, context=sk.pack([[1]] * 4)), TypeError, "context.values"),
        (lambda: models.SMALL(X, context=MEMORY), ValueError, "nothing in this Sequential reads"),
        (lambda: sk.CrossAttention.init(KEY, 6, heads=3, key_heads=2), ValueError, "key_heads"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.exhaustive
def test_a_state_whose_length_is_out_of_range_gives_nan_for_that_sequence_alone():
    state, y = LAYER(X, context=MEMORY)
    state = state._replace(length=state.length.at[0].set(99))
    got = sk.unpack(LAYER(X, initial_state=state)[1])
    assert np.isnan(got[0]).all()
    assert np.isnan(first_steps(LAYER, state)[0]).all()
    assert_close(got[1:], sk.unpack(y)[1:])


@pytest.mark.exhaustive
def test_remat_and_scan_change_neither_results_nor_the_state_for_a_long_packed_context():
    memory = batch((50, 0, 40, 30), rows=1)
    want = sk.Sequential([BLOCK] * 2)(X, context=memory)
    assert want[0][0][1][1].keys.shape[2] == 64
    assert_close(sk.Sequential([BLOCK] * 2, scan=True, remat=True)(X, context=memory), want)


@pytest.mark.parametrize("options", [{}, {"scan": True, "remat": True}])
def test_looking_ahead_is_seen_through_containers(options):
    def nested(layer):
        return sk.Sequential([sk.Residual([models.MLP, layer])] * 2, **options)

    assert nested(models.attention(causal=False)).looks_ahead
    assert not nested(LAYER).looks_ahead


def test_a_subclass_that_passes_on_its_options_gets_the_context():
    class Traced(sk.Sequential):
        def __call__(self, x, **options):
            return super().__call__(x, **options)

    _, y = sk.Sequential([Traced([LAYER])])(X, context=MEMORY)
    assert_close(y, LAYER(X, context=MEMORY)[1])


@pytest.mark.exhaustive
def test_a_new_context_leaves_the_state_of_an_unused_id_alone():
    before, _ = LAYER(X, context=MEMORY)
    x, memory = (sk.pack([np.ones((n, WIDTH), "f")], num_segments=4) for n in (1, 9))
    after, _ = LAYER(x, context=memory, initial_state=before)
    assert after.length.tolist() == [9, 0, 2, 1]
    assert_close(first_steps(LAYER, after)[1:], first_steps(LAYER, before)[1:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["plain", "scan_and_remat", "mesh"])
def test_training_holds_nothing_of_size_num_segments_by_time(how):
    """The keys of the state would take 24 MiB. The batch's own take 48 KiB."""
    model = sk.Sequential([LAYER] * 2, scan=True, remat=True) if how == "scan_and_remat" else LAYER
    x, memory = batch([2] * 1024, rows=2), batch([2] * 1024, rows=2)

    def gradient(model, x, memory):
        def loss(model, values):
            return model(x, context=memory.with_values(values))[1].values.sum()

        return jax.grad(loss, (0, 1))(model, memory.values)

    if how != "mesh":
        assert temp_bytes(gradient, model, x, memory) < 2**22
        return
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    def placed(leaf):
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec(*["data"][: leaf.ndim - 1])))

    with jax.set_mesh(mesh):
        assert temp_bytes(gradient, model, *jax.tree.map(placed, (x, memory))) < 2**22


@pytest.mark.parametrize(
    ("key_heads", "axis_type"),
    [
        pytest.param(2, AxisType.Explicit, marks=pytest.mark.exhaustive),
        pytest.param(1, AxisType.Explicit, marks=pytest.mark.release),
        pytest.param(2, AxisType.Auto, marks=pytest.mark.release),
    ],
)
def test_tensor_parallelism_divides_the_heads_and_changes_no_result(key_heads, axis_type):
    layer = slow(
        sk.CrossAttention.init, WIDTH, heads=4, key_heads=key_heads, head_size=2, bias=True
    )

    @jax.jit
    def everything(layer, x, memory):
        def loss(layer, values):
            state, y = layer(
                x, initial_state=layer.zero_state(4), context=memory.with_values(values)
            )
            _, stepped = jax.vmap(layer.step)(state, sk.pool(x, "first"))
            return jnp.sin(y.values).sum(), (state, y.values, stepped)

        return jax.grad(loss, (0, 1), has_aux=True)(layer, memory.values)

    want = everything(layer, X, MEMORY)
    with jax.set_mesh(jax.make_mesh((2,), ("tensor",), (axis_type,), devices=jax.devices("cpu"))):
        got = everything(sk.shard(layer, tensor="tensor"), X, MEMORY)
    assert_close(got, want)
    d_kernel, keys = got[0][0].query_kernel, got[1][0].keys
    assert d_kernel.sharding.shard_shape(d_kernel.shape) == (WIDTH, 4)
    assert keys.sharding.shard_shape(keys.shape)[1] == 1
