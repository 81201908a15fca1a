"""Gives public classes their public names, so that pickles survive moves between modules."""

import contextlib
import inspect
import sys
import typing

DEFINED_IN: dict[type, str] = {}
"""The module that holds each published class's source, which ``__module__`` no longer tells."""


def publish_classes(package: str) -> None:
    """Sets ``__module__``, which pickle stores, to ``package`` on each class in its ``__all__``."""
    namespace = vars(sys.modules[package])
    for name in namespace["__all__"]:
        kind = namespace.get(name)
        if isinstance(kind, type) and kind not in DEFINED_IN:
            _resolve_annotations(kind)
            DEFINED_IN[kind] = kind.__module__
            kind.__module__ = package


def _resolve_annotations(kind: type) -> None:
    """``typing.get_type_hints`` looks up string annotations in ``__module__``, so do it first."""
    with contextlib.suppress(NameError):  # A name that is imported only for type checkers.
        hints = typing.get_type_hints(kind, include_extras=True)
        kind.__annotations__ = {name: hints[name] for name in inspect.get_annotations(kind)}
