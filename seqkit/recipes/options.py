"""Declares a recipe's options as dataclass fields, with help, limits and command-line flags."""

import argparse
import dataclasses
import functools
import math
import numbers
import os
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import seqkit as sk
from seqkit._base.folders import is_url
from seqkit.recipes.errors import InputError
from seqkit.rnn.backends import KERNELS

CellType = type[sk.LSTM] | type[sk.GRU] | type[sk.MinGRU]
CELLS: dict[str, CellType] = {"lstm": sk.LSTM, "gru": sk.GRU, "mingru": sk.MinGRU}


class Limit(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


POSITIVE = Limit(lambda value: 0 < value < math.inf, "a number above 0")
# Far more than fits in memory. A wider layer could overflow XLA's byte count, which aborts.
WIDTH = Limit(lambda value: 0 < value <= 10**8, "a number above 0, and at most 100000000")
NOT_NEGATIVE = Limit(lambda value: 0 <= value < math.inf, "0 or more")
FRACTION = Limit(lambda value: 0 <= value < 1, "a number from 0 up to, but not including, 1")
PROBABILITY = Limit(lambda value: 0 < value <= 1, "a number above 0, and at most 1")
SEED = Limit(lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647")


class UnsetInt(int):
    """A default that ``with_defaults`` may replace, unlike the same number given by the user."""


class UnsetFloat(float):
    """The same as ``UnsetInt``, for a float."""


# What an option affects. "model" options are saved and cannot change when a run resumes. "data"
# options are saved but may be passed again. "use" options are not saved.
Role = Literal["model", "data", "use"]


def option(
    default: object,
    help: str,
    limit: Limit | None = None,
    *,
    choices: Collection[str] | None = None,
    role: Role = "model",
    before: object = None,
) -> Any:
    """Declares a dataclass field that is also a command-line flag.

    ``before`` is the value to assume for a run that was saved before this option existed, if that
    differs from the default.
    """
    if choices is not None:
        limit = Limit(choices.__contains__, "one of " + ", ".join(choices))
    metadata = {"help": help, "limit": limit, "choices": choices, "role": role, "before": before}
    return dataclasses.field(default=default, metadata=metadata)


data_option = functools.partial(option, None, role="data")
use_option = functools.partial(option, role="use")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that all recipes share."""

    out: Path | None = use_option(None, "a folder for the model, metrics.json and any profile")
    resume: bool = use_option(False, "continue from the last checkpoint in --out, with its options")
    overwrite: bool = use_option(False, "replace a run that is in --out")
    save_every: int = use_option(1000, "steps between checkpoints within an epoch", POSITIVE)
    encoding: str | None = data_option("the encoding of the input files, if not UTF-8 or UTF-16")
    dtype: str = option(
        "float32",
        "the dtype of matmuls; weights stay float32",
        choices=("float32", "bfloat16", "float16"),
    )
    seed: int = option(0, "the seed for initialisation, shuffling and dropout", SEED)
    kernel: str = use_option(
        "auto", "the back end for the recurrent layers", choices=(*KERNELS, "xla")
    )
    deterministic: bool = use_option(
        False, "on a GPU, make runs bitwise reproducible, at some cost in speed"
    )
    no_compiler_options: bool = use_option(False, "on a GPU, leave out sk.compiler_options()")
    profile: str | None = use_option(
        None, "profile with cProfile, or take a JAX trace", choices=("python", "device")
    )
    quiet: bool = use_option(False, "print nothing but the result")
    coordinator: str | None = use_option(
        None, "HOST:PORT of process 0, to train in several processes"
    )
    num_processes: int | None = use_option(None, "how many processes there are", POSITIVE)
    process_id: int | None = use_option(None, "which process this is, from 0", NOT_NEGATIVE)

    if TYPE_CHECKING:  # Every recipe declares these itself, with its own defaults and help.

        @property
        def cell(self) -> str: ...
        @property
        def hidden_dim(self) -> int: ...

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        if self.resume and self.overwrite:
            raise InputError("--resume keeps a run and --overwrite replaces it. Pass only one.")
        if self.resume and self.out is None:
            raise InputError("--resume needs the run's folder. Pass it as --out.")

    def of_role(self, role: Role) -> dict[str, object]:
        """Returns the values of the options that have this role, ready for JSON."""
        names = (f.name for f in dataclasses.fields(self) if f.metadata["role"] == role)
        values = {name: getattr(self, name) for name in names}
        return {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}


OptionsT = TypeVar("OptionsT", bound=RunOptions)


def _checked(field: dataclasses.Field[object], value: Any) -> Any:
    """Validates a value and converts it to the field's type. Python callers can pass any type."""
    if value is field.default:
        return value
    kind, limit = _value_type(field), field.metadata["limit"]
    accepted, wanted = _ACCEPTED[kind]
    if not isinstance(value, accepted):
        raise InputError(f"{flag(field.name)} is {value!r}. Pass {wanted}.")
    if kind is Path and is_url(value):
        raise InputError(f"{flag(field.name)} is a URL. Pass a local or mounted path.")
    if limit and not limit.allows(value):
        raise InputError(f"{flag(field.name)} is {value!r}. Pass {limit.wanted}.")
    return Path(value).expanduser() if kind is Path else kind(value)


def with_defaults(options: OptionsT, defaults: Mapping[str, object]) -> OptionsT:
    """Replaces each unset option by its entry in ``defaults``, or else by its own default."""
    unset = {n: v for n, v in vars(options).items() if isinstance(v, UnsetInt | UnsetFloat)}
    changes: dict[str, Any] = {name: defaults.get(name, v.real) for name, v in unset.items()}
    return dataclasses.replace(options, **changes)


def add_flags(parser: argparse.ArgumentParser, options: type[RunOptions]) -> None:
    """Adds a flag for each field. The recipe's own flags come before the shared ones."""
    shared = {field.name for field in dataclasses.fields(RunOptions)}
    for field in sorted(dataclasses.fields(options), key=lambda field: field.name in shared):
        kind, help = _value_type(field), field.metadata["help"]
        if kind is bool:
            parser.add_argument(flag(field.name), action="store_true", help=help)
            continue
        parser.add_argument(
            flag(field.name),
            type=kind,
            choices=field.metadata["choices"],
            metavar=None if field.metadata["choices"] else _METAVARS[kind],
            help=help if field.default is None else f"{help} (default: {field.default})",
        )
    for alias, profile in (("--use_cprof", "python"), ("--use_nvprof", "device")):
        help = f"Paddle's name for --profile {profile}"
        parser.add_argument(alias, action="store_const", dest="profile", const=profile, help=help)


_ACCEPTED: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    Path: (str | os.PathLike, "a path"),
}
_METAVARS = {int: "N", float: "X", str: "NAME", Path: "PATH"}


def as_saved(options: type[RunOptions], saved: dict[str, object]) -> dict[str, object]:
    """Returns a run's saved options, filling in the ``before`` value of any added since."""
    earlier = {field.name: field.metadata["before"] for field in dataclasses.fields(options)}
    return {name: value for name, value in earlier.items() if value is not None} | saved


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value_type(field: dataclasses.Field[object]) -> Any:
    """``int`` for both ``int`` and ``int | None``, and ``str`` for a choice."""
    if field.metadata["choices"]:
        return str
    return (typing.get_args(field.type) or [field.type])[0]
