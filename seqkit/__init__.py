"""Variable-length sequences for JAX: packed batches, pooling and recurrent networks."""

import importlib
from typing import TYPE_CHECKING, Any

from seqkit import interop
from seqkit._platform import compiler_options
from seqkit._storage import CheckpointError
from seqkit.batching import batches
from seqkit.checkpoint import Checkpoint, restore, save
from seqkit.nesting import nested_from_offsets, nested_to_offsets, pack_nested, unpack_nested
from seqkit.ops.attention import attend, attention_mask
from seqkit.ops.check import check
from seqkit.ops.crf import crf_decode, crf_loss, crf_marginals
from seqkit.ops.dropout import dropout
from seqkit.ops.head import OutputHead
from seqkit.ops.lookup import descend, lookup
from seqkit.ops.noise import LogUniformNoise, UniformNoise, UnigramNoise
from seqkit.ops.pooling import pool
from seqkit.ops.rank import RankTable, rank_table
from seqkit.ops.restructure import concatenate, repeat, slice
from seqkit.ops.sampled import nce_loss, negative_sampling_loss, sampled_softmax_loss
from seqkit.ops.stepwise import context_conv, expand, reverse, shift, softmax
from seqkit.packing import pack, unpack
from seqkit.ragged import Ragged
from seqkit.rnn.backends import KernelChoice
from seqkit.rnn.cell import Cell
from seqkit.rnn.decoding import Decoded, beam_search, greedy_decode, sample_decode
from seqkit.rnn.dynamic import dynamic_rnn, which_kernel
from seqkit.rnn.gru import GRU
from seqkit.rnn.linear import linear_recurrence
from seqkit.rnn.lstm import LSTM, LSTMState
from seqkit.rnn.mingru import MinGRU
from seqkit.rnn.regularise import LayerNorms
from seqkit.rnn.stacked import StackedRNN
from seqkit.streams import chunks

if TYPE_CHECKING:
    from seqkit import recipes

__all__ = [
    "GRU",
    "LSTM",
    "Cell",
    "Checkpoint",
    "CheckpointError",
    "Decoded",
    "KernelChoice",
    "LSTMState",
    "LayerNorms",
    "LogUniformNoise",
    "MinGRU",
    "OutputHead",
    "Ragged",
    "RankTable",
    "StackedRNN",
    "UniformNoise",
    "UnigramNoise",
    "attend",
    "attention_mask",
    "batches",
    "beam_search",
    "check",
    "chunks",
    "compiler_options",
    "concatenate",
    "context_conv",
    "crf_decode",
    "crf_loss",
    "crf_marginals",
    "descend",
    "dropout",
    "dynamic_rnn",
    "expand",
    "greedy_decode",
    "interop",
    "linear_recurrence",
    "lookup",
    "nce_loss",
    "negative_sampling_loss",
    "nested_from_offsets",
    "nested_to_offsets",
    "pack",
    "pack_nested",
    "pool",
    "rank_table",
    "recipes",
    "repeat",
    "restore",
    "reverse",
    "sample_decode",
    "sampled_softmax_loss",
    "save",
    "shift",
    "slice",
    "softmax",
    "unpack",
    "unpack_nested",
    "which_kernel",
]


def __getattr__(name: str) -> Any:
    """Imports the recipes on first use, since they bring in Optax."""
    if name == "recipes":
        return importlib.import_module("seqkit.recipes")
    raise AttributeError(f"module 'seqkit' has no attribute {name!r}")
