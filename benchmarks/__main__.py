"""Measures seqkit beside its peers on the device that is present."""

import argparse
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path

# JAX would otherwise take most of a GPU's memory before PyTorch gets any.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import (
    attention,
    cases,
    cells,
    classes,
    data,
    embeddings,
    generation,
    gpu_cases,
    layers,
    limit,
    lora,
    measure,
    parts,
    pretrained,
    recurrences,
    report,
    setting,
    speech,
    tokens,
    translation,
    weights,
)
from benchmarks.reviews import reviews
from seqkit.recipes.training.heap import keep_heap

# The fused kernel comes last, so that a fault in it can cost no other result.
SUITES = {
    suite.__name__: suite
    for suite in (
        *(cases.imdb, cases.imdb_variants, cases.equal, cases.wide, cases.alone, cases.layouts),
        *(cases.half, cases.paddle, cases.rows, parts.pooling, parts.nce, parts.directions),
        *(parts.shrink, parts.remat, parts.parallel, parts.scaling),
        *(cells.own_cells, cells.own_cells_scan),
        *(recurrences.attention_decoder, recurrences.linear_recurrence),
        *(speech.ctc, speech.ctc_scaling, speech.ctc_search, speech.strides),
        *(attention.linear, attention.linear_imdb, attention.linear_scaling),
        *(attention.attention, attention.decoding, tokens.one_token, tokens.short_chunk),
        *(
            layers.whole_layers,
            layers.cache,
            layers.late_tokens,
            layers.stack_scaling,
            layers.depth,
        ),
        *(data.stream, data.table, classes.sparse, classes.softmax),
        translation.translation,
        *(weights.mixed_precision, cases.fused),
    )
}

# These need transformers, a GPU or much memory, take long, and run only if they are named.
LARGE = {
    suite.__name__: suite
    for suite in (
        pretrained.pretrained_generation,
        pretrained.pretrained_training,
        weights.weight_formats,
        lora.lora,
        generation.generation,
        embeddings.embeddings,
        gpu_cases.gpu_operations,
    )
}


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES | LARGE, default=list(SUITES))
    parser.add_argument("--imdb", type=Path, help="take lengths from this training set, not a fit")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side (default: 5)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="default: runs/bench")
    parser.add_argument(
        "--default-heap", action="store_true", help="leave glibc's allocator as it is"
    )
    parser.add_argument("--append", action="store_true", help="add to the results in --out")
    parser.add_argument(
        "--no-tf32", action="store_true", help="multiply float32 fully, on all sides"
    )
    arguments = parser.parse_args()
    if not arguments.default_heap:
        keep_heap()
    jax.config.update("jax_num_cpu_devices", cases.DEVICES)
    if arguments.no_tf32:
        jax.config.update("jax_default_matmul_precision", "float32")
    arguments.out.mkdir(parents=True, exist_ok=True)

    texts, path = reviews(arguments.imdb), arguments.out / "results.json"
    if arguments.append and path.exists():
        results = json.loads(path.read_text())
    else:
        what, flops = limit.flops()
        results = {
            "hardware": hardware(),
            "lengths": "IMDB" if arguments.imdb else "a fit to IMDB",
            "kept_heap": not arguments.default_heap,
            "tf32": setting.uses_tf32() and jax.default_backend() == "gpu",
            "toy_sizes": setting.REHEARSING,
            "limit": what,
            "limit_gflops": flops / 1e9,
            **{"versions": {}, "left_out": {}, "records": []},
        }
    print(report.table({**results, "records": []}), end="", flush=True)
    for suite in arguments.only:
        # One suite needs the reviews' own words, and not only their lengths.
        for case in (SUITES | LARGE)[suite](arguments.imdb if suite == "embeddings" else texts):
            records = measure.measure(case, arguments.rounds, 1e9 * results["limit_gflops"])
            print(report.table_rows(records), flush=True)
            results["records"] += records
            results["left_out"] |= setting.missing
            loaded = {
                "jax",
                "flax",
                "llama_cpp",
                "onnxruntime",
                "torch",
                "transformers",
            } & sys.modules.keys()
            results["versions"] |= {name: sys.modules[name].__version__ for name in loaded}
            # The process may be killed at any moment, and must not leave half of the results.
            path.with_suffix(".new").write_text(json.dumps(results, indent=1) + "\n")
            path.with_suffix(".new").replace(path)
            (arguments.out / "table.md").write_text(report.table(results))
    if results["records"] and importlib.util.find_spec("matplotlib"):
        report.draw(results["records"], results["hardware"], arguments.out / "chart.png")
        classes.draw(results["records"], results["hardware"], arguments.out / "classes.png")
    print(f"Wrote {arguments.out}.")
    # A peer may be absent, but a side that fails or disagrees is a fault.
    optional = {
        "flax",
        "grain",
        "llama_cpp",
        "onnxruntime",
        "pandas",
        "pyctcdecode",
        "torch",
        "transformers",
        "The cores' peak",
    }
    if failed := setting.missing.keys() - optional:
        sys.exit(f"These sides are left out: {'; '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
