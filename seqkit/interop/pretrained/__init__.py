"""Published language models, in the files of Hugging Face's ``transformers``."""

import dataclasses
import fnmatch
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit.interop.pretrained import granite, lfm2, links, llama, mamba, mamba2, qwen3_5
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.files import Files
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Family
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.dense import require_floating
from seqkit.layers.language import CausalLM
from seqkit.ops.losses.head import OutputHead
from seqkit.rnn.foreign import unwrapped

_FAMILIES: dict[str, Family] = {
    "llama": llama.model,
    "mamba": mamba.model,
    "mamba2": mamba2.model,
    "qwen3_5": qwen3_5.with_vision,
    "qwen3_5_text": qwen3_5.model,
    "granitemoehybrid": granite.model,
    "lfm2": lfm2.model,
}
_HEAD = "lm_head.weight"
# Other spellings of a tensor's name, and the usual ones.
_SPELLINGS = {"model.language_model.": "model.", "backbone.embedding.": "backbone.embeddings."}


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    remat: bool = False,
    scan: bool = False,
) -> CausalLM:
    """A Llama, Mamba, Mamba-2, Qwen3.5, Granite 4.0-H or LFM2 model, made of seqkit's layers.

    It reads ``config.json`` and safetensors, and runs no code of the model's. Tensors that are no
    part of the language model are named in a warning. Any other that is not used is an error.

    Args:
        name_or_folder: A folder, or else a name on the Hugging Face hub.
        dtype: Of the weights. By default each keeps the file's. To train, pass float32.
        remat: Keeps only each residual's input for the backward pass, as in ``Sequential``.
        scan: Compiles one group of layers for all, as in ``Sequential``.
    """
    if dtype is not None:
        require_floating(dtype)
    stored = _Stored(name_or_folder)
    if stored.ignored:
        message = (
            f"{stored.files.name} also holds {links.listed(stored.ignored)}, which are ignored."
        )
        warnings.warn(message, stacklevel=2)
    plan = dataclasses.replace(stored.plan, body=stored.parts.body(remat, scan))
    model = jax.tree.map(lambda link: link.read(stored.tensor, dtype), plan)
    try:
        jax.eval_shape(lambda model: model.step(model.zero_state(max_length=1), 0), model)
    except (TypeError, ValueError) as error:
        message = f"The tensors of {stored.files.name} do not fit its configuration: {error}"
        raise ValueError(message) from error
    return model


def save_pretrained(
    model: CausalLM, folder: str | os.PathLike[str], *, like: str | os.PathLike[str]
) -> None:
    """Writes a folder that ``transformers`` and ``load_pretrained`` load. It is whole or absent.

    Args:
        model: What ``load_pretrained`` gave, with any values and dtype in its weights.
        folder: It must be new or empty.
        like: The name or the folder that the model was loaded from. The configuration, the
            tokenizer's files and the ignored tensors are taken from there.
    """
    target = Path(folder).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder. Remove it, or name a new one.")
    if not isinstance(model := unwrapped(model), CausalLM):
        raise TypeError(f"model is a {type(model).__name__}. Pass an sk.CausalLM.")
    stored, tensors = _Stored(like), dict[str, np.ndarray]()
    if _form(model) != _form(stored.plan):
        raise ValueError(
            f"model's layers or options differ from those of {stored.files.name}, whose "
            "configuration would be saved. Pass the one that it was loaded from, or use sk.save."
        )
    for link, weight in zip(jax.tree.leaves(stored.plan), jax.tree.leaves(model), strict=True):
        link.write(checks.array("A weight", weight), stored.shapes, tensors)
    tensors |= {name: stored.tensor(name) for name in stored.ignored}
    named = {stored.spelling[name]: tensor for name, tensor in tensors.items()}
    stored.files.write(target, _with_dtype(stored.files.config, model.embedding.dtype.name), named)


class _Stored:
    """A checkpoint, with each of its tensors accounted for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.files = Files(name)
        config = Config(self.files.config)
        for option in ("quantization_config", "quantization"):
            if option in config:
                raise ValueError(f"The model has a {option}. Load one that is not quantised.")
        self.parts = _FAMILIES[config.one_of("model_type", _FAMILIES, None)](config)
        self.files.fetch_weights()
        self.spelling = {_usual(name): name for name in self.files.shapes}
        self.shapes = {name: self.files.shapes[own] for name, own in self.spelling.items()}

        embedding, others = self.parts.embedding, set(self.shapes)
        # Where a tied head is stored too, transformers believes the file.
        tied = self.parts.tied and not (
            {_HEAD, embedding} <= others
            and not np.array_equal(self.tensor(_HEAD), self.tensor(embedding))
        )
        head = None if tied else OutputHead((Names().tensor(_HEAD, turned=False),))
        self.plan = CausalLM(Names().tensor(embedding, turned=False), self.parts.body(), head)
        others -= {_HEAD, *links.used(self.plan, self.shapes, self.files.name)}
        self.ignored = sorted(_matching(others, self.parts.ignored))
        if unknown := sorted(others.difference(self.ignored)):
            raise ValueError(
                f"{self.files.name} holds {links.listed(unknown)}, for which a "
                f"{config['model_type']} model has no place. Load one without such additions."
            )

    def tensor(self, name: str) -> np.ndarray:
        return self.files.tensor(self.spelling[name])


def _usual(name: str) -> str:
    for other, usual in _SPELLINGS.items():
        name = name.replace(other, usual)
    return name


def _matching(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _form(model: CausalLM) -> tuple[Any, ...]:
    """All but the weights, and the options that a configuration does not hold."""

    def form(layer: Any) -> Any:
        if isinstance(layer, Sequential):
            return isinstance(layer, Residual) and layer.scale, *map(form, layer.layers)
        return type(layer), jax.tree.structure(layer)

    return form(model.body), form(model.head)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Otherwise transformers would round the weights to the dtype that they first had."""
    own = {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    parts = (name for name in ("text_config", "vision_config") if config.get(name))
    return config | own | {name: _with_dtype(config[name], dtype) for name in parts}
