"""LoRA adapters in the file format of Hugging Face's PEFT.

PEFT has an adapter for each ``Linear`` module, and seqkit has one for each matrix. A matrix may
join several modules, or hold only some rows of one. Either way the updates are added up, and a sum
of low-rank updates is one update of a higher rank, so the conversion is exact in both directions.
"""

import collections
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqkit._base.arrays import wide
from seqkit.interop.pretrained import files
from seqkit.interop.pretrained.checkpoint import Checkpoint
from seqkit.interop.pretrained.links import Link, listed
from seqkit.interop.pretrained.source import Source
from seqkit.layers.weights import check_adapter
from seqkit.ops.matmul.lora import Adapter

_PREFIX = "base_model.model."
# The options that are read here, or that do not change what a trained adapter computes. Any other
# that is set is refused, since PEFT keeps gaining variants of LoRA.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "fan_in_fan_out"),
}
# Other initialisations, such as PiSSA, change the base model's weights.
_ALLOWED: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def save_adapter(
    adapters: Mapping[str, Adapter],
    folder: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str],
) -> None:
    """Writes adapters to a folder that ``peft.PeftModel.from_pretrained`` can load.

    Args:
        adapters: From ``sk.init_lora`` or ``load_adapter``, for a model from ``load_pretrained``
            or ``load_encoder``. This format has no adapter on an embedding: use ``sk.save``.
        folder: A new or empty folder. It appears only when it is complete.
        like: The name or the folder that the base model was loaded from.
    """
    target = files.new_folder(folder)
    if not isinstance(adapters, Mapping) or not adapters:
        raise TypeError("adapters is not a dict of adapters. Pass what sk.init_lora returns.")
    source = Source.as_loaded(like, None)
    stored = Checkpoint(source)
    links, terms = _links(stored), collections.defaultdict(list)
    for path, adapter in adapters.items():
        if path not in links:
            raise ValueError(
                f"adapters has {path!r}, which is not a projection of {source.name}. Pass the "
                "base model as like, or use sk.save."
            )
        link = links[path]
        pieces = list(_pieces(link, stored))
        shape = stored.shapes[link.pieces[0][0]][1], pieces[-1][2].stop
        check_adapter(path, adapter, shape if link.transposed else shape[::-1])
        a, b = _factors(adapter, link)
        for module, rows, columns in pieces:
            spread = np.zeros((len(b), stored.shapes[f"{module}.weight"][0]), b.dtype)
            spread[:, rows] = b[:, columns]
            terms[module].append((a, spread, adapter.scale))

    tensors, sizes, family = {}, {}, stored.family
    for module, each in terms.items():
        a, b, scale = _sum(each)
        if family.peft_root is not None and module.startswith(f"{family.root}."):
            module = family.peft_root + module.removeprefix(f"{family.root}.")
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(a.T)
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(b.T)
        sizes[module] = len(b), scale * len(b)
    ((rank, alpha), _), *_ = collections.Counter(sizes.values()).most_common()
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if family.encoder else "CAUSAL_LM",
        "fan_in_fan_out": bool(stored.conv1d),
        "base_model_name_or_path": source.name,
        "revision": source.commit,
        "target_modules": sorted(sizes),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: r for module, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {module: a for module, (_, a) in sizes.items() if a != alpha},
    }
    files.write_adapter(target, config, tensors)


def load_adapter(
    name_or_folder: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str],
    revision: str | None = None,
) -> dict[str, Adapter]:
    """Reads a LoRA adapter that PEFT or ``save_adapter`` wrote, for ``sk.with_lora``.

    Each module may have its own rank and alpha, and rsLoRA works. Variants that compute something
    else, such as DoRA, and adapters that also train biases or embeddings, are refused.

    Args:
        name_or_folder: A local folder, or else a repository's name on the Hugging Face hub.
        like: The name or the folder that the base model was loaded from.
        revision: The adapter's branch, tag or commit hash on the hub.
    """
    source = Source(name_or_folder, revision, files.ADAPTER_CONFIG)
    config, tensors = files.read_adapter(source)
    _require_plain_lora(source.name, config)
    modules, adapters = _modules(source.name, config, tensors), {}
    stored = Checkpoint(Source.as_loaded(like, None))
    modules = {name: modules[at] for name, at in stored.by_canonical_name(modules).items()}
    unused = set(modules)
    for path, link in _links(stored).items():
        pieces, terms = list(_pieces(link, stored)), []
        for module, rows, columns in pieces:
            if module in modules:
                a, b, scale = modules[module]
                if (shape := stored.shapes[f"{module}.weight"]) != (b.shape[1], len(a)):
                    raise ValueError(
                        f"{source.name} adapts {module} as {(b.shape[1], len(a))}, but in {like} "
                        f"it is {shape}. Pass the adapter's base model as like."
                    )
                # Where a module is split, drop the ranks that only its other part uses.
                needed = b[:, rows].any(axis=1) | ~b.any(axis=1)
                needed = needed if needed.any() else ~needed
                spread = np.zeros((needed.sum(), pieces[-1][2].stop), b.dtype)
                spread[:, columns] = b[needed][:, rows]
                terms.append((a[:, needed], spread, scale))
                unused.discard(module)
        if terms:
            a, b, scale = _sum(terms)
            a, b = (a, b) if link.transposed else (b.T, a.T)
            adapters[path] = Adapter(jnp.asarray(a), jnp.asarray(b), scale)
    if unused:
        raise ValueError(
            f"{source.name} adapts {listed(sorted(unused))}, for which {like} has no separate "
            "projection. Pass the adapter's base model as like, or merge the adapter with PEFT."
        )
    return adapters


