"""The tokens with which a published model ends its answers."""

import os
from typing import Any

from seqkit.interop.pretrained import files
from seqkit.interop.pretrained.config import read_json
from seqkit.interop.pretrained.source import Source


def load_end_tokens(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> tuple[int, ...]:
    """A model's end tokens, to pass to ``sk.generate`` as ``end``. No weights are downloaded.

    They are the ``eos_token_id`` of ``generation_config.json``, or if that has none, of
    ``config.json``. A chat model often has several, of which its tokenizer names only one.

    Args:
        name_or_folder: A local folder, or else a repository's name on the Hugging Face hub.
        revision: A branch, a tag or a commit hash on the hub. The default is the commit that this
            process loaded, or else the one in the local cache, or else "main".
    """
    source = Source.as_loaded(name_or_folder, revision)
    config, (path,) = files.read_config(source), source.fetch(["generation_config.json"])
    holders = read_json(path) if path.is_file() else None, config, config.get("text_config")
    given = (each.get("eos_token_id") for each in holders if isinstance(each, dict))
    found = next((each for each in given if each not in (None, [])), None)
    tokens: list[Any] = found if isinstance(found, list) else [found]
    if not all(type(token) is int and token >= 0 for token in tokens):
        raise ValueError(
            f"{source.name} has eos_token_id={found!r}, which is not a token's id or a list of "
            "them. Take the end token from its tokenizer."
        )
    return tuple(dict.fromkeys(tokens))
