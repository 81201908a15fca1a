"""A stored model, checked: its config fits its tensors, and every tensor is accounted for."""

import fnmatch

import numpy as np

from seqkit.interop.pretrained import files, granite, lfm2, links, llama, mamba, mamba2, qwen3_5
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.parts import Family
from seqkit.interop.pretrained.source import Source
from seqkit.layers.language import CausalLM
from seqkit.ops.losses.head import OutputHead

_FAMILIES = {
    "llama": Family(llama.model),
    "mamba": Family(mamba.model, "backbone", "embeddings"),
    "mamba2": Family(mamba2.model, "backbone", "embeddings"),
    "qwen3_5": Family(qwen3_5.with_vision),
    "qwen3_5_text": Family(qwen3_5.model),
    "granitemoehybrid": Family(granite.model),
    "lfm2": Family(lfm2.model),
}
HEAD = "lm_head.weight"
# Other spellings of a tensor's name, and the canonical ones.
_SPELLINGS = {"model.language_model.": "model.", "backbone.embedding.": "backbone.embeddings."}


class Checkpoint:
    """Tensors go by their canonical names here, whatever the files call them.

    Attributes:
        config: The contents of ``config.json``.
        embedding: The name of the embedding's tensor.
        stored_names: Each tensor's name in the files.
        shapes: Each tensor's shape.
        parts: The model's layers, with a ``Link`` for each weight.
        plan: The whole model in that form.
        ignored: The tensors that are not part of the language model.
    """

    def __init__(self, source: Source) -> None:
        self.config = files.read_config(source)
        config = Config(self.config)
        family = _FAMILIES[config.one_of("model_type", _FAMILIES, None)]
        config.require_supported()  # Before the weights are downloaded.
        self._tensors = files.Tensors(source, self.config)
        self.embedding = f"{family.root}.{family.embedding}.weight"
        self.stored_names = _by_canonical_name(list(self._tensors.shapes), family.root)
        self.shapes = {name: self._tensors.shapes[at] for name, at in self.stored_names.items()}

        names = Names(self.shapes)
        try:
            self.parts = family.build(config, names / family.root)
        except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise ValueError(
                f"The config.json of {source.name} has a value of the wrong type or range "
                f"({error}). Save the model again with transformers."
            ) from error
        tied = self.parts.tied and self._resolve_tie()
        text = Config(config["text_config"]) if config["model_type"] == "qwen3_5" else config
        for name in [self.embedding] if tied else [self.embedding, HEAD]:
            names.require_tensor(name, (text.size("vocab_size"), text.size("hidden_size")))
        head = None if tied else OutputHead((names.tensor(HEAD, transposed=False),))
        embedding = names.tensor(self.embedding, transposed=False)
        self.plan = CausalLM(embedding, self.parts.body(), head)

        others = self.shapes.keys() - {HEAD, *links.used(self.plan, self.shapes, source.name)}
        self.ignored = sorted({n for p in self.parts.ignored for n in fnmatch.filter(others, p)})
        if unknown := sorted(others.difference(self.ignored)):
            raise ValueError(
                f"{source.name} holds {links.listed(unknown)}, for which a "
                f"{config['model_type']} model has no place. Load one without such additions."
            )

    def tensor(self, name: str) -> np.ndarray:
        return self._tensors.read(self.stored_names[name])

    def _resolve_tie(self) -> bool:
        """Whether weights that the config ties are really one tensor, as ``transformers`` decides.

        They may be stored under either name. If both are stored and differ, they are not tied.
        """
        if HEAD not in self.shapes:
            return True
        if self.embedding in self.shapes:
            return np.array_equal(self.tensor(HEAD), self.tensor(self.embedding))
        self.stored_names[self.embedding] = self.stored_names.pop(HEAD)
        self.shapes[self.embedding] = self.shapes.pop(HEAD)
        return True


def _by_canonical_name(stored: list[str], root: str) -> dict[str, str]:
    # A base model, such as LlamaModel, saves its tensors without the root's prefix.
    prefix = "" if any(name.startswith(f"{root}.") for name in stored) else f"{root}."
    found: dict[str, str] = {}
    for name in stored:
        canonical = name if name == HEAD else prefix + name
        for other, usual in _SPELLINGS.items():
            canonical = canonical.replace(other, usual)
        if found.setdefault(canonical, name) != name:
            raise ValueError(
                f"The checkpoint holds both {found[canonical]} and {name}, which name the same "
                "weight. Save the model again with transformers."
            )
    return found
