"""Compiles the sentiment recipe's training step for an H100, with no GPU present.

It counts the kernels and copies that each recurrent loop launches in a step, and fails if there
are too many, or if the host would have to read a loop's trip count. It counts pooling's kernels
too, and checks the loops and the memory of attention and of the layers. Run it with
``make gpu-check``.
"""

import argparse
import functools
import itertools
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

import seqkit as sk
from benchmarks import attention, layers
from seqkit.recipes import training
from seqkit.recipes.tasks import sentiment
from seqkit.recipes.training.devices import Devices

ROWS, TIME, HIDDEN = 16, 1024, 256
POOLING_KERNELS, STEP_KERNELS = 10, 24
LAYER_FLOATS = 100  # Of temporary memory, for each unit of each slot.

# Each cell, and the most launches that a step may take forward and backward.
CELLS: dict[str, tuple[Any, dict[str, Any], tuple[int, int]]] = {
    "LSTM": (sk.LSTM, {}, (3, 4)),
    "GRU": (sk.GRU, {}, (3, 4)),
    "GRU, reset first": (sk.GRU, {"reset_after": False}, (6, 6)),
}

# The H100 SXM's published figures, under the names that XLA's compiler gives them.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 64 * 1024,
    "registers_per_block_limit": 64 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}


class Loop(NamedTuple):
    backward: bool
    iterations: int | None
    launches: int
    """In one iteration, its condition included."""

    @property
    def per_step(self) -> float:
        return self.launches * (self.iterations or TIME) / TIME


@functools.cache
def h100(deterministic: bool = False) -> Devices:
    return Devices(h100_cards(1), deterministic=deterministic)


def h100_cards(count: int) -> list[Any]:
    """The devices of one host, to compile for."""
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    cudnn = "dnn_version_info { major: 9 minor: 10 }"
    config = f'platform_name: "CUDA" gpu_device_info {{ {figures} }} {cudnn}'
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=shape
    ).devices


def compile_step(
    devices: Devices, cell: Any, cell_options: dict[str, Any], dtype: str, kernel: Any = "scan"
) -> tuple[str, str]:
    """Reiterations the compiled program, and XLA's list of what it launches."""
    options = sentiment.Options(
        emb_dim=HIDDEN, hidden_dim=HIDDEN, stacked_num=1, dtype=dtype, kernel=kernel
    )
    key, optimizer = jax.random.PRNGKey(0), training.adam(1e-3, 100)
    params = sentiment.init(key, 1000, 2, options)
    params["rnn"] = sk.StackedRNN.init(key, HIDDEN, HIDDEN, cell=cell, **cell_options)
    batch = next(sk.batches([(np.zeros(9, np.int32), 0)] * 64, rows=ROWS, time=TIME, num_shards=1))
    loss = functools.partial(sentiment.loss, options)
    step = training.training_step(training.Task(loss, loss, sk.batches, ""), optimizer, devices)

    def placed(tree: Any, sharding: Any) -> Any:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
        )

    state = placed((params, optimizer.init(params), key), devices.whole)
    return _compiled(step.lower(state, placed((None, batch), devices.split)))


def _compiled(lowered: jax.stages.Lowered) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        program = lowered.compile({"xla_dump_to": folder})
        # XLA does not always dump a listing after its passes. That one comes last by name.
        listing = max(Path(folder).glob("*thunk_sequence*.txt"))
        return program.as_text(), listing.read_text()


def loops(program: str, listing: str) -> list[Loop]:
    """Pairs the program's loops with the listing's, which come in the same order."""
    headers = [line for line in program.splitlines() if " while(" in line]
    lines = listing.splitlines()
    starts = [i for i, line in enumerate(lines) if re.search(r"\d+: kWhile", line)]
    found = []
    for header, start in zip(headers, starts, strict=True):
        thunks = (line for line in lines[start + 1 :] if re.match(r"\s*\d+: k", line))
        inside = itertools.takewhile(
            lambda line, at=lines[start]: _indent(line) > _indent(at), thunks
        )
        iterations = re.search(r'"known_trip_count":\{"n":"(\d+)"', header)
        launches = sum("kCommandBuffer" not in line for line in inside)
        found.append(Loop("transpose(" in header, iterations and int(iterations[1]), launches))
    return found


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def pooling_kernels(mode: Any) -> int:
    """The kernels of pooling a batch of the recipe's size."""
    ids = np.zeros((ROWS, TIME), np.int32)
    x = sk.Ragged(np.zeros((ROWS, TIME, HIDDEN), np.float32), ids - 1, np.ones(128, bool))
    listing = _compiled(lowered_for_h100(lambda x: sk.pool(x, mode), x))[1]
    return len(re.findall(r"\d+: k(?!CommandBuffer)", listing))


