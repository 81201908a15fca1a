"""Variable-length sequences for JAX: packed batches, pooling and recurrent networks."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from seqkit import interop
from seqkit._base.division import Division
from seqkit._base.hardware import compiler_options
from seqkit._base.publishing import publish_classes as _publish_classes
from seqkit.checkpoint import Checkpoint, CheckpointError, restore, save
from seqkit.decoding.decoders import Decoded, beam_search, greedy_decode, sample_decode
from seqkit.decoding.prefixes import ctc_beam_search
from seqkit.kernels.choice import KernelChoice, which_kernels, without_kernels
from seqkit.layers.attention import Attention
from seqkit.layers.checker import check_layer
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.conv import Conv
from seqkit.layers.cross_attention import CrossAttention
from seqkit.layers.deltanet import GatedDeltaNet
from seqkit.layers.embedding import Embedding, Positions
from seqkit.layers.generation import TokenStream, generate, generate_stream
from seqkit.layers.language import CausalLM
from seqkit.layers.linear import LayerNorm, Linear
from seqkit.layers.mamba import Mamba
from seqkit.layers.mamba2 import Mamba2
from seqkit.layers.parallel import tensor_parallel
from seqkit.layers.protocol import Layer
from seqkit.layers.sharding import shard
from seqkit.layers.shortconv import ShortConv
from seqkit.layers.stacked import StackedRNN
from seqkit.layers.state_space import MatrixState
from seqkit.layers.stateless import MLP, RMSNorm, Stepwise
from seqkit.layers.weights import init_lora, merge_weights, quantize, with_lora
from seqkit.ops.attention import KVCache, attend, attention_mask
from seqkit.ops.attention.context_cache import ContextCache
from seqkit.ops.check import check
from seqkit.ops.convolution import causal_conv
from seqkit.ops.downsampling import downsample
from seqkit.ops.dropout import dropout, step_keys
from seqkit.ops.edits import edit_distance
from seqkit.ops.filtering import filter
from seqkit.ops.lookup import descend, lookup
from seqkit.ops.losses.crf import crf_decode, crf_loss, crf_marginals
from seqkit.ops.losses.ctc import ctc_align, ctc_decode, ctc_loss
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.losses.noise import LogUniformNoise, UniformNoise, UnigramNoise
from seqkit.ops.losses.sampled import nce_loss, negative_sampling_loss, sampled_softmax_loss
from seqkit.ops.matmul import matmul
from seqkit.ops.matmul.quantized import Quantized
from seqkit.ops.pooling import pool
from seqkit.ops.rank import RankTable, rank_table
from seqkit.ops.restructure import concatenate, join, repeat, slice
from seqkit.ops.spans.schemes import Span, allowed_transitions, find_spans, span_tags
from seqkit.ops.spans.scoring import SpanScores, span_counts, span_f1
from seqkit.ops.stepwise import context_conv, expand, reverse, shift, softmax
from seqkit.ops.taking import take
from seqkit.ops.zipping import unzip, zip
from seqkit.optim.gradients import sparse_value_and_grad
from seqkit.optim.lazy import lazy
from seqkit.optim.rows import SparseRows, apply_updates
from seqkit.packing import pack, unpack
from seqkit.packing.batching import Epoch, batches
from seqkit.packing.chunking import chunks
from seqkit.packing.nesting import (
    nested_from_offsets,
    nested_to_offsets,
    pack_nested,
    unpack_nested,
)
from seqkit.packing.streaming import Batch, stream
from seqkit.packing.tables import Grouped, from_table
from seqkit.ragged import Ragged
from seqkit.rnn.cells.base import Cell
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM, LSTMState
from seqkit.rnn.cells.mingru import MinGRU
from seqkit.rnn.cells.regularise import LayerNorms
from seqkit.rnn.dynamic import dynamic_rnn, which_kernel
from seqkit.rnn.linear import linear_recurrence
from seqkit.rnn.linear_attention import linear_attention

if TYPE_CHECKING:
    from seqkit import recipes

__version__ = "0.2.0"

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "Attention",
    "Batch",
    "CausalLM",
    "Cell",
    "Checkpoint",
    "CheckpointError",
    "ContextCache",
    "Conv",
    "CrossAttention",
    "Decoded",
    "Division",
    "Embedding",
    "Epoch",
    "GatedDeltaNet",
    "Grouped",
    "KVCache",
    "KernelChoice",
    "LSTMState",
    "Layer",
    "LayerNorm",
    "LayerNorms",
    "Linear",
    "LogUniformNoise",
    "Mamba",
    "Mamba2",
    "MatrixState",
    "MinGRU",
    "OutputHead",
    "Positions",
    "Quantized",
    "RMSNorm",
    "Ragged",
    "RankTable",
    "Residual",
    "Sequential",
    "ShortConv",
    "Span",
    "SpanScores",
    "SparseRows",
    "StackedRNN",
    "Stepwise",
    "TokenStream",
    "UniformNoise",
    "UnigramNoise",
    "allowed_transitions",
    "apply_updates",
    "attend",
    "attention_mask",
    "batches",
    "beam_search",
    "causal_conv",
    "check",
    "check_layer",
    "chunks",
    "compiler_options",
    "concatenate",
    "context_conv",
    "crf_decode",
    "crf_loss",
    "crf_marginals",
    "ctc_align",
    "ctc_beam_search",
    "ctc_decode",
    "ctc_loss",
    "descend",
    "downsample",
    "dropout",
    "dynamic_rnn",
    "edit_distance",
    "expand",
    "filter",
    "find_spans",
    "from_table",
    "generate",
    "generate_stream",
    "greedy_decode",
    "init_lora",
    "interop",
    "join",
    "lazy",
    "linear_attention",
    "linear_recurrence",
    "lookup",
    "matmul",
    "merge_weights",
    "nce_loss",
    "negative_sampling_loss",
    "nested_from_offsets",
    "nested_to_offsets",
    "pack",
    "pack_nested",
    "pool",
    "quantize",
    "rank_table",
    "recipes",
    "repeat",
    "restore",
    "reverse",
    "sample_decode",
    "sampled_softmax_loss",
    "save",
    "shard",
    "shift",
    "slice",
    "softmax",
    "span_counts",
    "span_f1",
    "span_tags",
    "sparse_value_and_grad",
    "step_keys",
    "stream",
    "take",
    "tensor_parallel",
    "unpack",
    "unpack_nested",
    "unzip",
    "which_kernel",
    "which_kernels",
    "with_lora",
    "without_kernels",
    "zip",
]

_publish_classes(__name__)


def __getattr__(name: str) -> ModuleType:
    """Imports the recipes on first use, since they bring in Optax."""
    if name == "recipes":
        return importlib.import_module("seqkit.recipes")
    raise AttributeError(f"module 'seqkit' has no attribute {name!r}")
