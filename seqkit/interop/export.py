"""Registers seqkit's pytrees with ``jax.export``. Saved programs hold the registered names."""

import dataclasses
import json
from collections.abc import Callable

import jax

from seqkit.decoding.decoders import Decoded
from seqkit.interop.pretrained.parts import Times
from seqkit.interop.pretrained.token_types import TypedEmbedding
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.conv import Conv
from seqkit.layers.cross_attention import CrossAttention
from seqkit.layers.deltanet import GatedDeltaNet
from seqkit.layers.embedding import Embedding, Positions
from seqkit.layers.language import CausalLM
from seqkit.layers.linear import LayerNorm, Linear
from seqkit.layers.mamba import Mamba
from seqkit.layers.mamba2 import Mamba2
from seqkit.layers.shortconv import ShortConv
from seqkit.layers.stacked import StackedRNN
from seqkit.layers.state_space import MatrixState
from seqkit.layers.stateless import MLP, Function, RMSNorm, Stepwise
from seqkit.ops.attention import KVCache
from seqkit.ops.attention.context_cache import ContextCache
from seqkit.ops.losses.head import OutputHead
from seqkit.ops.losses.noise import LogUniformNoise, UniformNoise, UnigramNoise
from seqkit.ops.matmul.lora import Adapter, LoRA
from seqkit.ops.matmul.quantized import Quantized
from seqkit.ops.rank import RankTable
from seqkit.optim.rows import SparseRows
from seqkit.packing.streaming import Batch
from seqkit.ragged import Ragged, cuts
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM, LSTMState
from seqkit.rnn.cells.mingru import MinGRU
from seqkit.rnn.cells.regularise import LayerNorms


def _register(kind: type, rebuild: Callable[[], object] | None = None) -> None:
    """Registers a named tuple, a dataclass, or a class whose auxiliary data ``rebuild`` makes."""
    name = f"seqkit.{kind.__name__}"
    if rebuild is None and not dataclasses.is_dataclass(kind):
        jax.export.register_namedtuple_serialization(kind, serialized_name=name)
        return

    def refuse(option: object) -> None:
        raise TypeError(
            f"A {kind.__name__} that holds {option!r} cannot be serialised. Close over the layer "
            "and do not make it an argument, or for a cell name a built-in activation."
        )

    def dump(options: object) -> bytes:
        return b"" if rebuild else json.dumps(options, default=refuse).encode()

    def load(data: bytes) -> object:
        if rebuild:
            return rebuild()
        # A program that was saved before a class gained an option has that option's default.
        saved = json.loads(data)
        static = [field for field in dataclasses.fields(kind) if field.metadata.get("static")]
        return _tuples(saved + [field.default for field in static[len(saved) :]])

    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=name,
        serialize_auxdata=dump,
        deserialize_auxdata=load,
    )


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


_register(Ragged, cuts.Origin)
_register(Decoded, lambda: None)
for _kind in (
    *(LSTM, GRU, MinGRU, StackedRNN, Mamba, Mamba2, GatedDeltaNet, ShortConv, OutputHead),
    *(LSTMState, MatrixState, LayerNorms, RankTable, SparseRows, Batch),
    *(Attention, KVCache, MLP, RMSNorm, Stepwise, Function, Sequential, Residual, CausalLM),
    *(UniformNoise, LogUniformNoise, UnigramNoise, Times, Quantized, LoRA, Adapter),
    *(CrossAttention, ContextCache),
    *(Linear, LayerNorm),
    *(Embedding, Positions),
    Conv,
    TypedEmbedding,
):
    _register(_kind)
