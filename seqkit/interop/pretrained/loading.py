"""Loading a published model as seqkit's layers."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from seqkit.interop.pretrained import links
from seqkit.interop.pretrained.checkpoint import Checkpoint
from seqkit.interop.pretrained.source import Source
from seqkit.layers.combinators import Sequential
from seqkit.layers.language import CausalLM, compute_dtype_name
from seqkit.layers.sharding import shard
from seqkit.packing import pack

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    remat: bool = False,
    scan: bool = False,
    revision: str | None = None,
    fsdp: str | Sequence[str] | None = None,
    tensor: str | Sequence[str] | None = None,
) -> CausalLM:
    """Loads a causal language model as seqkit's layers.

    The families are Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 3, GPT-2, Mamba, Mamba-2,
    Granite 4.0-H and LFM2.

    It reads ``config.json`` and safetensors files, and runs no downloaded code. From the hub it
    also downloads the tokenizer's files, so that ``save_pretrained`` needs no network. Known
    tensors that are not part of the language model, such as a vision encoder, are named in a
    warning. Any other unused tensor is an error.

    Args:
        name_or_folder: A local folder, or else a repository's name on the Hugging Face hub.
        dtype: The weights' dtype. The default is float32, which training needs. "auto" keeps each
            tensor's stored dtype, most often bfloat16, which generates fastest.
        compute_dtype: As in ``CausalLM``. "bfloat16" gives mixed precision.
        remat: Gradient checkpointing: keeps only each residual block's input for the backward
            pass, as in ``Sequential``.
        scan: Compiles one group of layers and loops over the groups, as in ``Sequential``.
        revision: A branch, a tag or a commit hash on the hub. The default is "main".
        fsdp: The axis of the current mesh for FSDP, as in ``sk.shard``. Each device is sent only
            its own shards, one weight at a time, so the model need not fit a device or the host.
        tensor: The axis for tensor parallelism, likewise.
    """
    dtype = _weight_dtype(dtype)
    compute_dtype = None if compute_dtype is None else compute_dtype_name(compute_dtype)
    place = _placement(fsdp, tensor)
    source = Source(name_or_folder, revision)
    stored = _opened(source, encoder=False)
    body = stored.parts.body(remat, scan)
    plan = dataclasses.replace(stored.plan, body=body, compute_dtype=compute_dtype)
    return _read(
        source, stored, plan, dtype, place, lambda m: m.step(m.zero_state(max_length=1), 0)
    )


def load_encoder(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    remat: bool = False,
    scan: bool = False,
    revision: str | None = None,
    fsdp: str | Sequence[str] | None = None,
    tensor: str | Sequence[str] | None = None,
) -> Sequential:
    """Loads BERT, MiniLM or E5 as a ``Layer`` from token ids to the last hidden states.

    Its input is a ``Ragged`` of ids, or for pairs of texts ``sk.zip((ids, token_types))``. A
    sequence that is longer than the model's positions is an error, or under ``jit`` gives NaN.

    The pooler and any head are left out, and ``save_pretrained`` copies them back. A head for a
    task, such as a classifier, is named in a warning. The options are those of ``load_pretrained``.
    """
    dtype = _weight_dtype(dtype)
    compute_dtype = None if compute_dtype is None else compute_dtype_name(compute_dtype)
    place = _placement(fsdp, tensor)
    source = Source(name_or_folder, revision)
    stored = _opened(source, encoder=True)
    embedding: Any
    embedding, *others = stored.parts.body(remat, scan).layers
    plan = Sequential([dataclasses.replace(embedding, compute_dtype=compute_dtype), *others])
    return _read(source, stored, plan, dtype, place, lambda model: model(pack([[0]])))


def _placement(
    fsdp: str | Sequence[str] | None, tensor: str | Sequence[str] | None
) -> Callable[[Any], Any]:
    """A function that gives shardings to a model's shapes."""
    if fsdp is None and tensor is None:
        return lambda shapes: shapes
    place = functools.partial(shard, fsdp=fsdp, tensor=tensor)
    place(())  # It checks the mesh and its axes, before anything is downloaded.
    return place


def _opened(source: Source, encoder: bool) -> Checkpoint:
    stored = Checkpoint(source, encoder)
    source.prepare_for_saving()
    if stored.ignored:
        message = f"{source.name} also holds {links.listed(stored.ignored)}, which are ignored."
        warnings.warn(message, stacklevel=3)
    return stored


def _read(
    source: Source,
    stored: Checkpoint,
    plan: Any,
    dtype: np.dtype | None,
    place: Callable[[Any], Any],
    run: Callable[[Any], Any],
) -> Any:
    """The model of a plan, read one weight at a time. ``run`` is traced first, on shapes alone."""
    shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape(stored.shapes), np.float32), plan)
    try:
        # The layers check the remaining shapes, such as those of biases and norms.
        jax.eval_shape(run, shapes)
    except (TypeError, ValueError) as error:
        message = f"The tensors of {source.name} do not fit its configuration: {error}"
        raise ValueError(message) from error

    def read(link: links.Link, like: jax.ShapeDtypeStruct) -> jax.Array:
        weight = link.read(stored.tensor, dtype)
        if like.sharding is None:
            array = jnp.asarray(weight)
        else:
            # A view would keep the whole weight alive on a CPU, which does not copy its shards.
            array = jax.make_array_from_callback(
                like.shape, like.sharding, lambda i: weight[i].copy()
            )
        # Waiting for the transfer keeps the host's copies from piling up.
        return array.block_until_ready()

    model = jax.tree.map(read, plan, place(shapes))
    source.record_load()
    return model


def _weight_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """None keeps the stored dtypes."""
    if isinstance(dtype, str) and dtype == "auto":
        return None
    dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
    if dtype.name not in _DTYPES:
        problem = (
            "too narrow to compute in" if jnp.issubdtype(dtype, jnp.floating) else "not a float"
        )
        raise TypeError(
            f"dtype is {dtype}, which is {problem}. Pass a floating-point dtype of 16 bits or "
            f'more ({", ".join(_DTYPES)}), or "auto".'
        )
    return dtype
