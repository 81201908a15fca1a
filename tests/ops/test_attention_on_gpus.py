"""The forms of attention for a GPU, on a CPU: the banded loop, the decoding step, and cuDNN."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import seqkit as sk
from seqkit._base import hardware
from seqkit.ops.attention import accelerator, cudnn_api, cudnn_check, decoding, schedule
from tests.helpers import assert_close, assert_within, lay_out, layout_ids
from tests.layers.models import WIDTH, attention, batch
from tests.ops import cudnn_stand_in

CHECK = cudnn_check.failure.__wrapped__


@pytest.fixture
def patch(monkeypatch):
    jax.clear_caches()
    yield monkeypatch
    jax.clear_caches()


def random_batches(queries, keys, time, dtype=np.float32, value_size=3):
    """Queries with 4 heads and keys with 2, each scattered over its rows, with NaN padding."""
    rng = np.random.default_rng(0)
    ids = [layout_ids("scattered", lengths, 3, time, rng) for lengths in (queries, keys)]
    shapes = (queries, ids[0], 4, 3), (keys, ids[1], 2, 3), (keys, ids[1], 2, value_size)
    return [
        lay_out([rng.normal(size=(n, *step)).astype(dtype) for n in lengths], own, padding=np.nan)
        for lengths, own, *step in shapes
    ]


def results(batches, scale, **options):
    def loss(values, scale):
        y = sk.attend(*map(sk.Ragged.with_values, batches, values), scale=scale, **options).values
        return jnp.sin(y).sum(), y

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    return gradient([x.values for x in batches], jnp.float32(scale))


def dense_results(batches, scale, causal=False, window=None, offset=0):
    """The same, by one masked softmax over all the slots."""
    ids, at = ([np.ravel(getattr(x, n)) for x in batches] for n in ("segment_ids", "positions"))
    behind = offset + at[0][:, None] - at[1][None]
    visible = (ids[0][:, None] == ids[1][None]) & (ids[1] >= 0)[None]
    visible &= ((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf))

    def loss(values, scale):
        q, k, v = (
            jnp.where(x.mask[..., None, None], a, 0).reshape(-1, *a.shape[2:])
            for x, a in zip(batches, values, strict=True)
        )
        scores = scale * jnp.einsum("qhd,khd->hqk", q, k.repeat(2, axis=1))
        y = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores, where=visible[None]), v.repeat(2, 1))
        return jnp.sin(y).sum(), y.reshape(*values[0].shape[:3], -1)

    values = [np.asarray(x.values, np.float32) for x in batches]
    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(values, jnp.float32(scale))


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("options", "scale"),
    [({"causal": True}, 0.5), ({"window": 21, "offset": 9}, -1.0), ({}, 0.0)],
)
def test_the_banded_loop_over_several_bands_and_iterations(patch, options, scale):
    patch.setattr(hardware, "on_cpu", lambda: False)
    patch.setattr(accelerator, "_BLOCK", 4)
    patch.setattr(accelerator, "_ELEMENTS", 13 * 4 * (4 * 4 + 8 * 3))  # 13 pairs at a time.
    patch.setattr(schedule, "BAND", 3)
    batches = random_batches((70, 0, 9, 41, 3), (66, 5, 50, 2, 0), 80, value_size=2)
    assert_close(
        results(batches, scale, kernel="xla", **options),
        dense_results(batches, scale, **options),
        1e-4,
    )


def test_the_banded_loop_has_no_colliding_scatter_and_multiplies_only_bfloat16(patch):
    patch.setattr(hardware, "on_cpu", lambda: False)
    batches = random_batches((9, 4), (9, 4), 16, jnp.bfloat16)
    step = jax.jit(functools.partial(results, scale=0.5, causal=True, kernel="xla"))
    lines = step.lower(batches).as_text().splitlines()
    matmuls = [line.split(" : ")[1].split("->")[0] for line in lines if "dot_general" in line]
    assert len(matmuls) == 7
    assert not any("f32" in operands for operands in matmuls)
    # A scatter's attributes are on one line, and its dtype on the next.
    scatters = [pair for pair in itertools.pairwise(lines) if '"stablehlo.scatter"' in pair[0]]
    assert sum("f32" in body for _, body in scatters) == 6
    assert all("unique_indices = true" in head for head, body in scatters if "f32" in body)


def test_the_banded_loop_does_not_overflow_float16(patch):
    patch.setattr(hardware, "on_cpu", lambda: False)
    x = sk.pack([np.zeros((8, 1), np.float16)])
    y = sk.attend(x, x, x.with_values(x.values + 30000), kernel="xla")
    assert_close(y.values, np.full((1, 8, 1), 30000), 0)


def test_a_decoding_step_reads_a_bucket_that_holds_the_longest_kv_cache(patch):
    layer, x = attention(), batch([6, 0, 3])
    want = sk.unpack(layer(x)[1])
    patch.setattr(hardware, "on_cpu", lambda: False)
    patch.setattr(decoding, "_BRANCH_BYTES", 0)
    patch.setattr(decoding, "_SMALLEST_BUCKET", 2)
    step, cache = jax.jit(jax.vmap(layer.step)), layer.zero_state(2, max_length=16)
    # The buckets hold 2, 4, 8 and 16 entries. Reading beyond the third would give NaN.
    cache = cache._replace(values=cache.values.at[:, :, 8:].set(jnp.nan))
    steps = sk.unpack(x)
    for t in range(6):
        cache, y = step(cache, np.stack([steps[0][t], steps[2][max(t - 3, 0)]]))
        assert_close(y[0], want[0][t])
        if t < 3:  # The second sequence starts three steps later.
            cache = jax.tree.map(lambda a: a.at[1].set(0), cache)
        else:
            assert_close(y[1], want[2][t - 3])

    def loss(cache, x):
        return jnp.sin(jax.vmap(layer.step)(cache, x)[1]).sum()

    split, x = PartitionSpec("data"), jnp.ones((2, WIDTH))
    gradient, cache = jax.grad(loss, 1), jax.tree.map(jnp.nan_to_num, cache)
    mapped = jax.shard_map(
        gradient, mesh=Mesh(jax.devices()[:2], "data"), in_specs=split, out_specs=split
    )
    got = jax.jit(mapped)(cache, x)
    patch.undo()
    jax.clear_caches()
    assert_close(got, jax.jit(gradient)(cache, x))


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"causal": True, "window": 4}, np.float32),
        ({}, jnp.bfloat16),
        ({"causal": True}, np.float32),
    ],
)
def test_cudnn_gets_the_right_offsets_for_any_order_gaps_and_empty_sequences(patch, options, dtype):
    cudnn_stand_in.install(patch)
    batches = random_batches((12, 0, 9, 3, 5), (4, 5, 11, 0, 5), 20, dtype)
    got, want = (
        results(batches, -0.7, kernel="cudnn", **options),
        dense_results(batches, -0.7, **options),
    )
    assert_within(got, want, 2e-5 if dtype == np.float32 else 2**-5)


@pytest.mark.parametrize("kernel", ["cudnn", "xla"])
def test_a_nan_reaches_only_the_queries_that_see_it(patch, kernel):
    cudnn_stand_in.install(patch)
    attend = jax.jit(functools.partial(sk.attend, causal=True, window=3, kernel=kernel))
    for which in (1, 2):
        batches = random_batches((9,), (9,), 12)
        x = batches[which]
        batches[which] = x.with_values(
            jnp.where(
                (x.positions == 4)[..., None, None],
                jnp.array([jnp.nan, 1])[None, None, :, None],
                x.values,
            )
        )
        steps, heads = np.nonzero(np.isnan(sk.unpack(attend(*batches))[0][..., 0]))
        assert (set(steps), set(heads)) == ({4, 5, 6}, {0, 1})


def choice(function=sk.attend, dtype=jnp.bfloat16, **options):
    x = sk.pack([np.ones((5, 2, 8), dtype)])
    return sk.which_kernels(function, x, x, **options)[0][1]


def test_auto_takes_cudnn_only_after_one_check_on_the_device(patch):
    cudnn_stand_in.install(patch)
    patch.setattr(cudnn_check, "failure", functools.cache(CHECK))
    assert choice(causal=True, window=2).kernel == choice(causal=True, window=3).kernel == "cudnn"
    assert cudnn_check.failure.cache_info().misses == 1


def ungrouped(q, k, v, *more, **options):
    return cudnn_stand_in.attend_packed(q, k[:, :, ::-1], v[:, :, ::-1], *more, **options)


def leaking(q, k, v, *more, **options):
    return cudnn_stand_in.attend_packed(q, k, v, *more, **options) + 0 * v.sum()


def without_key_gradients(q, k, v, *more, **options):
    return cudnn_stand_in.attend_packed(q, jax.lax.stop_gradient(k), v, *more, **options)


def raising(*_, **__):
    raise RuntimeError("No execution plans support the graph.")


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (raising, "No execution plans"),
        (leaking, "the results have a NaN from another sequence"),
        (ungrouped, "the results are off"),
        (without_key_gradients, "the keys' gradients are off by 100%"),
    ],
)
def test_a_faulty_cudnn_is_declined_with_the_reason(patch, kernel, reason):
    cudnn_stand_in.install(patch, kernel)
    patch.setattr(cudnn_check, "failure", functools.cache(CHECK))
    assert choice().kernel == "xla"
    assert reason in choice().declined["cudnn"]
    with pytest.raises(ValueError, match="failed its check"):
        choice(kernel="cudnn")


def test_cudnn_says_why_it_declines(patch):
    x, layer = sk.pack([np.ones((5, WIDTH), jnp.bfloat16)]), attention()
    with pytest.raises(ValueError, match=r"only on an NVIDIA GPU.*compiled for 'cpu'"):
        layer(x, kernel="cudnn")
    for options, reason in [
        ({"reset": x.mask}, "no reset or done"),
        ({"initial_state": layer.zero_state(1, max_length=8, dtype=jnp.bfloat16)}, "KV cache"),
    ]:
        with pytest.raises(ValueError, match=reason):
            sk.which_kernels(layer, x, kernel="cudnn", **options)
    with pytest.raises(ValueError, match="this call is in float32"):
        choice(dtype=np.float32, kernel="cudnn")

    cudnn_stand_in.install(patch)
    jax.clear_caches()
    assert dict(sk.which_kernels(layer, x))["attend"].kernel == "cudnn"
    assert "offset" in choice(offset=1).declined["cudnn"]
    assert "causal=True" in choice(window=2).declined["cudnn"]
    many = sk.Ragged.from_offsets(np.ones((10000, 1, 8), jnp.bfloat16), np.arange(0, 10001, 2))
    assert "num_segments" in sk.which_kernels(sk.attend, many, many)[0][1].declined["cudnn"]
    patch.setattr(cudnn_api._module(), "_dot_product_attention_fwd_impl", lambda query: None)
    assert "has changed" in choice().declined["cudnn"]


def test_the_real_binding_lowers_for_a_gpu_with_no_loop():
    """This fails on a version of JAX whose private module has changed."""
    batches = random_batches((9, 4), (9, 4), 16, jnp.bfloat16)
    traced = jax.jit(functools.partial(results, scale=0.5, causal=True, kernel="cudnn")).trace(
        batches
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax") == 2
    assert "stablehlo.while" not in text
