"""The batch of sequences: its type, its constructors, what its ids imply, and how it prints."""

from seqkit.ragged.core import Ragged, assemble  # isort: skip  # The others build on it.
from seqkit.ragged.alignment import flags_like, laid_out_like, steps_at
from seqkit.ragged.guards import marked, require_ragged, require_same_ids, spoiled

__all__ = [
    "Ragged",
    "assemble",
    "flags_like",
    "laid_out_like",
    "marked",
    "require_ragged",
    "require_same_ids",
    "spoiled",
    "steps_at",
]
