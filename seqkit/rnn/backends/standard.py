"""What the hand-written LSTM and GRU kernels share: which calls they accept, and how they run."""

from seqkit._base.arrays import widen
from seqkit.kernels import wrapper
from seqkit.kernels.choice import Refusal
from seqkit.rnn.backends import scan
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM

SCAN = wrapper.Definition("scan", scan.run, weights=("cell",))
_EXTRAS = ("peepholes", "layer_norm")
_ACTIVATIONS = {"gate_activation": "sigmoid", "activation": "tanh", "cell_activation": "tanh"}


def why_not_standard(call: Call) -> Refusal | None:
    """Declines all but a standard LSTM or GRU, with no option that changes its step."""
    cell = call.cell
    # A subclass may override the step.
    if type(cell) not in (LSTM, GRU):
        return Refusal(f"runs sk.LSTM and sk.GRU, but cell is a {type(cell).__name__}")
    for name in _EXTRAS:
        if getattr(cell, name, None) is not None:
            return Refusal(f"runs only the standard cell, but this one has {name}")
    for name, standard in _ACTIVATIONS.items():
        if (value := getattr(cell, name, standard)) != standard:
            return Refusal(f"needs {name}={standard!r}, but the cell has {value!r}")
    if option := call.options.first_set("remat", "recurrent_dropout"):
        return Refusal(f"does not support {option}", "Leave that out")
    if call.reset_to is not None:
        return Refusal("does not support reset_to", "Leave that out")
    return None


def run_kernel(passes: wrapper.Passes, call: Call) -> Result:
    # Gradients accumulate in the weights' dtype, so widen them first.
    return wrapper.run(SCAN, passes, call.options.kernel, call._replace(cell=widen(call.cell)))
