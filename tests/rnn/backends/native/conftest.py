import pytest


@pytest.fixture(autouse=True)
def _everywhere(native_kernels):
    pass
