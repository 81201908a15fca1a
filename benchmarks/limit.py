"""The most arithmetic that the device can do in a second, which a share of the limit is of."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks.setting import attempt, on_cpu, size
from seqkit.kernels.native import cores

HERE = Path(__file__).parent


def flops() -> tuple[str, float]:
    """What the limit is, and its rate. A CPU's own peak needs a C++ compiler."""
    if peak := on_cpu() and attempt("The cores' peak", _peak):
        return "The cores' float32 multiply-adds peak", peak
    n = 2048 if on_cpu() else size(8192, 64)
    matrix, product = jax.device_put(np.ones((n, n), np.float32)), jax.jit(jax.numpy.matmul)

    def multiply() -> float:
        product(matrix, matrix).block_until_ready()
        return 2 * n**3

    return "A large product runs", _best_rate(multiply)


def _peak() -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-std=c++17",
            "-O2",
            "-march=native",
            "-shared",
            "-fPIC",
            f"-I{HERE.parent}/native",
        ]
        command = [
            os.environ.get("CXX", "c++"),
            *flags,
            HERE / "peak.cc",
            "-o",
            f"{folder}/peak.so",
        ]
        subprocess.run(command, check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").MultiplyAdds
    loop.restype = ctypes.c_double

    def on_one_core(_: int) -> float:
        return loop(
            ctypes.c_long(50_000_000), ctypes.c_float(0.5), ctypes.pointer(ctypes.c_float())
        )

    with ThreadPoolExecutor(cores()) as pool:
        return _best_rate(lambda: sum(pool.map(on_one_core, range(cores()))))


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(10):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