def lowered_for_h100(
    function: Any, *arguments: Any, donate: tuple[int, ...] = ()
) -> jax.stages.Lowered:
    there = h100().whole
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there), arguments
    )
    with jax.sharding.use_abstract_mesh(h100().mesh.abstract_mesh):
        return jax.jit(function, donate_argnums=donate).lower(*types)


def attention_is_sound() -> bool:
    """Linear attention's loops must be short and of known length, and attention's memory small."""
    x = sk.Ragged(np.zeros((ROWS, TIME)), np.full((ROWS, TIME), -1), np.ones(128, bool))
    sound = True
    for name, form in attention.FORMS.items():
        gradient = attention.gradient_of(attention.chunked)
        found = loops(*_compiled(lowered_for_h100(gradient, attention.steps_for(x, *form), x)))
        iterations = [loop.iterations for loop in found]
        sound &= (fine := len(iterations) == 2 and all(n and n <= TIME // 16 for n in iterations))
        print(f"Linear attention, {name}: trip counts {iterations}. {'OK' if fine else 'Too many'}")
    gradient = attention.gradient_of(attention.self_attention)
    x = sk.Ragged.from_offsets(np.zeros(6144, np.float32), np.arange(0, 6145, 128))
    program = lowered_for_h100(gradient, np.zeros((3, 1, 6144, 4, 32), np.float32), x).compile()
    mebibytes = program.memory_analysis().temp_size_in_bytes / 2**20
    print(f"Attention: {mebibytes:.0f} MiB. {'OK' if mebibytes < 200 else 'Over 200'}")
    return sound and mebibytes < 200


def layers_are_sound() -> bool:
    """Each must train in memory that follows the slots, and take one token with no loop."""
    x = sk.Ragged(np.zeros((ROWS, TIME)), np.full((ROWS, TIME), -1), np.ones(128, bool))
    values, sound = np.zeros((ROWS, TIME, HIDDEN), np.float32), True
    for name, layer in layers.one_of_each(HIDDEN).items():
        program = lowered_for_h100(layers.layer_gradient, layer, values, x).compile()
        floats = program.memory_analysis().temp_size_in_bytes / values.nbytes
        step = jax.vmap(type(layer).step, (None, 0, 0))
        state = layer.zero_state(ROWS, max_length=TIME)
        text, listing = _compiled(lowered_for_h100(step, layer, state, values[:, 0]))
        kernels = len(re.findall(r"\d+: k(?!CommandBuffer)", listing))
        fine = floats < LAYER_FLOATS and kernels <= STEP_KERNELS and not loops(text, listing)
        print(
            f"{name}: {floats:.0f} floats a unit to train, and {kernels} kernels a token. "
            f"{'OK' if fine else 'Too many'}"
        )
        sound &= fine
    return sound


def faults(found: list[Loop], limits: tuple[int, int]) -> list[str]:
    if any(loop.iterations is None for loop in found):
        return ["a loop's trip count is data"]
    if [loop.backward for loop in found] != [False, True]:
        return [f"expected one forward loop and one backward loop, but found {found}"]
    steps = zip(("forward", "backward"), found, limits, strict=True)
    return [f"over {limit} {way}" for way, loop, limit in steps if loop.per_step > limit]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--no-attention", action="store_true")
    arguments, devices = parser.parse_args(), h100()
    kernels = {mode: pooling_kernels(mode) for mode in ("sum", "mean", "max")}
    failed = max(kernels.values()) > POOLING_KERNELS
    print(f"Pooling: {kernels} kernels. {f'Over {POOLING_KERNELS}' if failed else 'OK'}")
    for dtype, name in itertools.product(arguments.dtype, arguments.cells):
        cell, options, limits = CELLS[name]
        found = loops(*compile_step(devices, cell, options, dtype))
        problems = faults(found, limits)
        counts = " + ".join(f"{loop.per_step:.2f}" for loop in found)
        print(
            f"{name}, {dtype}: {counts} launches a step. {'; '.join(problems) or 'OK'}", flush=True
        )
        failed |= bool(problems)
    return int(
        failed | (not arguments.no_attention and not attention_is_sound() & layers_are_sound())
    )


if __name__ == "__main__":
    sys.exit(main())
