"""``kernel="fused"``: a persistent kernel for a standard LSTM or GRU on a Hopper GPU."""

import jax
import jax.extend
from jax.interpreters import mlir

from seqkit.kernels import wrapper
from seqkit.kernels.choice import Refusal
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.fused import layer
from seqkit.rnn.backends.standard import run_kernel, why_not_standard

HIDDEN_SIZES = (64, 128, 256, 512)
DTYPES = ("bfloat16", "float16")

# Mosaic GPU's interface is not stable, so each new JAX series is allowed only once it is tested.
_OLDEST_JAX, _UNCHECKED_JAX = (0, 11, 2), (0, 13)


def declines(call: Call) -> Refusal | None:
    if not call.options.forced:
        return Refusal("has not yet run on a GPU, so it must be asked for")
    if refusal := why_not_standard(call):
        return refusal
    cell, dtype = call.cell, call.x.values.dtype.name
    if not getattr(cell, "reset_after", True):
        return Refusal("needs reset_after=True, but the cell has False")
    if dtype not in DTYPES:
        return Refusal(f"needs {' or '.join(DTYPES)}, but x has {dtype}", "Cast the inputs")
    if cell.hidden_size not in HIDDEN_SIZES:
        sizes = ", ".join(map(str, HIDDEN_SIZES))
        return Refusal(f"has the hidden sizes {sizes}, but the cell's is {cell.hidden_size}")
    if not _OLDEST_JAX <= jax.__version_info__ < _UNCHECKED_JAX:
        problem = f"needs jax 0.11.2 to 0.12, but this is {jax.__version__}"
        return Refusal(problem, "Install one of those")
    return None


def run(call: Call) -> Result:
    return run_kernel(wrapper.Passes(layer.forward, layer.backward, cannot_lower), call)


def cannot_lower(context: mlir.LoweringRuleContext) -> Refusal | None:
    if others := [platform for platform in context.module_context.platforms if platform != "cuda"]:
        return Refusal(f"needs an NVIDIA Hopper GPU, but this is compiled for {others[0]!r}")
    # Like Mosaic, this assumes Hopper when compiling on a machine that has no GPU.
    device = jax.extend.backend.get_default_device()
    if not getattr(device, "compute_capability", "9.0").startswith("9."):
        return Refusal(f"needs a Hopper GPU (H100 or H200), but this is {device.device_kind}")
    return None
