"""Where a model's files come from: a local folder, or one commit of a repository on the hub."""

import collections
import glob
import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

# The files that are saved beside the weights. They are listed by name because the saved folder may
# be published, and a loose pattern would also match a user's access tokens and logs.
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer.model", "tokenizer.model.v[0-9]"),
    *("tiktoken.model", "tekken.json", "spiece.model", "vocab.json", "vocab.txt"),
)
_COMPANIONS = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("generation_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
    # What sentence-transformers adds to an encoder.
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[0-9]_Pooling/config.json", "[0-9]_Dense/config.json", "[0-9]_Dense/model.safetensors"),
    *(
        stem + suffix
        for stem in ("LICENSE", "LICENSE-MODEL", "LICENSE-APACHE", "LICENSE-MIT", "NOTICE")
        for suffix in ("", ".md", ".txt")
    ),
)

# For each name on the hub, the (revision asked for, commit) of every load in this process. A model
# is a plain pytree, so it cannot remember where it came from.
_LOADED: dict[str, set[tuple[str, str]]] = collections.defaultdict(set)


def library(name: str) -> Any:
    """Imports an optional dependency."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        remedy = "In seqkit's folder, run: pip install '.[pretrained]'"
        raise ImportError(f"Pretrained models need {error.name}. {remedy}") from error


class Source:
    """A model's files. On the hub, the revision is resolved once, so all come from one commit.

    Attributes:
        name: The folder or the repository, as the user gave it.
        folder: Where the files are on this machine.
        commit: The commit's hash, or None for a local folder.
    """

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, config: str = "config.json"
    ) -> None:
        self.name, self._revision = os.fspath(name), revision
        self.folder = Path(self.name).expanduser()
        self.commit: str | None = None
        if not self.folder.is_dir():
            self.folder = self._download([config], revision)
            self.commit = self.folder.name
        elif revision is not None:
            raise ValueError(
                f"revision is {revision!r}, but {self.name} is a local folder. Leave revision out."
            )

    @classmethod
    def as_loaded(cls, name: str | os.PathLike[str], revision: str | None) -> "Source":
        """The commit that this process loaded, or else the one in the hub's local cache."""
        name = os.fspath(name)
        if Path(name).expanduser().is_dir():
            return cls(name, revision)
        commits = {commit for asked, commit in _LOADED[name] if revision in (None, asked)}
        if len(commits) > 1:
            raise ValueError(
                f"Several commits of {name} were loaded: {', '.join(sorted(commits))}. "
                "Pass the one that the model came from as revision."
            )
        return cls(name, commits.pop() if commits else _cached_commit(name, revision) or revision)

    def record_load(self) -> None:
        """Lets ``as_loaded`` find this commit after its branch has moved."""
        if self.commit is not None:
            _LOADED[self.name].add((self._revision or "main", self.commit))

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """The local paths of some files. One that the source lacks does not exist."""
        for name in names:
            if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
                raise ValueError(
                    f"{self.name} refers to the file {name!r}, which is not inside its folder. "
                    "Save the model again with transformers."
                )
        paths = [self.folder / name for name in names]
        if self.commit is not None and not all(path.exists() for path in paths):
            self._download([glob.escape(name) for name in names], self.commit)
        return paths

    def companions(self) -> list[Path]:
        """Fetches the files that are saved beside the weights, and returns their local paths."""
        if self.commit is not None:
            self._download(_COMPANIONS, self.commit)
            if not self._matching(_VOCABULARIES):
                # If the hub is unreachable, its client may return an incomplete cached folder.
                # This call then raises, and it succeeds if the model really has no tokenizer.
                self._call_hub("list_repo_files", revision=self.commit)
        return self._matching(_COMPANIONS)

    def prepare_for_saving(self) -> None:
        """Fetches the companions now, so that a failure comes before training and not after it."""
        try:
            self.companions()
        except FileNotFoundError:
            if not library("huggingface_hub.constants").HF_HUB_OFFLINE:
                raise
            warnings.warn(
                f"HF_HUB_OFFLINE is set, and the cache lacks some files of {self.name} that "
                f"save_pretrained copies. To save without them, pass like={str(self.folder)!r}.",
                stacklevel=4,
            )

    def _matching(self, patterns: Sequence[str]) -> list[Path]:
        paths = {path for pattern in patterns for path in self.folder.glob(pattern)}
        return sorted(path for path in paths if path.is_file())

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        options = {"revision": revision, "allow_patterns": list(patterns)}
        return Path(self._call_hub("snapshot_download", **options))

    def _call_hub(self, function: str, **options: Any) -> Any:
        call = getattr(library("huggingface_hub"), function)
        try:
            return call(self.name, **options)
        except Exception as error:  # The client lets through the errors of its HTTP library.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise FileNotFoundError(
                f"{self.name} is not a folder, and downloading it from the hub failed: {cause}. "
                "Check the name, the revision, the network, and for a gated model HF_TOKEN."
            ) from error


def _cached_commit(name: str, revision: str | None) -> str | None:
    hub = library("huggingface_hub")
    try:
        path = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # Not a valid name. The download reports that.
        return None
    return Path(path).parent.name if isinstance(path, str) else None
