"""Which of an operation's back ends runs a call, and how the others say no."""

import importlib
from typing import Any, NamedTuple, Protocol, cast


class Refusal(NamedTuple):
    problem: str
    """It completes a sentence that begins with the back end's name."""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}" if self.remedy else self.problem


class Unsupported(ValueError):
    """The back end that was asked for cannot run a call that the operation's definition can."""

    def __init__(self, kernel: str, refusal: Refusal, definition: str) -> None:
        super().__init__(kernel, refusal, definition)

    def __str__(self) -> str:
        return self.worded('kernel="{}"')

    def worded(self, choice: str) -> str:
        """The message, for a user who picks a kernel by writing ``choice.format(name)``."""
        kernel, (problem, remedy), definition = self.args
        either = f"{remedy}, or pass" if remedy else "Pass"
        return f"{choice.format(kernel)} {problem}. {either} {choice.format(definition)}."


class KernelChoice(NamedTuple):
    """Which back end runs a call.

    Attributes:
        kernel: Its name.
        declined: For each back end that was tried before it, why it declined, and any remedy.
    """

    kernel: str
    declined: dict[str, str]


class Backend(Protocol):
    """A module with these two functions. A call is the operation's own tuple of arguments."""

    def declines(self, call: Any) -> Refusal | None:
        """Why it cannot take the call, or under "auto" why it should not."""

    def run(self, call: Any) -> Any: ...


class Backends(NamedTuple):
    """An operation's back ends, each a module of one package, which is imported on first use.

    Attributes:
        package: Its name.
        names: In the order that "auto" tries them. The last is the definition, in plain JAX, and
            takes every call.
    """

    package: str
    names: tuple[str, ...]

    def load(self, name: str) -> Backend:
        return cast(Backend, importlib.import_module(f"{self.package}.{name}"))

    def choose(self, asked: str, call: object) -> KernelChoice:
        """The first back end that accepts the call. One that was asked for must accept it."""
        refusals: dict[str, Refusal] = {}
        for name in self.names if asked == "auto" else [asked]:
            if (refusal := self.load(name).declines(call)) is None:
                return KernelChoice(name, {other: str(why) for other, why in refusals.items()})
            refusals[name] = refusal
        raise Unsupported(asked, refusals[asked], self.names[-1])

    def run(self, asked: str, call: object) -> Any:
        return self.load(self.choose(asked, call).kernel).run(call)
