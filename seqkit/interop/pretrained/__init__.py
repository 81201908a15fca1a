"""Published language models, in the file format of Hugging Face's ``transformers``."""

import dataclasses
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit.interop.pretrained import files, links
from seqkit.interop.pretrained.checkpoint import HEAD, Checkpoint
from seqkit.interop.pretrained.source import Source
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.language import CausalLM, compute_dtype_name
from seqkit.ops.matmul import has_weight_types
from seqkit.rnn.foreign import unwrapped

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    remat: bool = False,
    scan: bool = False,
    revision: str | None = None,
) -> CausalLM:
    """Loads a Llama, Mamba, Mamba-2, Qwen3.5, Granite 4.0-H or LFM2 model as seqkit's layers.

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
    """
    dtype = _weight_dtype(dtype)
    compute_dtype = None if compute_dtype is None else compute_dtype_name(compute_dtype)
    source = Source(name_or_folder, revision)
    stored = Checkpoint(source)
    source.prepare_for_saving()
    if stored.ignored:
        message = f"{source.name} also holds {links.listed(stored.ignored)}, which are ignored."
        warnings.warn(message, stacklevel=2)
    body = stored.parts.body(remat, scan)
    plan = dataclasses.replace(stored.plan, body=body, compute_dtype=compute_dtype)
    model = jax.tree.map(lambda link: link.read(stored.tensor, dtype), plan)
    try:
        # The layers check the remaining shapes, such as those of biases and norms.
        jax.eval_shape(lambda model: model.step(model.zero_state(max_length=1), 0), model)
    except (TypeError, ValueError) as error:
        message = f"The tensors of {source.name} do not fit its configuration: {error}"
        raise ValueError(message) from error
    source.record_load()
    return model


def save_pretrained(
    model: CausalLM,
    folder: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str],
    revision: str | None = None,
) -> None:
    """Writes a folder that ``transformers`` and ``load_pretrained`` can load.

    The folder appears only when it is complete.

    Args:
        model: A model from ``load_pretrained``. Its weights may have new values and another dtype,
            and its embedding and head may have more rows, for new tokens.
        folder: A new or empty folder.
        like: The name or the folder that the model was loaded from. The configuration, the
            tokenizer's files, the licence and the ignored tensors are copied from there.
        revision: The revision of ``like`` on the hub. The default is the commit that this process
            loaded, or else the one in the local cache. Pass it if you loaded several.

    Raises:
        OSError: If the folder cannot be written.
    """
    target = files.new_folder(folder)
    if not isinstance(model := unwrapped(model), CausalLM):
        raise TypeError(f"model is a {type(model).__name__}. Pass an sk.CausalLM.")
    if has_weight_types(model):
        raise TypeError(
            "model has weights that are not arrays, such as quantised ones or LoRA's. Pass "
            "sk.merge_weights(model), or use sk.save or sk.interop.save_adapter."
        )
    source = Source.as_loaded(like, revision)
    stored = Checkpoint(source)
    if _architecture(model) != _architecture(stored.plan):
        raise ValueError(
            f"model's layers or options differ from those of {source.name}, whose "
            "configuration would be saved. Pass the one that it was loaded from, or use sk.save."
        )
    # A smaller vocabulary would not cover the tokenizer's ids, so Link.write refuses it.
    vocabulary, width = stored.shapes[stored.embedding]
    vocabulary = max(vocabulary, len(model.embedding))
    shapes = stored.shapes | dict.fromkeys((stored.embedding, HEAD), (vocabulary, width))
    tensors = {name: stored.tensor(name) for name in stored.ignored}
    for link, weight in zip(jax.tree.leaves(stored.plan), jax.tree.leaves(model), strict=True):
        link.write(checks.array("A weight", weight), shapes, tensors)
    config = _with_vocabulary(_with_dtype(stored.config, model.embedding.dtype.name), vocabulary)
    files.write(target, source, config, {stored.stored_names[n]: t for n, t in tensors.items()})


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


def _architecture(model: CausalLM) -> tuple[Any, ...]:
    """The layers and their options, leaving out ``remat``, ``scan`` and residual dropout."""

    def describe(layer: Any) -> Any:
        if isinstance(layer, Sequential):
            return isinstance(layer, Residual) and layer.scale, *map(describe, layer.layers)
        return type(layer), jax.tree.structure(layer)

    return describe(model.body), describe(model.head)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Without this, ``transformers`` would round the weights to their original dtype."""
    changes = {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    parts = (name for name in ("text_config", "vision_config") if config.get(name))
    return config | changes | {name: _with_dtype(config[name], dtype) for name in parts}


def _with_vocabulary(config: dict[str, Any], size: int) -> dict[str, Any]:
    if config.get("text_config"):
        config = config | {"text_config": _with_vocabulary(config["text_config"], size)}
    return config | ({"vocab_size": size} if "vocab_size" in config else {})
