"""The batch of sequences: its type, its constructors, what its ids imply, and how it prints."""

from seqkit.ragged.core import (
    Ragged,
    assemble,
    laid_out_like,
    require_ragged,
    require_same_ids,
    steps_at,
)

__all__ = ["Ragged", "assemble", "laid_out_like", "require_ragged", "require_same_ids", "steps_at"]
