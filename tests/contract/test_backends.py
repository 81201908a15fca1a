"""No back end leaves the contract, or joins it, unnoticed."""

import jax
import pytest

import seqkit as sk
from seqkit.kernels.choice import Unsupported
from seqkit.rnn.backends import BACKENDS
from tests.contract.entries import OPERATIONS, VARIANTS
from tests.contract.operations import LAYERS, WITH_KERNELS, recurrent
from tests.contract.pretending import patched
from tests.contract.test_promises import batch, sequences
from tests.helpers import has_native


def back_ends(name):
    """Pairs of an operation and the back end that runs it, for one entry of the suite."""
    run, _, params, patches = OPERATIONS[name]
    with patched(patches):
        choices = sk.which_kernels(run, params, batch(sequences()))
    return [(operation, choice.kernel) for operation, choice in choices]


@pytest.mark.parametrize("kernel", BACKENDS.names)
@pytest.mark.parametrize("name", LAYERS)
def test_a_back_end_takes_just_the_calls_that_it_is_listed_for(name, kernel):
    cell, options, listed = LAYERS[name]
    run, _, params, _ = recurrent(cell, kernel=kernel, **options)
    try:
        jax.jit(run).lower(params, batch(sequences()))
        taken = True
    except Unsupported:
        taken = False
    assert taken == (kernel in listed and (kernel != "native" or has_native()))


@pytest.mark.skipif(not has_native(), reason="the native kernels were not built")
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_an_operation_is_in_the_suite_with_its_kernels_and_without(name):
    def native(name):
        return [operation for operation, kernel in back_ends(name) if kernel == "native"]

    assert (native(name), native(f"{name}_xla")) == (WITH_KERNELS[name], [])


@pytest.mark.parametrize(
    ("name", "operation", "kernel"),
    [
        ("mamba_accelerator", "selective_scan", "accelerator"),
        ("attend_window_cudnn", "attend", "cudnn"),
    ],
)
def test_a_cpu_that_pretends_to_be_an_accelerator_takes_that_back_end(name, operation, kernel):
    assert (operation, kernel) in back_ends(name)


@pytest.mark.exhaustive
@pytest.mark.skipif(not has_native(), reason="the native kernels were not built")
def test_no_back_end_is_reached_only_by_variants():
    """Otherwise CI would check only the values and gradients of that back end."""
    implementations = set(VARIANTS.values())
    assert not implementations & set(VARIANTS)
    covered = {pair for name in implementations for pair in back_ends(name)}
    assert not {
        (name, pair) for name in VARIANTS for pair in back_ends(name) if pair not in covered
    }
