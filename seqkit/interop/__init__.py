"""Converts weights from and to other frameworks. Importing this package imports none of them."""

from seqkit.interop import export as export  # Importing it registers the pytrees.
from seqkit.interop.flax import from_flax, to_nnx
from seqkit.interop.keras import from_keras
from seqkit.interop.paddle import from_paddle
from seqkit.interop.pretrained.end_tokens import load_end_tokens
from seqkit.interop.pretrained.loading import load_encoder, load_pretrained
from seqkit.interop.pretrained.peft import load_adapter, save_adapter
from seqkit.interop.pretrained.saving import save_pretrained
from seqkit.interop.torch import from_torch, to_torch
from seqkit.interop.transformers import from_transformers

__all__ = [
    "from_flax",
    "from_keras",
    "from_paddle",
    "from_torch",
    "from_transformers",
    "load_adapter",
    "load_encoder",
    "load_end_tokens",
    "load_pretrained",
    "save_adapter",
    "save_pretrained",
    "to_nnx",
    "to_torch",
]
