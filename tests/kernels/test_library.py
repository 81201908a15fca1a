"""Without a build that XLA can use, "auto" is the scan, and "native" says what to do."""

import re
import subprocess
import sys

import jax
import pytest

from seqkit.rnn.backends.native.passes import LIBRARY

pytestmark = pytest.mark.core

# It answers as a library would that was built with the headers of another jaxlib.
STUB = """
#include "xla/ffi/api/c_api.h"
extern "C" {
int SeqkitInterface() { return INTERFACE; }
int SeqkitCpuHas(const char*) { return 1; }
XLA_FFI_Error* SeqkitForward(XLA_FFI_CallFrame* frame) {
  auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  asked->metadata->api_version = {sizeof(XLA_FFI_Api_Version), nullptr, XLA_FFI_API_MAJOR, MINOR};
  return nullptr;
}
XLA_FFI_Error* SeqkitBackward(XLA_FFI_CallFrame* frame) { return SeqkitForward(frame); }
}
"""
PROGRAM = """
import sys, numpy as np, seqkit as sk
from seqkit.rnn.backends.native.passes import LIBRARY
sys.modules["seqkit.kernels"].__path__ = [sys.argv[1]]
LIBRARY.unavailable()  # Before JAX has started.
cell, x = sk.GRU(np.ones((1, 24)), np.ones((8, 24)), np.ones(24)), sk.pack([[[1.0]]])
print(sk.which_kernel(cell, x).kernel, sk.dynamic_rnn(cell, x)[0].shape)
print("Declined:", sk.which_kernel(cell, x).declined["native"], file=sys.stderr)
sk.dynamic_rnn(cell, x, kernel="native")
"""


def assert_refused(folder, message):
    done = subprocess.run([sys.executable, "-c", PROGRAM, folder], capture_output=True, text=True)
    assert done.stdout == "scan (1, 8)\n", done.stderr
    assert re.search(f'Unsupported: kernel="native" {message}', done.stderr)
    assert re.search(f"Declined: {message}", done.stderr)


def test_no_build(tmp_path):
    assert_refused(tmp_path, r"was not built.*Install a C\+\+17 compiler")


def test_a_damaged_build(tmp_path):
    (tmp_path / "librnn_portable.so").write_text("cut short")
    assert_refused(tmp_path, "cannot be loaded")


@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("interface", "minor", "message"),
    [
        (0, "XLA_FFI_API_MINOR", "was built from other sources. Install seqkit again"),
        (LIBRARY.interface, 999, "was built for another XLA.*--no-build-isolation"),
        (LIBRARY.interface, 0, "was built for another XLA.*--no-build-isolation"),
    ],
    ids=["other sources", "a newer XLA", "an older XLA"],
)
def test_a_build_for_something_else(interface, minor, message, compiler, tmp_path):
    flags = [f"-DINTERFACE={interface}", f"-DMINOR={minor}", "-I", jax.ffi.include_dir()]
    command = [compiler, *flags, "-shared", "-fPIC", "-xc++", "-", "-o", "librnn_portable.so"]
    subprocess.run(command, input=STUB, text=True, cwd=tmp_path, check=True)
    assert_refused(tmp_path, message)
