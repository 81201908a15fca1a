"""The ``Ragged`` batch: its constructors, layout queries, validation, sharding and display."""

from seqkit.ragged.alignment import flags_like, laid_out_like, steps_at
from seqkit.ragged.core import Ragged, assemble
from seqkit.ragged.guards import mark_broken, mark_invalid_slots, require_ragged, require_same_ids

__all__ = [
    "Ragged",
    "assemble",
    "flags_like",
    "laid_out_like",
    "mark_broken",
    "mark_invalid_slots",
    "require_ragged",
    "require_same_ids",
    "steps_at",
]
