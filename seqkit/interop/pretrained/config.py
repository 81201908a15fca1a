"""A checkpoint's options, and the refusal of those that we lack."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any


class Config(dict[str, Any]):
    """An option that is null counts as left out."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__((name, value) for name, value in options.items() if value is not None)

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"config.json has no {name}. Save the model again with transformers.")

    def one_of(self, name: str, known: Collection[object], default: object) -> Any:
        return require_known(name, self.get(name, default), known)

    def require_silu(self) -> None:
        self.one_of("hidden_act", ("silu", "swish"), "silu")


def require_known(name: str, value: Any, known: Collection[object]) -> Any:
    if value not in list(known):
        choices = " or ".join(map(repr, known))
        raise ValueError(f"The model has {name}={value!r}, and seqkit runs only {choices}.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}. Fetch it again.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} does not hold a JSON object. Fetch it again.")
    return found


def number(value: Any) -> float:
    """``transformers`` writes an infinity as an object."""
    return float(value["__float__"] if isinstance(value, dict) else value)
