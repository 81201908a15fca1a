"""Which of an operation's back ends runs a call, and how the others say no."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, cast, get_args

import jax

Kernel = Literal["auto", "native", "xla"]
"""The choices of an operation that has a kernel in C++ beside its definition."""
KERNELS: tuple[str, ...] = get_args(Kernel)

# jit knows of these two, so it traces again when one of them changes.
_turned_off = jax.make_user_context(False)
_listener = jax.make_user_context(None)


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
        operation: What ``which_kernels`` calls it.
        package: The package's name.
        names: In the order that "auto" tries them. The last is the definition, in plain JAX, and
            takes every call.
    """

    operation: str
    package: str
    names: tuple[str, ...] = KERNELS[1:]

    def load(self, name: str) -> Backend:
        return cast(Backend, importlib.import_module(f"{self.package}.{name}"))

    def choose(self, asked: str, call: object) -> KernelChoice:
        """The first back end that accepts the call. One that was asked for must accept it."""
        refusals: dict[str, Refusal] = {}
        for name in self.names if asked == "auto" else [asked]:
            if _turned_off.value and name not in (asked, self.names[-1]):
                refusal: Refusal | None = Refusal("is turned off by sk.without_kernels")
            else:
                refusal = self.load(name).declines(call)
            if refusal is None:
                return KernelChoice(name, {other: str(why) for other, why in refusals.items()})
            refusals[name] = refusal
        raise Unsupported(asked, refusals[asked], self.names[-1])

    def run(self, asked: str, call: object) -> Any:
        choice = self.choose(asked, call)
        if _listener.value:
            _listener.value(self.operation, choice)
        return self.load(choice.kernel).run(call)


def which_kernels(
    function: Callable[..., object], *args: object, **kwargs: object
) -> list[tuple[str, KernelChoice]]:
    """Says which back end each operation inside a call would use, and runs nothing.

    The function may be an operation, a layer or a whole training step. The answer holds where that
    of ``which_kernel`` does.

    Returns:
        Pairs of an operation's name and its choice, in the order met, and each only once.

    Examples:
        >>> x = sk.pack([np.ones((5, 2, 4))])
        >>> sk.which_kernels(sk.linear_attention, x, x, x, kernel="xla")
        [('linear_attention', KernelChoice(kernel='xla', declined={}))]
    """
    found: list[tuple[str, KernelChoice]] = []

    def call() -> None:
        function(*args, **kwargs)

    with _listener(lambda *pair: found.append(pair)):
        jax.eval_shape(call)
    return [pair for i, pair in enumerate(found) if pair not in found[:i]]


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Inside this, ``"auto"`` takes every operation's plain JAX form, in layers and cells too.

    It holds for the calls that this thread makes or traces, those of ``jit`` functions included.

    Examples:
        >>> x = sk.pack([np.ones((5, 2, 4))])
        >>> with sk.without_kernels():
        ...     sk.which_kernels(sk.attend, x, x)[0][1].kernel
        'xla'
    """
    with _turned_off(True):
        yield
