"""A stored model, checked: its config fits its tensors, and every tensor is accounted for."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from seqkit.interop.pretrained import files, links
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.families import family_of
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.source import Source
from seqkit.layers.language import CausalLM
from seqkit.ops.losses.head import OutputHead

# Other spellings of a tensor's name, and the canonical ones.
_SPELLINGS = {
    "language_model.model.": "language_model.",
    "language_model.lm_head": "lm_head",
    "model.language_model.": "model.",
    "backbone.embedding.": "backbone.embeddings.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}


class Checkpoint:
    """Tensors go by their canonical names here, and matrices are ``[outputs, inputs]``.

    ``encoder`` says which kind of model the caller needs. With None it may be either.

    Attributes:
        config: The contents of ``config.json``.
        family: How its ``model_type`` is read.
        embedding: The name of the embedding's tensor.
        head: The name of the output head's tensor, which need not be stored.
        conv1d: The matrices that the files hold transposed, as GPT-2's do.
        shapes: Each tensor's shape.
        parts: The model's layers, with a ``Link`` for each weight.
        plan: The whole model in that form.
        ignored: The tensors that are left out, and that a user should be told of.
        kept: All the tensors that are left out, and that saving copies.
    """

    def __init__(self, source: Source, encoder: bool | None = None) -> None:
        self.config = files.read_config(source)
        config = Config(self.config)
        self.family = family = family_of(config, encoder)
        config.require_supported()  # Before the weights are downloaded.
        self._tensors = files.Tensors(source, self.config)
        self.embedding = f"{family.root}.{family.embedding}.weight"
        self.head = f"{family.head}.weight"
        self._stored_names = self.by_canonical_name(self._tensors.shapes)
        self.conv1d = _matching(self._stored_names, family.conv1d)
        self.shapes = {
            name: self._tensors.shapes[at][:: -1 if name in self.conv1d else 1]
            for name, at in self._stored_names.items()
        }

        try:
            options = family.options(config)
            self.parts = family.build(options, Names(self.shapes) / family.root)
        except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise ValueError(
                f"The config.json of {source.name} has a value of the wrong type or range "
                f"({error}). Save the model again with transformers."
            ) from error
        tied = self.parts.tied and self._resolve_tie()
        self.plan = self._plan(options, tied)

        others = self.shapes.keys() - links.used(self.plan, self.shapes, source.name)
        others -= {self.head} if tied else set()
        others -= _matching(others, self.parts.buffers)
        self.ignored = sorted(_matching(others, self.parts.ignored))
        self.kept = sorted(_matching(others, [*self.parts.ignored, *self.parts.unneeded]))
        if unknown := sorted(others.difference(self.kept)):
            raise ValueError(
                f"{source.name} holds {links.listed(unknown)}, for which a "
                f"{config['model_type']} model has no place. Load one without such additions."
            )

    def tensor(self, name: str) -> np.ndarray:
        stored = self._tensors.read(self._stored_names[name])
        return stored.T if name in self.conv1d else stored

    def as_stored(self, name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
        """The inverse of ``tensor``: the name and the array to write."""
        return self._stored_names[name], tensor.T.copy() if name in self.conv1d else tensor

    def by_canonical_name(self, stored: Collection[str]) -> dict[str, str]:
        # A base model, such as LlamaModel, saves its tensors without the root's prefix.
        root = f"{self.family.root}."
        prefix = "" if any(name.startswith(root) for name in stored) else root
        found: dict[str, str] = {}
        for name in stored:
            is_head = _respelt(name).removesuffix(".weight") == self.family.head
            canonical = _respelt(name if is_head else prefix + name)
            if found.setdefault(canonical, name) != name:
                raise ValueError(
                    f"The checkpoint holds both {found[canonical]} and {name}, which name the same "
                    "weight. Save the model again with transformers."
                )
        return found

    def _plan(self, options: Config, tied: bool) -> Any:
        names, shape = Names(self.shapes), (options.size("vocab_size"), options.size("hidden_size"))
        names.require_tensor(self.embedding, shape)
        if self.family.encoder:
            return self.parts.body()
        embedding = names.tensor(self.embedding, transposed=False)
        if tied:
            return CausalLM(embedding, self.parts.body())
        names.require_tensor(self.head, shape)
        head = OutputHead((names.tensor(self.head, transposed=False),))
        return CausalLM(embedding, self.parts.body(), head)

    def _resolve_tie(self) -> bool:
        """Whether weights that the config ties are really one tensor, as ``transformers`` decides.

        They may be stored under either name. If both are stored and differ, they are not tied.
        """
        if self.head not in self.shapes:
            return True
        if self.embedding in self.shapes:
            return np.array_equal(self.tensor(self.head), self.tensor(self.embedding))
        self._stored_names[self.embedding] = self._stored_names.pop(self.head)
        self.shapes[self.embedding] = self.shapes.pop(self.head)
        return True


def _matching(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)}


def _respelt(name: str) -> str:
    for other, usual in _SPELLINGS.items():
        name = name.replace(other, usual)
    return name