Term = tuple[np.ndarray, np.ndarray, float]
"""An update ``scale * a @ b`` to a matrix ``[inputs, outputs]``, as ``(a, b, scale)``."""


def _links(stored: Checkpoint) -> dict[str, Link]:
    """The link of each matrix that is made of ``Linear`` modules, by its path in the model."""
    return {
        jax.tree_util.keystr(path): link
        for path, link in jax.tree.leaves_with_path(stored.plan)
        for name, _ in link.pieces[:1]
        if name.endswith(".weight") and len(stored.shapes[name]) == 2
        if link.transposed or name == stored.head  # The others are embeddings.
    }


def _pieces(link: Link, stored: Checkpoint) -> Iterator[tuple[str, np.ndarray, slice]]:
    """Each module of a matrix, the module's outputs that it takes, and where it puts them."""
    start = 0
    for name, selection in link.pieces:
        rows = np.arange(stored.shapes[name][0])[selection]
        yield name.removesuffix(".weight"), rows, slice(start, start + len(rows))
        start += len(rows)


def _factors(adapter: Adapter, link: Link) -> tuple[np.ndarray, np.ndarray]:
    a, b = (np.asarray(each).astype(wide(each.dtype)) for each in (adapter.a, adapter.b))
    return (a, b) if link.transposed else (b.T, a.T)


def _sum(terms: Sequence[Term]) -> Term:
    """One update that is the sum of several. Those with the same ``a`` add nothing to the rank."""
    scale, firsts, seconds = terms[0][2], list[np.ndarray](), list[np.ndarray]()
    for a, b, own_scale in terms:
        b = b * (own_scale / scale)
        if same := [i for i, first in enumerate(firsts) if np.array_equal(first, a)]:
            seconds[same[0]] += b
        else:
            firsts.append(a)
            seconds.append(b)
    return np.hstack(firsts), np.vstack(seconds), scale


def _require_plain_lora(name: str, config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"{name} has peft_type={config.get('peft_type')!r}. Load a LoRA adapter.")
    for option, value in config.items():
        if value and option not in _KNOWN and value not in _ALLOWED.get(option, ()):
            raise ValueError(
                f"{name} has {option}={value!r}, which seqkit does not support. Merge the adapter "
                "with PEFT's merge_and_unload, save the model, and use load_pretrained."
            )


def _modules(
    name: str, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> dict[str, Term]:
    """Each module's update, by the module's name."""
    pairs: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, tensor in tensors.items():
        found = re.fullmatch(rf"{re.escape(_PREFIX)}(.+)\.lora_([AB])\.weight", key)
        if not found or tensor.ndim != 2:
            raise ValueError(
                f"{name} holds {key}, which is not a LoRA factor of a projection. Merge the "
                "adapter with PEFT's merge_and_unload, or save it with save_embedding_layers=False."
            )
        pairs[found[1]][found[2]] = tensor.astype(wide(tensor.dtype)).T
    if not pairs:
        raise ValueError(f"{name} holds no tensors. Save the adapter again.")
    modules = {}
    for module, pair in pairs.items():
        rank = _option(config, module, "r", "rank_pattern")
        if len(pair) != 2 or not pair["A"].shape[1] == len(pair["B"]) == rank:
            raise ValueError(
                f"{name} lacks two factors of rank {rank} for {module}. Save it again."
            )
        alpha = _option(config, module, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        modules[module] = pair["A"], pair["B"], scale
    return modules


def _option(config: Mapping[str, Any], module: str, name: str, patterns: str) -> float:
    """A module's rank or alpha. The first pattern that matches the end of its name wins."""
    overrides = (config.get(patterns) or {}).items()
    matching = (value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", module))
    value = next(matching, config.get(name, 8))
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"The adapter's {name} for {module} is {value!r}. Set a number above 0.")
    return value
