"""The ways to run ``dynamic_rnn``, and the choice among them. The scan defines the result.

A back end is a module with the two functions of ``Backend``, and a name in ``Kernel``.
"""

import importlib
from typing import Literal, NamedTuple, Protocol, cast, get_args

from seqkit.rnn.backends.call import Call, Refusal, Result, Unsupported

# "auto" tries the others in this order.
Kernel = Literal["auto", "native", "fused", "associative", "scan"]
KERNELS: tuple[str, ...] = get_args(Kernel)


class Backend(Protocol):
    def declines(self, call: Call) -> Refusal | None:
        """Why it cannot take the call, or under "auto" why it should not."""

    def run(self, call: Call) -> Result: ...


class KernelChoice(NamedTuple):
    """Which back end runs a call of ``dynamic_rnn``.

    Attributes:
        kernel: Its name.
        declined: For each back end that was tried before it, the reason why it declined.
    """

    kernel: str
    declined: dict[str, str]


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def choose(call: Call) -> KernelChoice:
    """The first back end that accepts the call. One that was asked for must accept it."""
    asked = call.options.kernel
    refusals: dict[str, Refusal] = {}
    for name in KERNELS[1:] if asked == "auto" else [asked]:
        if (refusal := load(name).declines(call)) is None:
            return KernelChoice(name, {other: why.problem for other, why in refusals.items()})
        refusals[name] = refusal
    raise Unsupported(asked, refusals[asked])
