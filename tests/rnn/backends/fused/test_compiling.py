"""The kernels through the real compiler, for an H100 that need not be there."""

import itertools
import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import seqkit as sk
from benchmarks import gpu_check
from seqkit.rnn.backends import fused
from tests.rnn.backends.fused import comparison
from tests.rnn.backends.fused.comparison import Case

pytestmark = [pytest.mark.gpu_check, pytest.mark.usefixtures("with_optax")]

SHAPES = itertools.product(("lstm", "gru"), fused.HIDDEN_SIZES, fused.DTYPES)
# With states, a kernel has the most streams, and so needs the most registers and shared memory.
CASES = [Case(*shape, "done", rows=20, time=50) for shape in SHAPES]
CASES += [Case("lstm", size, "bfloat16", "reverse", False) for size in fused.HIDDEN_SIZES]
CASES += [Case("replacing_gru", 256, "bfloat16", states=False), Case("gru", 128, "float16", time=1)]


@pytest.fixture
def reports(tmp_path, monkeypatch):
    """Has Mosaic write what ptxas says of each kernel, and how much shared memory it takes."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    jax.clear_caches()
    return tmp_path


def compiled(function, point):
    there = NamedSharding(gpu_check.h100().mesh, PartitionSpec())
    specs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there), point)
    return jax.jit(function).lower(*specs).compile().as_text()


def assert_kernels_and_no_loop(program, count):
    assert len(re.findall(r'custom_call_target="mosaic_gpu', program)) == count
    assert " while(" not in program


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_shape_fits_with_no_spill_and_leaves_no_loop(case, reports):
    point, x, options = comparison.arguments(case)
    assert_kernels_and_no_loop(compiled(comparison.gradient("fused", x, options), point), 2)
    said = "".join(path.read_text() for path in sorted(reports.glob("*.ptxas")))
    assert re.findall(r"(\d+) bytes spill (?:stores|loads)", said) == ["0"] * 4
    assert "Performance Loss" not in said  # As when it has to run the products one by one.
    resources = "".join(path.read_text() for path in sorted(reports.glob("*.resources.txt")))
    shared = list(map(int, re.findall(r"smem_scratch_bytes=(\d+)", resources)))
    assert len(shared) == 2
    assert max(shared) <= gpu_check.H100["shared_memory_per_block_optin"]
    print(case, "registers:", re.findall(r"Used (\d+) registers", said), "shared memory:", shared)


def test_under_vmap_and_a_checked_shard_map():
    (cell, values, initial), x, options = comparison.arguments(Case("lstm", 256, "bfloat16"))
    whole, split = PartitionSpec(), PartitionSpec("data")

    @jax.shard_map(mesh=gpu_check.h100().mesh, in_specs=(whole, split), out_specs=whole)
    def mapped(cell, values):
        gradient = jax.vmap(comparison.gradient("fused", x, options), (None, 0, None))
        return gradient(cell, values, initial)[0][0]

    assert_kernels_and_no_loop(compiled(mapped, (cell, jax.numpy.stack([values] * 2))), 2)


def test_the_recipes_whole_training_step():
    program, _ = gpu_check.compile_step(gpu_check.h100(), sk.LSTM, {}, "bfloat16", kernel="fused")
    assert_kernels_and_no_loop(program, 2)


def test_the_recipes_deterministic_option_takes_the_atomics_out_of_an_embeddings_gradient():
    def gradient(table, ids):
        return jax.grad(lambda t: (sk.lookup(t, ids).values ** 2).sum())(table), None

    def atomics(deterministic):
        devices = gpu_check.h100(deterministic)
        table = jax.ShapeDtypeStruct((100, 8), "float32", sharding=devices.whole)
        ids = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((1, *a.shape), a.dtype, sharding=devices.split),
            sk.pack([[1, 1, 2] * 99]),
        )
        program = devices.compile(gradient).lower(table, ids).compile().as_text()
        scatters = [line for line in program.splitlines() if " scatter(" in line]
        return sum("unique_indices=true" not in line for line in scatters)

    assert atomics(False) > 0
    assert atomics(True) == 0


def test_both_directions_of_a_layer_are_one_kernel():
    rnn = sk.StackedRNN.init(jax.random.key(0), 8, 128, direction="bidirectional")
    x = sk.Ragged.from_padded(jax.numpy.ones((16, 9, 8), "bfloat16"))
    total = jax.grad(lambda rnn, x: rnn(x, kernel="fused")[1].values.sum(dtype="float32"))
    with jax.sharding.use_abstract_mesh(gpu_check.h100().mesh.abstract_mesh):
        assert_kernels_and_no_loop(compiled(total, (rnn, x)), 2)


def test_a_cluster_orders_its_memory_between_each_store_and_the_fetch(reports, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    point, x, options = comparison.arguments(Case("gru", 256, "float16", states=False))
    compiled(lambda *point: comparison.loss("fused", x, options, *point)[1], point)
    (ptx,) = reports.glob("*.ptx")
    names = r"cp\.async\.bulk\.wait_group |fence\.proxy\.async\.global|barrier\.cluster\.\w+\.\w+"
    found = re.findall(rf"{names}|shared::cluster\.global", ptx.read_text())
    stored, fetch = "cp.async.bulk.wait_group ", "shared::cluster.global"
    proxy = "fence.proxy.async.global"
    barrier = "barrier.cluster.arrive.release", "barrier.cluster.wait.acquire"
    assert tuple(found[found.index(stored) :][:6]) == (stored, proxy, *barrier, proxy, fetch)
