import os
import shutil

import pytest


@pytest.fixture(scope="session")
def compiler():
    found = shutil.which(os.environ.get("CXX", "c++"))
    if not found or not shutil.which("cmake"):
        assert not os.environ.get("SEQKIT_EXPECT_NATIVE"), "CI needs a C++ compiler and CMake"
        pytest.skip("it needs a C++ compiler and CMake")
    return found
