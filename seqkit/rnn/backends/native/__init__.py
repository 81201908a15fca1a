"""``kernel="native"``: C++ on a CPU.

A standard LSTM or GRU runs on a hand-written kernel. Any other step is compiled by ``program``.
"""

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.native import passes, program
from seqkit.rnn.backends.standard import run_kernel, why_not_standard

DTYPES = ("float32", "bfloat16")
_MAX_SLOTS = 2**31 - 1
# The measured thresholds below which the scan is faster.
_MIN_UNITS, _SMALL_WEIGHTS, _MIN_SLOTS, _MIN_STEPS = 6, 2**17, 128, 4
_FEW_SLOTS = 32  # As kFewSlots in native/rnn/forward.h.
_PASSES = wrapper.Passes(passes.forward, passes.backward, native.cannot_lower)


def declines(call: Call) -> Refusal | None:
    if not call.options.forced and not hardware.on_cpu():
        return Refusal("runs only on a CPU")
    if not is_symbolic(slots := call.x.segment_ids.size) and slots > _MAX_SLOTS:
        return Refusal(f"takes at most {_MAX_SLOTS:,} slots")
    if not _is_standard(call):
        return program.declines(call)
    return _unsupported_arrays(call) or (None if call.options.forced else _slower_than_scan(call))


def run(call: Call) -> Result:
    return run_kernel(_PASSES, call) if _is_standard(call) else program.run(call)


def _is_standard(call: Call) -> bool:
    return why_not_standard(call) is None and not call.options.with_states


def _unsupported_arrays(call: Call) -> Refusal | None:
    if (dtype := call.x.values.dtype.name) not in DTYPES:
        return Refusal(f"needs {' or '.join(DTYPES)}, but this call is in {dtype}", "Cast it")
    if refusal := native.cannot_trace(passes.LIBRARY, call):
        return refusal
    if call.cell.input_kernel.size == 0:
        return Refusal("needs weights that are not empty")
    return None


def _slower_than_scan(call: Call) -> Refusal | None:
    """The kernel works in vectors of 16 units, and repacks the weights unless slots are few."""
    cell, (rows, time) = call.cell, call.x.segment_ids.shape
    if cell.hidden_size < _MIN_UNITS:
        return Refusal(f"is slower than the scan for hidden sizes below {_MIN_UNITS}")
    large = cell.input_kernel.size + cell.recurrent_kernel.size > _SMALL_WEIGHTS
    in_place = rows * time <= _FEW_SLOTS and call.x.values.dtype == "float32"
    if large and not in_place and (rows * time < _MIN_SLOTS or time < _MIN_STEPS):
        return Refusal("is slower than the scan for so few steps of so large a cell")
    return None
