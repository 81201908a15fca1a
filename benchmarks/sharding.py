"""Counts each device's share of a hybrid language model's training step. Nothing here is timed.

``python -m benchmarks.sharding`` runs a small model on 4 CPU devices, and compares it with one.
``--h100`` compiles one of 7 billion parameters for 8 H100s, from shapes alone and with no GPU
present, in the environment of ``make gpu-check``. Either fails if a count passes its limit.
"""

import argparse
import collections
import dataclasses
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh

import seqkit as sk
from benchmarks import hlo
from benchmarks.gpu_check import h100_cards
from benchmarks.gpu_counts import QUICK

AXES = ("data", "model")
ROLES = {"fsdp": "data", "tensor": "model"}
KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}
LIMITS = {
    "error": 2e-5,
    "weights": 0.3,
    "gradients": 0.3,
    "adam": 0.3,
    "flops": 0.35,
    "collectives_in_loops": 0,
}
CARD_BYTES = 80e9
OPTIMIZER = optax.adam(1e-4)


def train(model: sk.CausalLM, opt_state: Any, tokens: sk.Ragged) -> tuple:
    loss, gradients = jax.value_and_grad(lambda m: m.loss(tokens).sum() / tokens.mask.size)(model)
    updates, opt_state = OPTIMIZER.update(gradients, opt_state)
    return optax.apply_updates(model, updates), opt_state, loss, gradients


def blocks(width: int, layers: list[sk.Layer]) -> list[sk.Layer]:
    return [sk.Residual([sk.RMSNorm.init(width), layer]) for layer in layers]


def small_hybrid(key: jax.Array) -> sk.CausalLM:
    """One block of each kind that tensor parallelism divides."""
    keys, width = jax.random.split(key, 5), 128
    layers = [
        sk.Mamba2.init(keys[0], width, head_size=32, state_size=8),
        sk.Attention.init(keys[1], width, heads=8, key_heads=4),
        sk.GatedDeltaNet.init(keys[2], width, heads=4),
        sk.MLP.init(keys[3], width, 4 * width),
    ]
    embedding = 0.1 * jax.random.normal(keys[4], (1024, width))
    return sk.CausalLM(embedding, sk.Sequential(blocks(width, layers)))


