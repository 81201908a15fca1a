import os

import jax
import pytest

from seqkit.kernels.library import INSTRUCTION_SETS
from seqkit.rnn.backends.native.passes import LIBRARY


@pytest.fixture(autouse=True)
def _built_and_on_a_cpu():
    """CI sets SEQKIT_EXPECT_NATIVE, so that a build that was left out cannot pass as a skip."""
    if refusal := LIBRARY.unavailable():
        assert not os.environ.get("SEQKIT_EXPECT_NATIVE"), refusal
        pytest.skip(f"the native kernel {refusal.problem}")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if request.param not in LIBRARY.runnable():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("SEQKIT_ISA", request.param)
    return request.param
