"""``kernel="fused"``: a persistent GPU kernel. ``dynamic_rnn`` needs only these two names."""

from seqkit.rnn.fused.layer import run
from seqkit.rnn.fused.support import check_call

__all__ = ["check_call", "run"]
