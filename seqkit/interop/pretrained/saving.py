"""Writing a model back in the format that it was published in."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from seqkit._base import checks
from seqkit.interop.pretrained import files
from seqkit.interop.pretrained.checkpoint import Checkpoint
from seqkit.interop.pretrained.source import Source
from seqkit.interop.pretrained.token_types import TypedEmbedding
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.language import CausalLM
from seqkit.layers.protocol import Layer
from seqkit.ops.matmul import has_weight_types
from seqkit.rnn.foreign import unwrapped


def save_pretrained(
    model: Layer,
    folder: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str],
    revision: str | None = None,
) -> None:
    """Writes a folder that ``transformers`` and seqkit can load.

    The folder appears only when it is complete.

    Args:
        model: A model from ``load_pretrained`` or ``load_encoder``. Its weights may have new values
            and another dtype, and its embedding and head may have more rows, for new tokens.
        folder: A new or empty folder.
        like: The name or the folder that the model was loaded from. The configuration, the
            tokenizer's files, the licence and the ignored tensors are copied from there.
        revision: The revision of ``like`` on the hub. The default is the commit that this process
            loaded, or else the one in the local cache. Pass it if you loaded several.

    Raises:
        OSError: If the folder cannot be written.
    """
    target = files.new_folder(folder)
    if not isinstance(model := unwrapped(model), CausalLM | Sequential):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass an sk.CausalLM, or what load_encoder returns."
        )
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
    weights = [checks.array("A weight", weight) for weight in jax.tree.leaves(model)]
    pairs = list(zip(jax.tree.leaves(stored.plan), weights, strict=True))
    embedding = next(weight for link, weight in pairs if link.pieces[0][0] == stored.embedding)
    # A smaller vocabulary would not cover the tokenizer's ids, so Link.write refuses it.
    added = max(0, len(embedding) - stored.shapes[stored.embedding][0])
    shapes, tensors = dict(stored.shapes), {name: stored.tensor(name) for name in stored.kept}
    for name in shapes.keys() & {stored.embedding, stored.head, *stored.family.per_token}:
        rows, *others = shapes[name]
        shapes[name] = rows + added, *others
        if name in tensors:
            tensors[name] = np.pad(tensors[name], [(0, added), *[(0, 0)] * len(others)])
    for link, weight in pairs:
        link.write(weight, shapes, tensors)
    config = _with_vocabulary(_with_dtype(stored.config, embedding.dtype.name), len(embedding))
    # One at a time, since a tensor that is stored transposed is copied.
    written = dict(stored.as_stored(name, tensors.pop(name)) for name in list(tensors))
    files.write(target, source, config, written)


def _architecture(layer: Any) -> Any:
    """The layers and their options, but not ``remat``, ``scan``, ``compute_dtype`` or dropout."""
    if isinstance(layer, CausalLM):
        return CausalLM, _architecture(layer.body), _architecture(layer.head)
    if isinstance(layer, Sequential):
        return isinstance(layer, Residual) and layer.scale, *map(_architecture, layer.layers)
    if isinstance(layer, TypedEmbedding):
        layer = dataclasses.replace(layer, compute_dtype=None)
    return type(layer), jax.tree.structure(layer)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Without this, ``transformers`` would round the weights to their original dtype."""
    changes = {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    parts = (name for name in ("text_config", "vision_config") if config.get(name))
    return config | changes | {name: _with_dtype(config[name], dtype) for name in parts}


def _with_vocabulary(config: dict[str, Any], size: int) -> dict[str, Any]:
    text = config.get("text_config")
    changes = {"vocab_size": size} if "vocab_size" in config or not text else {}
    return config | changes | ({"text_config": _with_vocabulary(text, size)} if text else {})
