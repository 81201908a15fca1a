"""Compiles large operations for an H100, with no GPU present, and checks their counts.

It fails if a program launches more kernels, moves more bytes or needs more temporary memory than
its limit, or if too few of its matmul FLOPs are in bfloat16. Run it with ``make gpu-check``.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import seqkit as sk
from benchmarks import gpu_cases, hlo
from benchmarks.gpu_cases import BF16, CLASSES, HEADS, WIDTH, Layout, Work
from benchmarks.gpu_check import lowered_for_h100

# These change only the machine code, which is never run, and shorten the compilation.
QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
ONE_ROW, SHORT_ROWS = Layout(1, 32_768, 1), Layout(256, 128, 1024)


class Check(NamedTuple):
    """A program and its limits. ``iterations`` and ``branch`` are as for ``hlo.count``."""

    lower: Callable[[], jax.stages.Lowered]
    launches: float = math.inf
    gigabytes: float = math.inf
    temporary_gibibytes: float = math.inf
    half_precision_share: float = 0
    round_trips: float = 0
    iterations: int = 1
    branch: int = -1


def training(
    build: Callable[..., Work], layout: Layout | None = None, **options: object
) -> Callable[[], jax.stages.Lowered]:
    def lower() -> jax.stages.Lowered:
        work = build(layout or Layout(), **options)
        return lowered_for_h100(work.training_step, work.batch, work.arrays, work.result_type())

    return lower


def decoding() -> jax.stages.Lowered:
    """One step of 4 blocks, for 32 sequences whose KV caches have a capacity of 4,096."""

    def init(key: jax.Array) -> sk.CausalLM:
        layers = (
            sk.Attention.init(key, WIDTH, heads=HEADS, dtype=BF16),
            sk.MLP.init(key, WIDTH, 4 * WIDTH, dtype=BF16),
        )
        block = [sk.Residual([sk.RMSNorm.init(WIDTH, dtype=BF16), layer]) for layer in layers]
        return sk.CausalLM(jnp.zeros((CLASSES, WIDTH), BF16), sk.Sequential(block * 4))

    model = jax.eval_shape(init, jax.random.key(0))
    state = jax.eval_shape(lambda model: model.zero_state(32, max_length=4096), model)
    step = jax.vmap(sk.CausalLM.step, (None, 0, 0))
    return lowered_for_h100(step, model, state, gpu_cases.Type((32,), jnp.int32), donate=(1,))


# Attention's trip count depends on the lengths. It is the median over random layouts.
attention = functools.partial(Check, half_precision_share=0.95, round_trips=math.inf)
CHECKS = {
    "attend_cudnn": Check(training(gpu_cases.attend, kernel="cudnn"), 60),
    "attend": attention(training(gpu_cases.attend), 415, 30, 1.5, iterations=10),
    "mamba2": Check(training(gpu_cases.mamba2), 400, 20, 2.5, 0.9),
    "delta_rule": Check(training(gpu_cases.delta_rule), 2000, 45, 3.5, 0.8),
    "mamba": Check(training(gpu_cases.mamba), 3500, 130, 8),
    "softmax_loss": Check(training(gpu_cases.softmax_loss), 350, 60, 1.7, 0.95),
    "ctc_loss": Check(training(gpu_cases.ctc_loss), 4500, 8, 1),
    "crf_loss": Check(training(gpu_cases.crf_loss), 500, 8, 1),
    "crf_loss_300_tags": Check(training(gpu_cases.crf_loss, tags=300), 80_000, 200, 3),
    "decoding_128_filled": Check(decoding, 80, 0.5, round_trips=4, branch=0),
    "decoding_4096_filled": Check(decoding, 80, 2.7, round_trips=4),
    "attend_one_row": attention(training(gpu_cases.attend, ONE_ROW), 8500, 650, iterations=214),
    "mamba2_one_row": Check(training(gpu_cases.mamba2, ONE_ROW), 3000, 21, 3, 0.9),
    "mamba2_short_sequences": Check(
        training(gpu_cases.mamba2, Layout(sequences=1024)), 3000, 100, 12
    ),
    "delta_rule_by_channel": Check(training(gpu_cases.delta_rule, by_channel=True), 2200, 72, 6),
    "ctc_loss_one_row": Check(training(gpu_cases.ctc_loss, ONE_ROW), 20_000, 8, 1),
    "crf_loss_short_rows": Check(training(gpu_cases.crf_loss, SHORT_ROWS), 500, 8, 1),
    "hybrid_model": attention(training(gpu_cases.hybrid_model), 8500, 1200, 85, iterations=10),
}
SHORT = ["attend_cudnn", "mamba2", "softmax_loss", "crf_loss_300_tags"]


def passes(name: str, check: Check) -> bool:
    program = check.lower().compile(QUICK)
    counts = hlo.count(program.as_text(), check.iterations, check.branch)
    measured = {
        "launches": counts.launches,
        "gigabytes": counts.bytes / 1e9,
        "temporary_gibibytes": program.memory_analysis().temp_size_in_bytes / 2**30,
        "round_trips": counts.round_trips,
    }
    faults = [key for key, value in measured.items() if value > getattr(check, key)]
    share = counts.half_precision_flops / counts.flops if counts.flops else math.nan
    if check.half_precision_share and not share >= check.half_precision_share:
        faults.append("half_precision_share")
    figures = ", ".join(f"{key} {round(value, 2):,}" for key, value in measured.items())
    verdict = f"Past the limit on {' and '.join(faults)}" if faults else "OK"
    print(f"{name}: {figures}, half_precision_share {share:.2f}. {verdict}", flush=True)
    jax.clear_caches()
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of: {' '.join(CHECKS)} (default: all)")
    parser.add_argument("--short", action="store_true", help="only the few that CI runs")
    arguments = parser.parse_args()
    names = arguments.cases or (SHORT if arguments.short else CHECKS)
    if unknown := set(names) - CHECKS.keys():
        parser.error(f"unknown cases: {' '.join(sorted(unknown))}")
    failed = [name for name in names if not passes(name, CHECKS[name])]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
