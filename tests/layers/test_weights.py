"""Only ``ops/matmul`` reads a projection's matrix, so a new weight type needs no other change."""

import jax
import jax.numpy as jnp
import pytest

import seqkit as sk
from tests.layers import models
from tests.layers.models import KEY, WIDTH, batch

LAYERS = {
    "Mamba": models.MAMBA,
    "Mamba2": models.MAMBA2,
    "GatedDeltaNet": models.DELTANET,
    "ShortConv": models.SHORT_CONV,
    "MLP": models.MLP,
    "Attention": models.attention(gated=True),
}
CELLS = {
    "LSTM": sk.LSTM.init(KEY, WIDTH, 3, layer_norm=True),
    "GRU": sk.GRU.init(KEY, WIDTH, 3, reset_after=False),
    "MinGRU": sk.MinGRU.init(KEY, WIDTH, 3),
}


def readers(jaxpr, weights):
    """Each equation that reads one of the weights, following them into nested ``jit`` calls."""
    for equation in jaxpr.eqns:
        if places := [i for i, var in enumerate(equation.invars) if id(var) in weights]:
            files = [frame.file_name for frame in equation.source_info.traceback.frames]
            if any("/ops/matmul/" in file for file in files):
                yield "matmul"
            elif equation.primitive.name == "jit":
                inner = equation.params["jaxpr"].jaxpr
                yield from readers(inner, {id(inner.invars[i]) for i in places})
            else:
                yield equation.primitive.name


def projection_readers(function, layer):
    jaxpr = jax.make_jaxpr(function)(layer).jaxpr
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(layer)]
    weights = {
        id(var)
        for name, var in zip(names, jaxpr.invars, strict=True)
        if name.endswith("_kernel") and "conv" not in name
    }
    return set(readers(jaxpr, weights))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_leaves_its_projections_to_matmul(name):
    def whole_and_step(layer):
        # A fused projection splits its results for a short batch, and its weights for a long one.
        whole = [layer(x) for x in (batch((2,)), batch())]
        return whole, layer.step(layer.zero_state(max_length=2), jnp.ones(WIDTH))

    assert projection_readers(whole_and_step, LAYERS[name]) == {"matmul"}


@pytest.mark.parametrize("name", CELLS)
def test_so_does_a_cell(name):
    def step(cell):
        return cell(cell.zero_state(), jnp.ones(WIDTH))

    assert projection_readers(step, CELLS[name]) == {"matmul"}


def test_a_layer_that_does_not_is_found():
    assert projection_readers(lambda mlp: mlp.input_kernel.T, models.MLP) == {"transpose"}
