"""``kernel="native"``: C++ on a CPU, by hand for a standard LSTM or GRU and else as a program."""

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic
from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.native import passes, program
from seqkit.rnn.backends.standard import run_kernel, unless_standard

DTYPES = ("float32", "bfloat16")
_MOST_SLOTS = 2**31 - 1
# Where the scan was measured to overtake it.
_FEWEST_UNITS, _SMALL_WEIGHTS, _FEWEST_SLOTS, _FEWEST_STEPS = 6, 2**17, 128, 4
_FEW_SLOTS = 32  # As kFewSlots in native/rnn/forward.h.
_PASSES = wrapper.Passes(passes.forward, passes.backward, native.cannot_lower)


def declines(call: Call) -> Refusal | None:
    if not call.options.forced and not hardware.on_cpu():
        return Refusal("runs only on a CPU")
    if not is_symbolic(slots := call.x.segment_ids.size) and slots > _MOST_SLOTS:
        return Refusal(f"takes at most {_MOST_SLOTS:,} slots")
    if not _is_standard(call):
        return program.declines(call)
    return _unless_arrays_suit(call) or (None if call.options.forced else _unless_faster(call))


def run(call: Call) -> Result:
    return run_kernel(_PASSES, call) if _is_standard(call) else program.run(call)


def _is_standard(call: Call) -> bool:
    return unless_standard(call) is None and not call.options.with_states


def _unless_arrays_suit(call: Call) -> Refusal | None:
    if (dtype := call.x.values.dtype.name) not in DTYPES:
        return Refusal(f"needs {' or '.join(DTYPES)}, but this call is in {dtype}", "Cast it")
    if refusal := native.cannot_trace(passes.LIBRARY, call):
        return refusal
    if call.cell.input_kernel.size == 0:
        return Refusal("needs weights that are not empty")
    return None


def _unless_faster(call: Call) -> Refusal | None:
    """The kernel works in vectors of 16 units, and copies the weights unless the slots are few."""
    cell, (rows, time) = call.cell, call.x.segment_ids.shape
    if cell.hidden_size < _FEWEST_UNITS:
        return Refusal(f"is slower than the scan for hidden sizes below {_FEWEST_UNITS}")
    large = cell.input_kernel.size + cell.recurrent_kernel.size > _SMALL_WEIGHTS
    in_place = rows * time <= _FEW_SLOTS and call.x.values.dtype == "float32"
    if large and not in_place and (rows * time < _FEWEST_SLOTS or time < _FEWEST_STEPS):
        return Refusal("is slower than the scan for so few steps of so large a cell")
    return None
