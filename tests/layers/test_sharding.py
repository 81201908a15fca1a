"""Where sk.shard puts each array. Most cases need only shapes, and so no devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType

import seqkit as sk
from tests.helpers import assert_close, randomised

KEY, ROLES = jax.random.key(0), {"fsdp": "data", "tensor": "model"}
INWARD, OUTWARD = ("data", "model"), ("model", "data")

pytestmark = pytest.mark.filterwarnings("error:sk.shard replicated")


def pretend_mesh(shape=(2, 4), names=("data", "model"), kind=AxisType.Explicit):
    return jax.sharding.use_abstract_mesh(AbstractMesh(shape, names, (kind,) * len(shape)))


def placed(init):
    shapes = jax.eval_shape(init)
    with pretend_mesh():
        return sk.shard(shapes, **ROLES)


def specs(tree):
    """The specs of the arrays that are divided, by path."""
    pairs = jax.tree.leaves_with_path(tree)
    found = {jax.tree_util.keystr(path): tuple(a.sharding.spec) for path, a in pairs}
    return {path: spec for path, spec in found.items() if any(spec)}


def model():
    layers = [
        sk.Attention.init(KEY, 128, heads=4, key_heads=2, bias=True),
        sk.Residual([sk.Mamba2.init(KEY, 128, head_size=8, state_size=4)]),
        sk.GatedDeltaNet.init(KEY, 128, heads=4),
        sk.MLP.init(KEY, 128, 256, gated=False),
    ]
    return sk.CausalLM(jnp.zeros((8, 128)), sk.Sequential(layers), sk.OutputHead.init(KEY, 128, 8))


def test_each_layer_divides_by_heads_hidden_units_or_vocabulary():
    assert specs(placed(model)) == {
        ".embedding": OUTWARD,
        **{f".body.layers[0].{name}_kernel": INWARD for name in ("query", "key", "value")},
        ".body.layers[0].output_kernel": OUTWARD,
        ".body.layers[1].layers[0].input_kernel": INWARD,
        ".body.layers[1].layers[0].output_kernel": OUTWARD,
        **{f".body.layers[{i}].input_kernel": INWARD for i in (2, 3)},
        **{f".body.layers[{i}].output_kernel": OUTWARD for i in (2, 3)},
        ".head.weights[0]": OUTWARD,
    }


@pytest.mark.usefixtures("with_optax")
def test_the_optimiser_state_lies_as_the_model_does():
    state = placed(lambda: optax.adamw(1e-3).init(model()))[0]
    assert specs(state.mu) == specs(state.nu) == specs(placed(model))


@pytest.mark.usefixtures("with_optax")
def test_a_state_with_factors_or_gaps_is_placed_too():
    factored = placed(lambda: optax.adafactor(1e-3, min_dim_size_to_factor=2).init(model()))
    assert specs(factored) == {}
    matrices = optax.masked(optax.adam(1e-3), lambda m: jax.tree.map(lambda a: a.ndim > 1, m))
    # Without their vectors, the two state-space layers cannot tell how many heads they have.
    with pytest.warns(UserWarning, match=r"mu.body.layers\[2\].input_kernel"):
        found = specs(placed(lambda: matrices.init(model())).inner_state[0].mu)
    assert found.keys() == specs(placed(model)).keys()
    assert found[".body.layers[3].input_kernel"] == INWARD


@pytest.mark.parametrize(
    ("init", "named", "want"),
    [
        (lambda: sk.Attention.init(KEY, 24, heads=6), r"query_kernel \[24, 24\], along 'model'", 4),
        (lambda: sk.MLP.init(KEY, 3, 8), r"input_kernel \[3, 8\], along 'data'", 3),
        (lambda: sk.quantize(sk.MLP.init(KEY, 64, 64)), r"output_kernel .* along 'model'", 6),
        (lambda: sk.Linear.init(KEY, 3, 8), r"tree.kernel \[3, 8\], along 'model' and 'data'", 0),
    ],
)
def test_what_does_not_divide_is_replicated_and_listed(init, named, want):
    with pytest.warns(UserWarning, match=named):
        found = specs(placed(init))
    assert len(found) == want
    assert all(None in spec for spec in found.values())


def test_quantised_weights_and_adapters_follow_their_base():
    def init():
        mlp = sk.quantize(sk.MLP.init(KEY, 64, 128, gated=False), bits=4)
        return mlp, sk.init_lora(mlp, KEY, rank=2)

    mlp, adapters = placed(init)
    # A quantised matrix is stored transposed.
    assert specs(mlp.input_kernel) == {".values": OUTWARD, ".scales": OUTWARD}
    assert specs(mlp.output_kernel) == {".values": INWARD, ".scales": INWARD}
    assert specs(adapters[".input_kernel"]) == {".a": ("data", None), ".b": (None, "model")}
    assert specs(adapters[".output_kernel"]) == {".a": ("model", None), ".b": (None, "data")}


@pytest.mark.variants(1)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_model_stays_so_when_it_is_quantised_adapted_and_merged(kind):
    def changed(mlp):
        quantised = sk.quantize(mlp)
        adapters = sk.init_lora(quantised, KEY, rank=2)
        return quantised, adapters, sk.merge_weights(sk.with_lora(quantised, adapters))

    mlp = randomised(jax.eval_shape(lambda: sk.MLP.init(KEY, 64, 64, gated=False)))
    want = changed(mlp)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,))):
        got, expected = changed(sk.shard(mlp, tensor="model")), sk.shard(want, tensor="model")
    assert_close(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_under_jit_a_model_is_made_in_its_shards(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        made = jax.jit(lambda: sk.shard(sk.Linear(jnp.eye(4)), fsdp="data"))()
    halves = [shard.data for shard in made.kernel.addressable_shards]
    np.testing.assert_array_equal(halves, np.eye(4).reshape(2, 2, 4))


def test_a_batch_is_divided_by_rows():
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x = sk.shard(sk.pack([[1, 2], [3]]), fsdp="data")
        assert [s.data.tolist() for s in x.values.addressable_shards] == [[[1, 2]], [[3, 0]]]
        assert x.segment_mask.is_fully_replicated
        with pytest.raises(ValueError, match=r"3 rows, which the 2 devices .* rows=4"):
            sk.shard(sk.pack([[1], [2], [3]]), fsdp="data")


def test_mistakes_are_named():
    mlp = jax.eval_shape(lambda: sk.MLP.init(KEY, 8, 8))
    with pytest.raises(ValueError, match="no current mesh"):
        sk.shard(mlp, fsdp="data")
    with pretend_mesh():
        with pytest.raises(ValueError, match="tensor is 'heads', but the mesh's axes are"):
            sk.shard(mlp, tensor="heads")
        with pytest.raises(ValueError, match="only once"):
            sk.shard(mlp, fsdp="data", tensor="data")
        with pytest.raises(ValueError, match="Pass fsdp, tensor or both"):
            sk.shard(mlp)
    unnamed = pretend_mesh((2,), ("x",), AxisType.Auto)
    with unnamed, pytest.warns(UserWarning, match="automatic axis 'x' for a batch's rows"):
        sk.shard(mlp, tensor="x")
    with pytest.raises(TypeError, match="Linear has no division"):
        sk.tensor_parallel(sk.Linear)


@pytest.mark.parametrize(
    ("weights", "message"), [({"up": 1}, "lists 'up'"), ({"kernel": 2}, "axis 2 for kernel")]
)
def test_a_wrong_division_is_named(weights, message):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, eq=False)
    class Wrong(sk.Linear):
        def division(self):
            return sk.Division(weights)

    with pytest.raises(ValueError, match=message):
        placed(lambda: Wrong.init(KEY, 8, 8))
