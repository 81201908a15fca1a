"""``kernel="scan"``: a loop in ``lax.scan``. It takes every call, and defines the results."""

import jax

from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.scan import engine
from seqkit.rnn.cell import Cell
from seqkit.rnn.regularise import with_recurrent_dropout


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    # A function may be new in every call, and so would only fill the cache of compiled programs.
    return _run_cell(call) if isinstance(call.cell, Cell) else engine.run(call)


@jax.jit
def _run_cell(call: Call) -> Result:
    if call.key is not None:
        cell, x = with_recurrent_dropout(
            call.cell, call.x, call.options.recurrent_dropout, call.key
        )
        call = call._replace(cell=cell, x=x)
    return engine.run(call)