def share(tree: Any) -> float:
    """The part of a tree's bytes that one device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(a.addressable_shards[0].data.nbytes for a in leaves) / sum(a.nbytes for a in leaves)


def on_cpus(meshes: list[tuple[int, int]], kinds: list[str]) -> bool:
    jax.config.update("jax_num_cpu_devices", 4)
    rng = np.random.default_rng(0)
    lengths = (256, 100, 150, 200, 0, 50, 90, 160)
    tokens = sk.pack([rng.integers(1024, size=n) for n in lengths], rows=4, time=256)
    shapes = jax.eval_shape(small_hybrid, jax.random.key(0))
    model = jax.tree.map(lambda a: rng.normal(0, 0.1, a.shape).astype(a.dtype), shapes)
    zeros = jax.tree.map(
        lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(OPTIMIZER.init, model)
    )
    arguments = model, zeros, tokens

    def run(*arguments: Any) -> tuple[jax.stages.Compiled, tuple]:
        with sk.without_kernels():  # XLA cannot count the FLOPs inside a native kernel.
            program = jax.jit(train).lower(*arguments).compile(QUICK)
        return program, program(*arguments)

    alone, expected = run(*arguments)
    passed = True
    for shape, kind in ((shape, kind) for shape in meshes for kind in kinds):
        with jax.set_mesh(jax.make_mesh(shape, AXES, (KINDS[kind],) * 2)):
            program, results = run(*sk.shard(arguments, **ROLES))
        pairs = zip(
            *(jax.tree.leaves(jax.device_get(r[2:])) for r in (results, expected)), strict=True
        )
        counts = {
            "error": max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs),
            "weights": share(results[0]),
            "gradients": share(results[3]),
            "adam": share(results[1]),
            "flops": program.cost_analysis()["flops"] / alone.cost_analysis()["flops"],
            "collectives_in_loops": sum(c.loops > 0 for c in hlo.collectives(program.as_text())),
        }
        faults = [name for name, limit in LIMITS.items() if not counts[name] <= limit]
        figures = ", ".join(f"{name} {value:.3g}" for name, value in counts.items())
        verdict = f"Past the limit on {' and '.join(faults)}" if faults else "OK"
        print(f"FSDP {shape[0]} × tensor {shape[1]}, {kind}: {figures}. {verdict}", flush=True)
        passed &= not faults
    return passed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OnCudnn(sk.Attention):
    """By default, cuDNN is picked only where a GPU is present. So this asks for it by name."""

    def __call__(self, x: sk.Ragged, **options: Any) -> tuple[sk.KVCache, sk.Ragged]:
        return super().__call__(x, **options, kernel="cudnn")


def large_hybrid() -> sk.CausalLM:
    """21 Mamba-2 and 7 attention blocks, each with an MLP."""
    key, width = jax.random.key(0), 4096
    mixers = [sk.Mamba2.init(key, width, state_size=128, groups=8)] * 3
    mixers += [OnCudnn.init(key, width, heads=32, key_heads=8)]
    layers = [layer for mixer in mixers for layer in (mixer, sk.MLP.init(key, width, 11_520))]
    group = sk.Sequential(blocks(width, layers), remat=True)
    body = sk.Sequential([sk.Sequential([group] * 7, scan=True), sk.RMSNorm.init(width)])
    return sk.CausalLM(jnp.zeros((131_072, width)), body, compute_dtype="bfloat16")


def on_h100s(meshes: list[tuple[int, int]], kinds: list[str]) -> bool:
    model = jax.eval_shape(large_hybrid)
    tokens = sk.pack([np.zeros(512, np.int32)] * 64, rows=8, time=4096)
    shapes = model, jax.eval_shape(OPTIMIZER.init, model), jax.eval_shape(lambda x: x, tokens)
    print(f"{sum(math.prod(a.shape) for a in jax.tree.leaves(model)) / 1e9:.2f} billion parameters")
    step, passed = jax.jit(lambda *arguments: train(*arguments)[:3], donate_argnums=(0, 1)), True
    for shape, kind in ((shape, kind) for shape in meshes for kind in kinds):
        with jax.set_mesh(Mesh(np.reshape(h100_cards(8), shape), AXES, (KINDS[kind],) * 2)):
            lowered = step.lower(*sk.shard(shapes, **ROLES))
        program = lowered.compile(QUICK)
        memory, text = program.memory_analysis(), program.as_text()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        held -= memory.alias_size_in_bytes
        total, exchanged = held + memory.temp_size_in_bytes, collections.Counter[str]()
        for each in hlo.collectives(text):
            exchanged[each.kind] += each.bytes
        # The only loop that may hold a collective is the one over layers.
        nested = sum(each.loops > 1 for each in hlo.collectives(text))
        fine = total <= CARD_BYTES and not nested and "cudnn" in text
        listed = ", ".join(f"{kind} {size / 1e9:.1f} GB" for kind, size in exchanged.items())
        print(
            f"FSDP {shape[0]} × tensor {shape[1]}, {kind}: {total / 1e9:.1f} GB a card, of which "
            f"weights and Adam {held / 1e9:.1f}. Each step: {listed}. {nested} collectives in "
            f"inner loops. {'OK' if fine else 'Past a limit'}",
            flush=True,
        )
        passed &= fine
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h100", action="store_true", help="compile the large model")
    parser.add_argument("--tensor", type=int, nargs="+", help="sizes of the tensor axis")
    parser.add_argument("--axes", nargs="+", choices=KINDS, help="the kinds of mesh axis")
    arguments = parser.parse_args()
    devices, sizes = (8, [1, 4]) if arguments.h100 else (4, [1, 4, 2])
    meshes = [(devices // size, size) for size in arguments.tensor or sizes]
    kinds = arguments.axes or (["explicit"] if arguments.h100 else list(KINDS))
    return int(not (on_h100s if arguments.h100 else on_cpus)(meshes, kinds))


if __name__ == "__main__":
    sys.exit(main())
