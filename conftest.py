"""Settings for the tests and the doctests."""

import collections
import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit._base.publishing import DEFINED_IN
from seqkit.kernels.library import INSTRUCTION_SETS
from seqkit.rnn.backends.native.passes import LIBRARY
from tests import sampling
from tests.helpers import flax_nnx, has_native

collect_ignore = ["seqkit/interop/adapter.py"]  # It imports nnx, and its doctest is to_nnx's.

# doctest skips a class whose __module__ is not the module being searched, as is so for every public
# class. Naming each in its own file's __test__ keeps its examples, and those of its methods.
collect_ignore += ["seqkit/__init__.py", "seqkit/recipes/__init__.py"]
importlib.import_module("seqkit.recipes")
for kind, module in DEFINED_IN.items():
    vars(sys.modules[module]).setdefault("__test__", {})[kind.__name__] = kind

# Tracing creates millions of objects, which the garbage collector's defaults would scan too often.
gc.set_threshold(100_000, 50, 100)
os.environ["KERAS_BACKEND"] = "numpy"
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Modules, workers, child processes and later runs all compile many of the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / "build/compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# The tests are nearly all compilation of small programs, which these settings halve. `make test`
# asks for them outside the numerical core. Otherwise XLA makes the programs that users get.
if os.environ.get("SEQKIT_QUICK_COMPILE"):
    jax.config.update("jax_disable_most_optimizations", True)
    flags = [os.getenv("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []
    os.environ["XLA_FLAGS"] = " ".join(flags)


def pytest_configure(config):
    if config.option.markexpr == "gpu_check":
        # Each block of an interpreted kernel holds one of XLA's threads while it waits for others.
        os.environ.setdefault("PJRT_NPROC", "64")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen, seen_exhaustive = collections.Counter(), collections.Counter()
    for item in items:
        if variants := item.get_closest_marker("variants"):
            seen[item.function] += 1
            if seen[item.function] > variants.args[0]:
                item.add_marker("exhaustive")
        if item.get_closest_marker("exhaustive"):
            if sampling.is_left_out(item.originalname, seen_exhaustive[item.function]):
                item.add_marker("release")
            seen_exhaustive[item.function] += 1
        if "instruction_set" in getattr(item, "fixturenames", ()):
            item.add_marker("any_compiler")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace, request):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, sk=sk)
    examples = request.node.dtest.examples if isinstance(request.node, pytest.DoctestItem) else ()
    if any("nnx" in example.source for example in examples):
        flax_nnx()


@pytest.fixture
def with_optax():
    """Optax mixes integers with floats, which strict promotion forbids."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def native_kernels():
    """CI sets SEQKIT_EXPECT_NATIVE, so that a build that was left out cannot pass as a skip."""
    if refusal := LIBRARY.unavailable():
        assert not os.environ.get("SEQKIT_EXPECT_NATIVE"), refusal
        pytest.skip(f"the native kernel {refusal.problem}")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch, native_kernels):
    if request.param not in LIBRARY.runnable():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("SEQKIT_ISA", request.param)
    return request.param


@pytest.fixture(params=["native", "xla"])
def either_path(request):
    """Runs a test with the native kernels, and again with plain JAX alone."""
    if request.param == "native" and not has_native():
        pytest.skip("the native kernels were not built")
    with sk.without_kernels() if request.param == "xla" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
