"""The matmul kernel's passes and weight formats, against NumPy in float64."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.ops.matmul import BACKENDS, affines, matmul, native
from seqkit.ops.matmul.call import Call, Options
from seqkit.ops.matmul.quantized import quantize_matrix, stored_rows
from tests.helpers import assert_close, assert_within, randomised

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]

# The inputs end inside a group of 32, and the outputs inside a panel of 16.
INPUTS, OUTPUTS = 105, 203
FORMATS = ["float32", "bfloat16", 8, 4]


@pytest.fixture
def always_packing(monkeypatch):
    """Every build takes many rows, whether or not it is the faster there."""
    monkeypatch.setattr(native, "_packing_pays", lambda call: True)
    jax.clear_caches()  # This and the instruction set are read while tracing.
    yield
    jax.clear_caches()


def stored(kind, transposed=False, outputs=OUTPUTS):
    """Weights in a format, and the matrix ``[inputs, outputs]`` that they stand for."""
    matrix = randomised(jnp.zeros((INPUTS, outputs)), seed=outputs)
    oriented = matrix.T if transposed else matrix
    if isinstance(kind, str):
        return oriented.astype(kind), matrix.astype(kind)
    weights = quantize_matrix(oriented, kind, int(transposed))
    return weights, stored_rows(weights, jnp.float32).T


def doubles(*arrays):
    return [np.asarray(a).astype(np.float64) for a in arrays]


def kernel_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("custom_call @seqkit_")


@pytest.mark.parametrize("kind", FORMATS)
def test_few_rows_are_exact_to_float32(kind, instruction_set):
    jax.clear_caches()
    x = randomised(jnp.zeros((3, INPUTS)))
    for transposed in (False, True):
        weights, matrix = stored(kind, transposed)

        def run(x, weights, transposed=transposed):
            return matmul(x, weights, transposed=transposed)

        assert kernel_calls(run, x, weights) == 1
        assert_within(run(x, weights), np.matmul(*doubles(x, matrix)), 2**-19)


@pytest.mark.parametrize(
    ("kind", "dtype", "transposed"),
    [
        ("float32", "float32", False),
        ("float32", "bfloat16", False),
        ("float32", "bfloat16", True),
        ("bfloat16", "bfloat16", False),
        ("bfloat16", "float32", True),
        (8, "float32", False),
        (4, "bfloat16", True),
    ],
)
def test_many_rows_and_their_gradients(kind, dtype, transposed, instruction_set, always_packing):
    weights, matrix = stored(kind, transposed)
    x, d_y = randomised([jnp.zeros((45, INPUTS), dtype), jnp.zeros((45, OUTPUTS), dtype)])
    trained = weights if isinstance(kind, str) else None

    def run(x, trained):
        def product(x, trained):
            chosen = weights if trained is None else trained
            return matmul(x, chosen, transposed=transposed, dtype=jnp.float32)

        y, pull_back = jax.vjp(product, x, trained)
        return y, pull_back(d_y.astype(jnp.float32))

    assert "dot_general" not in jax.jit(run).lower(x, trained).as_text()
    y, gradients = jax.jit(run)(x, trained)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradients, (x, trained))
    # The definition rounds the weights to the dtype of x, and sums in float32.
    left, right, d = doubles(x, matrix.astype(dtype), d_y)
    assert_within(y, left @ right, 2**-19)
    expected = d @ right.T, d.T @ left if transposed else left.T @ d
    for got, want in zip(jax.tree.leaves(gradients), expected, strict=False):
        assert_within(got, want, 2**-19 if got.dtype == jnp.float32 else 2**-8)


@pytest.mark.parametrize("kind", ["bfloat16", 4])
def test_matrices_that_share_an_input_are_one_call(kind):
    weights, matrices = zip(*(stored(kind, outputs=n) for n in (OUTPUTS, 7, 64)), strict=True)
    x = randomised(jnp.zeros(INPUTS))

    def run(x):
        return affines(x, [(each, None) for each in weights])

    assert kernel_calls(run, x) == 1
    assert_close(run(x), [np.matmul(*doubles(x, matrix)) for matrix in matrices])
    # Only one of the three results has a cotangent.
    assert_close(jax.grad(lambda x: run(x)[1].sum())(x), doubles(matrices[1])[0].sum(axis=1))
    # A user's vmap adds more rows than the kernel streams.
    assert_close(jax.vmap(run)(jnp.tile(x, (40, 1)))[0][-1], run(x)[0])


@pytest.mark.parametrize("rows", [1, 40])
def test_nan_in_a_scale_or_a_row_stays_in_its_column_or_row(rows, always_packing):
    matrix = randomised(jnp.zeros((INPUTS, OUTPUTS))).at[INPUTS - 1, 5].set(jnp.inf)
    x = jnp.ones((rows + 1, INPUTS)).at[rows, 0].set(jnp.nan)
    expected = np.zeros((rows + 1, OUTPUTS), bool)
    expected[rows] = expected[:, 5] = True
    np.testing.assert_array_equal(jnp.isnan(matmul(x, quantize_matrix(matrix, 4, 0))), expected)


def test_groups_along_the_outputs_go_to_the_definition():
    weights, matrix = stored(8)
    x = randomised(jnp.zeros(OUTPUTS))
    ((_, choice),) = sk.which_kernels(matmul, x, weights, transposed=True)
    assert "groups lie along the inputs" in choice.declined["native"]
    assert_close(matmul(x, weights, transposed=True), np.matmul(*doubles(matrix, x)))


@pytest.mark.parametrize(
    ("instructions", "dtype", "outputs", "kernel"),
    [
        ("avx512bf16", "bfloat16", 256, "native"),
        ("avx512bf16", "float32", 256, "xla"),
        ("avx2", "bfloat16", 256, "native"),
        ("avx2", "bfloat16", 16, "xla"),
        ("portable", "bfloat16", 256, "xla"),
    ],
)
def test_many_rows_go_to_the_kernel_only_where_it_is_faster(
    instructions, dtype, outputs, kernel, monkeypatch
):
    monkeypatch.setattr(type(native.LIBRARY), "chosen", lambda self: instructions)
    monkeypatch.setattr(type(native.LIBRARY), "unavailable", lambda self: None)
    call = Call(jnp.ones((99, 1024), dtype), jnp.ones((1024, outputs)), Options(False, dtype))
    assert BACKENDS.choose("auto", call).kernel == kernel
