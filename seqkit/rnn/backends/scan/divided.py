"""The scan for a plain function, on rows that are sharded over a mesh's explicit axes.

A function may close over weights on that mesh, so it cannot run inside ``shard_map``. Instead, the
batch is transposed to time-major and run as one block. That needs no gather, so every row stays on
its device.
"""

import jax
from jax import Array

from seqkit._base.arrays import PyTree, flatten_slots, select, take
from seqkit._base.stand_ins import with_stand_ins
from seqkit.ragged import Ragged, layout
from seqkit.ragged.sharding import by_rows
from seqkit.rnn.backends import schedule
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.backends.scan import context
from seqkit.rnn.backends.scan.loop import Steps, scan_rows
from seqkit.rnn.cells.base import Step


def run(step: Step, call: Call) -> Result:
    _, x, initial, reset, done, _, options, reset_to, _ = call
    if call.context is None:
        step = jax.vmap(step)
    else:
        step, x = context.on_sharded_rows(call), context.with_ids(x)
    slots = schedule.whole(x.segment_ids, options.reverse, reset, done, x.segment_ids.shape[0])
    xs = jax.tree.map(lambda a: (a[:, ::-1] if options.reverse else a).swapaxes(0, 1), x.values)
    xs, start = with_stand_ins(slots.at >= 0, (xs, schedule.starting(slots, initial, reset_to)))
    first = jax.tree.map(lambda leaf: leaf[0], start)
    results = scan_rows(step, first, Steps(xs, slots.fresh, start), options.unroll or 1)
    states, ys = schedule.in_rows(x, results, options.reverse)
    states = schedule.after_flags(x, states, done, reset_to)
    finals = _last(x.with_values(states), initial, options.reverse)
    return finals, (ys, states) if options.with_states else ys


@by_rows()
def _last(states: Ragged, initial: PyTree, reverse: bool) -> PyTree:
    slot: Array = layout.bounds(states.segment_ids, states.num_segments)[0 if reverse else 1]
    return select(slot >= 0, take(flatten_slots(states.values), slot), initial)
