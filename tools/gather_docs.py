"""Gathers the manual, the README, the changelog, the notebooks and the examples in build/pages.

Links in the Markdown are relative paths in the repository, so that they also work in a clone. They
are rewritten here to point into the site.
"""

import functools
import os
import re
import shutil
from pathlib import Path

from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "build" / "pages"
# Each file that the site shows, and its place there.
PLACES = {path: PAGES / path.name for path in ROOT.glob("docs/*.*")}
PLACES |= {ROOT / "README.md": PAGES / "index.md", ROOT / "CHANGELOG.md": PAGES / "changelog.md"}
PLACES |= {
    path: PAGES / path.relative_to(ROOT).with_suffix(".md")
    for path in (*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("examples/[!_]*.py"))
}
_CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\[(?P<text>[^][]*)\]\((?P<path>[^\s:#)]+)(?P<anchor>#[^)]*)?\)",
    re.DOTALL | re.MULTILINE,
)


def relink(source: Path, match: re.Match[str]) -> str:
    """A link to a page of the site. A link to source code becomes its path, as text."""
    if match["path"] is None:
        return match[0]
    target = (source.parent / match["path"]).resolve()
    if not target.exists():
        raise SystemExit(f"{source.name} links to {match['path']}, which does not exist.")
    if target in PLACES:
        path = Path(os.path.relpath(PLACES[target], PLACES[source].parent)).as_posix()
        return f"[{match['text']}]({path}{match['anchor'] or ''})"
    path = target.relative_to(ROOT).as_posix()
    return match["text"] if path in match["text"] else f"{match['text']} (`{path}`)"


def write(source: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".ipynb":
        text, made = MarkdownExporter().from_filename(str(source), {"unique_key": source.stem})
        for name, picture in made["outputs"].items():
            (place.parent / name).write_bytes(picture)
    elif source.suffix == ".py":
        text = f"# examples/{source.name}\n\n```python\n{source.read_text('utf-8')}```\n"
    elif source.suffix == ".md":
        text = _CODE_OR_LINK.sub(functools.partial(relink, source), source.read_text("utf-8"))
    else:
        shutil.copy(source, place)
        return
    place.write_text(text, encoding="utf-8")


def check_navigation() -> None:
    """Zensical's strict mode accepts a menu that omits a page, or names one that does not exist."""
    menu = (ROOT / "mkdocs.yml").read_text("utf-8").partition("\nnav:")[2]
    listed = {PAGES / name for name in re.findall(r"\S+\.md$", menu, re.MULTILINE)}
    if odd := listed ^ {place for place in PLACES.values() if place.suffix == ".md"}:
        names = ", ".join(sorted(path.name for path in odd))
        raise SystemExit(f"The nav in mkdocs.yml and the pages that exist differ in: {names}")


if __name__ == "__main__":
    check_navigation()
    shutil.rmtree(PAGES, ignore_errors=True)
    for source, place in PLACES.items():
        write(source, place)
