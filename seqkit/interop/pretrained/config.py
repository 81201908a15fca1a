"""A checkpoint's ``config.json``: reading its values with checks, and refusing unsupported ones."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

DAMAGED = "{path} is damaged or cut short: {error}. Download it again."


class Config(dict[str, Any]):
    """The options of a model. One that is null counts as absent.

    Attributes:
        nulls: The names of the null options, for the few where ``transformers`` gives null a
            meaning of its own.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__((name, value) for name, value in options.items() if value is not None)
        self.nulls = options.keys() - self.keys()

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"config.json has no {name}. Save the model again with transformers.")

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills in the options that are absent. One that is null stays null."""
        return Config(defaults | dict.fromkeys(self.nulls) | self)

    def replace(self, **changes: Any) -> "Config":
        return Config(dict.fromkeys(self.nulls) | self | changes)

    def size(self, name: str, default: int | None = None) -> int:
        """A positive integer. Without a ``default`` it is required."""
        value = self[name] if default is None else self.get(name, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"config.json has {name}={value!r}. It must be a positive integer.")
        return value

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        """A finite number above 0, or with ``zero`` at least 0. Required without a ``default``."""
        value = self[name] if default is None else self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero):
            raise ValueError(f"config.json has {name}={value!r}. It must be a positive number.")
        return float(value)

    def one_of(self, name: str, known: Collection[object], default: object) -> Any:
        return require_known(name, self.get(name, default), known)

    def require_silu(self) -> None:
        self.one_of("hidden_act", ("silu", "swish"), "silu")

    def require_causal(self) -> None:
        """``transformers`` makes attention bidirectional if ``is_causal`` is false or null."""
        self.one_of("is_causal", [True], None if "is_causal" in self.nulls else True)

    def require_supported(self) -> None:
        """Refuses the options that change the results of any family, and that seqkit lacks."""
        for option in ("quantization_config", "quantization"):
            if option in self:
                raise ValueError(f"The model has a {option}. Load one that is not quantised.")
        if self.get("per_layer_config"):
            raise ValueError(
                "The model has a per_layer_config. Load one whose layers share their options."
            )
        self.require_causal()
        self.one_of("num_local_experts", [0], 0)
        if isinstance(text := self.get("text_config"), dict):
            Config(text).require_supported()


def require_known(name: str, value: Any, known: Collection[object]) -> Any:
    if value not in list(known):
        choices = " or ".join(map(repr, known))
        raise ValueError(f"The model has {name}={value!r}, and seqkit runs only {choices}.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(DAMAGED.format(path=path, error=error)) from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} does not hold a JSON object. Download it again.")
    return found


def decode_float(value: Any) -> float:
    """``transformers`` writes an infinity as ``{"__float__": "Infinity"}``."""
    return float(value["__float__"] if isinstance(value, dict) else value)
