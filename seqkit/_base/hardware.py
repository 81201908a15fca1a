"""Which kind of device a program is for, and the compiler options that suit it."""

import os
import re

import jax

from seqkit._base import checks


def on_cpu() -> bool:
    """Whether the current mesh, else the default device, else the default backend is a CPU."""
    if (device := jax.sharding.get_abstract_mesh().abstract_device) is not None:
        return device.device_kind == "cpu"
    default = jax.default_device.value
    return (getattr(default, "platform", default) or jax.default_backend()) == "cpu"


def compiler_options(platform: str | None = None) -> dict[str, str | int]:
    """Compiler options for the outermost ``jax.jit`` around a recurrent model.

    On a GPU they capture whole loops in CUDA graphs, where XLA by default launches a graph for each
    iteration. JAX accepts options only on the outermost ``jit``, so seqkit cannot set them for you.
    Any option that you have set in ``XLA_FLAGS`` is left out, so that your value applies.

    Args:
        platform: "cpu", "gpu" or "tpu". By default, that of the default backend.

    Examples:
        >>> step = jax.jit(lambda x: sk.pool(x, "sum"), compiler_options=sk.compiler_options())
        >>> step(sk.pack([[1, 2]])).tolist()
        [3]
    """
    platform = platform or jax.default_backend()
    checks.choice("platform", platform, ("cpu", "gpu", "tpu"))
    if platform != "gpu":
        return {}
    commands = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    options: dict[str, str | int] = {
        "xla_gpu_enable_command_buffer": commands,
        "xla_gpu_command_buffer_unroll_loops": True,
        "xla_gpu_graph_min_graph_size": 1,
    }
    already_set = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in already_set}
