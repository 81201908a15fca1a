"""Selects the back end that runs a call, and records why the others declined."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, cast, get_args

import jax

Kernel = Literal["auto", "native", "xla"]
"""The ``kernel=`` choices of an operation that has a C++ kernel and a plain JAX definition."""
KERNELS: tuple[str, ...] = get_args(Kernel)

# These are part of jit's cache key, so a function is traced again when either changes.
_turned_off = jax.make_user_context(False)
_listener = jax.make_user_context(None)


class Refusal(NamedTuple):
    """Why a back end declines a call."""

    problem: str
    """The rest of a sentence that begins with the back end's name."""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}" if self.remedy else self.problem


class Unsupported(ValueError):
    """The requested back end cannot run this call, although the operation's definition can."""

    def __init__(self, kernel: str, refusal: Refusal, definition: str) -> None:
        super().__init__(kernel, refusal, definition)

    def __str__(self) -> str:
        return self.worded('kernel="{}"')

    def worded(self, choice: str) -> str:
        """Returns the message, with each back end's name written as ``choice.format(name)``."""
        kernel, (problem, remedy), definition = self.args
        either = f"{remedy}, or pass" if remedy else "Pass"
        return f"{choice.format(kernel)} {problem}. {either} {choice.format(definition)}."


class KernelChoice(NamedTuple):
    """The back end that runs a call, and why it was chosen.

    Attributes:
        kernel: The back end's name.
        declined: For each back end that was tried before it, the reason that it declined, and any
            remedy.
    """

    kernel: str
    declined: dict[str, str]


class Backend(Protocol):
    """A module with these two functions. ``call`` is the operation's named tuple of arguments."""

    def declines(self, call: Any) -> Refusal | None:
        """Returns why it cannot run the call (or under "auto", should not), or else None."""

    def run(self, call: Any) -> Any: ...


class Backends(NamedTuple):
    """An operation's back ends. Each is a module in one package, imported on first use.

    Attributes:
        operation: The operation's name, as ``which_kernels`` reports it.
        package: The package's name.
        names: The back ends, in the order that "auto" tries them. The last is the definition, in
            plain JAX, and accepts every call.
    """

    operation: str
    package: str
    names: tuple[str, ...] = KERNELS[1:]

    def load(self, name: str) -> Backend:
        return cast(Backend, importlib.import_module(f"{self.package}.{name}"))

    def choose(self, asked: str, call: object) -> KernelChoice:
        """Returns the first back end that accepts the call. Raises if a named one declines."""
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
    """Reports which back end each operation inside a call would use, without running anything.

    The function may be an operation, a layer or a whole training step. As with ``which_kernel``,
    the answer is for the default device.

    Returns:
        A list of ``(operation name, KernelChoice)`` pairs, in call order and without duplicates.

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
    """A context in which ``kernel="auto"`` always picks plain JAX, inside layers and cells too.

    It applies to the calls that this thread makes or traces, including those in ``jit`` functions.

    Examples:
        >>> x = sk.pack([np.ones((5, 2, 4))])
        >>> with sk.without_kernels():
        ...     sk.which_kernels(sk.attend, x, x)[0][1].kernel
        'xla'
    """
    with _turned_off(True):
        yield


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    """A context for tracing code that a kernel will take over, such as a cell's step.

    Its operations take their plain JAX forms, and ``which_kernels`` does not list them.
    """
    with _turned_off(True), _listener(None):
        yield
