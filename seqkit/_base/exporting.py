"""Lets ``jax.export`` serialise seqkit's pytrees. The names that they get are a stored format."""

import dataclasses
import json
from collections.abc import Callable

import jax


def register(kind: type, rebuild: Callable[[], object] | None = None) -> None:
    """For a named tuple, a dataclass, or a class whose auxiliary data ``rebuild`` can make."""
    name = f"seqkit.{kind.__name__}"
    if rebuild is None and not dataclasses.is_dataclass(kind):
        jax.export.register_namedtuple_serialization(kind, serialized_name=name)
        return

    def refuse(option: object) -> None:
        raise TypeError(
            f"A {kind.__name__} whose option is {option!r} cannot be serialised. Name a built-in "
            "activation, or close over the layer and do not make it an argument."
        )

    def dump(options: object) -> bytes:
        return b"" if rebuild else json.dumps(options, default=refuse).encode()

    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=name,
        serialize_auxdata=dump,
        deserialize_auxdata=lambda data: rebuild() if rebuild else _tuples(json.loads(data)),
    )


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
