import jax

from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Library
from seqkit.ragged import assemble
from tests.kernels.example import xla

LIBRARY = Library("example", interface=1)


def declines(call):
    if call.x.values.dtype != "float32":
        return Refusal("needs float32", "Cast it")
    return native.cannot_trace(LIBRARY, call)


def run(call):
    return wrapper.run(DEFINITION, PASSES, call.asked, call)


def forward(keep, call):
    (y,) = run_pass("forward", call, [], [call.x.values])
    return y, None


def backward(wanted, call, result, residuals, d_y):
    d_x, d_gain = run_pass("backward", call, [d_y], [call.x.values, call.gain])
    return call._replace(gain=d_gain, x=assemble(d_x, call.x.segment_ids, call.x.segment_mask))


def run_pass(direction, call, more, like):
    arrays = [call.gain, call.x.segment_ids, call.x.values, *more]
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in like]
    return native.run_pass(LIBRARY, direction, [call.x.values.size], arrays, results)


DEFINITION = wrapper.Definition("xla", xla.run, weights=("gain",))
PASSES = wrapper.Passes(forward, backward, native.cannot_lower)
