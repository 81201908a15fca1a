"""Writes the reference, the list of flags and the snapshot of public signatures: ``make api``."""

import argparse
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import seqkit as sk
from seqkit.recipes.catalogue import RECIPES
from seqkit.recipes.cli import parser

ROOT = Path(__file__).parents[1]
REFERENCE, SNAPSHOT = ROOT / "docs" / "reference.md", ROOT / "tests" / "signatures.txt"
FLAGS = ROOT / "docs" / "flags.md"

# A name goes in the first section that matches its module.
SECTIONS = {
    "Batches": r"ragged|packing",
    "Losses": r"ops\.losses",
    "Spans": r"ops\.spans",
    "Sparse updates": r"optim",
    "Operations": r"ops",
    "Recurrent networks": r"rnn|kernels|_base\.hardware",
    "Layers": r"layers",
    "Decoding": r"decoding",
    "Checkpoints": r"checkpoint",
    "Other frameworks": r"interop",
    "Recipes": r"recipes",
}


def public(module: Any = sk, prefix: str = "sk") -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """A class's public methods and properties, those from bases that are not public included."""
    exported = [value for _, value in public() if value is not owner]
    bases = getattr(owner, "__mro__", ())
    own = [base for base in bases if base.__module__.startswith("seqkit") and base not in exported]
    for name in dict.fromkeys(name for base in own for name in vars(base)):
        member = inspect.getattr_static(owner, name)
        kinds = property | functools.cached_property | classmethod | staticmethod
        callable_ = inspect.isfunction(member) or isinstance(member, kinds)
        if callable_ and (name == "__call__" or not name.startswith("_")):
            yield name, getattr(owner, name)


def signature(name: str, value: Any) -> str:
    """The name, with its parameters' names, kinds and defaults."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    given = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return name + re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(inspect.Signature(bare)))


def snapshot() -> str:
    lines = []
    for name, value in sorted(public()):
        lines.append(signature(name, value))
        lines += sorted(signature(f"{name}.{key}", member) for key, member in members(value))
    (commands,) = parser()._subparsers._group_actions  # type: ignore[union-attr]
    for recipe, command in commands.choices.items():
        defaults = {f.name: f.default for f in dataclasses.fields(RECIPES[recipe].Options)}
        for flag, action in sorted(command._option_string_actions.items()):
            choices = " {" + ",".join(action.choices) + "}" if action.choices else ""
            default = defaults.get(action.dest)
            lines.append(f"{recipe} {flag}{choices}" + f" = {default}" * (default is not None))
    return "\n".join(lines) + "\n"


def reference() -> str:
    grouped: dict[str, list[tuple[str, Any]]] = {title: [] for title in SECTIONS}
    for name, value in sorted(public(), key=lambda item: item[0]):
        module = value.__module__.removeprefix("seqkit.")
        title = next(title for title, pattern in SECTIONS.items() if re.match(pattern, module))
        grouped[title].append((name, value))
    parts = ["# Reference", "`make api` builds this page from the docstrings."]
    index = (
        f"- **{title}:** " + ", ".join(_link(n) for n, _ in grouped[title]) for title in grouped
    )
    parts.append("\n".join(index))
    for title, entries in grouped.items():
        parts.append(f"## {title}")
        for name, value in entries:
            parts += [f"### {name}", f"`{signature(name, value)}`", *_markdown(value)]
            for key, member in members(value):
                if member.__doc__:
                    heading = signature(f"{name.rpartition('.')[2]}.{key}", member)
                    parts += [f"#### `{heading}`", *_markdown(member)]
    return "\n\n".join(parts) + "\n"


def flags() -> str:
    """A table of the flags that all recipes have, and one of each recipe's own."""
    (commands,) = parser()._subparsers._group_actions  # type: ignore[union-attr]
    rows = {
        recipe: [_flag_row(action) for action in command._actions if action.dest != "help"]
        for recipe, command in commands.choices.items()
    }
    shared = [row for row in rows["lm"] if all(row in own for own in rows.values())]
    tables = {"Every recipe": shared}
    tables |= {recipe: [row for row in own if row not in shared] for recipe, own in rows.items()}
    parts = [
        "# The recipes' flags",
        "`make api` builds this page from each recipe's `--help`.",
    ]
    for title, table in tables.items():
        parts += [f"## {title}", "\n".join(["| Flag | Meaning |", "| --- | --- |", *table])]
    return "\n\n".join(parts) + "\n"


def _flag_row(action: argparse.Action) -> str:
    value = action.metavar or ",".join(action.choices or ())
    return f"| `{f'{action.option_strings[0]} {value}'.strip()}` | {action.help} |"


def _link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def _markdown(value: Any) -> Iterator[str]:
    docstring = griffe.Docstring(inspect.cleandoc(value.__doc__))
    one_item = {"returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", warnings=False, **one_item):
        kind = section.kind.value
        if kind == "text":
            yield _prose(section.value)
        elif kind == "examples":
            yield from (f"```pycon\n{text}\n```" for _, text in section.value)
        elif kind in ("parameters", "attributes"):
            yield "\n".join(f"- `{item.name}`: {_line(item.description)}" for item in section.value)
        else:
            (item,) = section.value
            raised = f"`{item.annotation}`. " if kind == "raises" else ""
            yield f"**{kind.title()}:** {raised}{_line(item.description)}"


def _prose(text: str) -> str:
    return text.replace("``", "`").replace("::\n", ":\n")


def _line(text: str) -> str:
    return " ".join(_prose(text).split())


if __name__ == "__main__":
    REFERENCE.write_text(reference(), encoding="utf-8")
    FLAGS.write_text(flags(), encoding="utf-8")
    SNAPSHOT.write_text(snapshot(), encoding="utf-8")
