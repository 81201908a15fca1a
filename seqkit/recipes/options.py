"""A recipe's options are a dataclass. This gives them their help, limits and flags."""

import argparse
import dataclasses
import math
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from seqkit.recipes.errors import InputError
from seqkit.rnn.gru import GRU
from seqkit.rnn.lstm import LSTM
from seqkit.rnn.mingru import MinGRU

CELLS = {"lstm": LSTM, "gru": GRU, "mingru": MinGRU}


class Limit(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


POSITIVE = Limit(lambda value: 0 < value < math.inf, "a number above 0")
NOT_NEGATIVE = Limit(lambda value: 0 <= value < math.inf, "0 or more")
SHARE = Limit(lambda value: 0 <= value < 1, "a number from 0 up to, but not including, 1")
SEED = Limit(lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647")


def option(
    default: Any, help: str, limit: Limit | None = None, *, choices: Collection[str] | None = None
) -> Any:
    """A dataclass field that is also a command-line flag."""
    if choices is not None:
        limit = Limit(choices.__contains__, "one of " + ", ".join(choices))
    metadata = {"help": help, "limit": limit, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What every recipe takes."""

    out: Path | None = option(None, "a folder for metrics.json and any profile")
    encoding: str | None = option(None, "of the input files, if not UTF-8 or UTF-16")
    dtype: str = option(
        "float32",
        "to multiply in; weights stay float32",
        choices=("float32", "bfloat16", "float16"),
    )
    seed: int = option(0, "for the weights, the order of the data and dropout", SEED)
    profile: str | None = option(
        None, "profile with cProfile, or take a JAX trace", choices=("python", "device")
    )
    quiet: bool = option(False, "print nothing but the result")
    coordinator: str | None = option(None, "HOST:PORT of process 0, to train in several processes")
    num_processes: int | None = option(None, "how many processes there are", POSITIVE)
    process_id: int | None = option(None, "which process this is, from 0", NOT_NEGATIVE)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, limit = getattr(self, field.name), field.metadata["limit"]
            if value is not None and limit and not limit.allows(value):
                raise InputError(f"{_flag(field.name)} is {value!r}. Pass {limit.wanted}.")
            if value is not None and _value_type(field) is Path:
                object.__setattr__(self, field.name, Path(value))


def add_flags(parser: argparse.ArgumentParser, options: type[RunOptions]) -> None:
    """Adds a flag for each field, the recipe's own first."""
    shared = {field.name for field in dataclasses.fields(RunOptions)}
    for field in sorted(dataclasses.fields(options), key=lambda field: field.name in shared):
        kind, help = _value_type(field), field.metadata["help"]
        if kind is bool:
            parser.add_argument(_flag(field.name), action="store_true", help=help)
            continue
        parser.add_argument(
            _flag(field.name),
            type=kind,
            default=field.default,
            choices=field.metadata["choices"],
            metavar=None if field.metadata["choices"] else _METAVARS[kind],
            help=help if field.default is None else f"{help} (default: {field.default})",
        )
    for alias, profile in (("--use_cprof", "python"), ("--use_nvprof", "device")):
        help = f"Paddle's name for --profile {profile}"
        parser.add_argument(alias, action="store_const", dest="profile", const=profile, help=help)


_METAVARS = {int: "N", float: "X", str: "NAME", Path: "PATH"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value_type(field: dataclasses.Field[Any]) -> Any:
    """``int`` for both ``int`` and ``int | None``, and ``str`` for a choice."""
    if field.metadata["choices"]:
        return str
    return (typing.get_args(field.type) or [field.type])[0]
