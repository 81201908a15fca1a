"""The snapshot of public signatures and flags, and which changes to it would break programs."""

import ast
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import seqkit as sk
from seqkit.recipes.catalogue import RECIPES
from seqkit.recipes.cli import parser

SNAPSHOT = Path(__file__).parents[1] / "tests" / "signatures.txt"
# A name or a recipe's flag, and then its parameters, or its choices and its default.
_LINE = re.compile(
    r"(?P<name>sk\.[\w.]+|\w+ \S+)"
    r"(?P<parameters>\(.*\))?(?: \{(?P<choices>.*?)\})?(?: = (?P<default>.*))?"
)


def public(module: Any = sk, prefix: str = "sk") -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """A class's public methods and properties, including those inherited from private bases."""
    exported = [value for _, value in public() if value is not owner]
    ours = [b for b in getattr(owner, "__mro__", ()) if b.__module__.startswith("seqkit")]
    for name in dict.fromkeys(name for base in ours if base not in exported for name in vars(base)):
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


def broken(old: str, new: str) -> list[str]:
    """The lines of the old snapshot that the new one has removed, or changed incompatibly."""
    before, after = ({m["name"]: m for m in map(_parse, text.splitlines())} for text in (old, new))
    return [m[0] for name, m in before.items() if name not in after or not _extends(m, after[name])]


def update() -> None:
    """Rewrites the snapshot, unless that would hide a change that breaks programs."""
    current = snapshot()
    if lines := broken(SNAPSHOT.read_text("utf-8"), current):
        raise SystemExit(
            "These were removed, or changed in a way that breaks programs:\n  "
            + "\n  ".join(lines)
            + f"\nRestore them. If the break is intended, delete those lines from {SNAPSHOT.name} "
            "by hand, and give the upgrade step in CHANGELOG.md."
        )
    SNAPSHOT.write_text(current, encoding="utf-8")


def _parse(line: str) -> re.Match[str]:
    if not (match := _LINE.fullmatch(line)):
        raise ValueError(f"This is neither a signature nor a flag: {line!r}")
    return match


def _extends(old: re.Match[str], new: re.Match[str]) -> bool:
    if old["parameters"] and new["parameters"]:
        return _accepts_the_same_calls(old["parameters"], new["parameters"])
    had, has = (set(m["choices"].split(",")) if m["choices"] else None for m in (old, new))
    keeps_choices = has is None or (had is not None and had <= has)
    return keeps_choices and all(old[part] == new[part] for part in ("parameters", "default"))


def _accepts_the_same_calls(old: str, new: str) -> bool:
    before, after = _parameters(old), _parameters(new)
    for name, (place, default) in before.items():
        if name not in after or place not in (None, after[name][0]):
            return False
        if default not in (None, after[name][1]):
            return False
    return all(default is not None for name, (_, default) in after.items() if name not in before)


def _parameters(text: str) -> dict[str, tuple[int | None, str | None]]:
    """Each parameter's position, or None if it is keyword-only, and its default, if it has one."""
    # A dataclass shows a default as <factory>, which is not Python.
    source = "def f" + re.sub(r"<[^<>]*>", lambda match: repr(match[0]), text) + ": ..."
    args = ast.parse(source).body[0].args  # type: ignore[attr-defined]
    names = [f"{a.arg}/" for a in args.posonlyargs] + [a.arg for a in args.args]
    defaults = [None] * (len(names) - len(args.defaults)) + args.defaults
    found = [(name, place, defaults[place]) for place, name in enumerate(names)]
    found += [(a.arg, None, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    parameters = {name: (place, d and ast.unparse(d)) for name, place, d in found}
    parameters |= {"*": (len(names), "()")} if args.vararg else {}
    return parameters | ({"**": (None, "{}")} if args.kwarg else {})
