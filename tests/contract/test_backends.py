"""No back end leaves the contract, or joins it, unnoticed."""

import jax
import pytest

import seqkit as sk
from seqkit.kernels.choice import Unsupported
from seqkit.rnn.backends import BACKENDS
from tests.contract.operations import LAYERS, OPERATIONS, WITH_KERNELS, recurrent
from tests.contract.test_promises import batch, sequences
from tests.helpers import has_native

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kernel", BACKENDS.names)
@pytest.mark.parametrize("name", LAYERS)
def test_a_back_end_takes_just_the_calls_that_it_is_listed_for(name, kernel):
    cell, options, listed = LAYERS[name]
    run, _, params = recurrent(cell, kernel=kernel, **options)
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
        run, _, params = OPERATIONS[name]
        choices = sk.which_kernels(run, params, batch(sequences()))
        return [operation for operation, choice in choices if choice.kernel == "native"]

    assert (native(name), native(f"{name}_xla")) == (WITH_KERNELS[name], [])
