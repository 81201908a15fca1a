"""MkDocs hooks that add the README, the changelog, the notebooks and the examples to the site.

Links in the Markdown are relative paths in the repository, so that they also work in a clone.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
# The place in the site of each file that is not in docs/, by its path in the repository.
ADDED = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}
ADDED |= {f"notebooks/{p.name}": f"notebooks/{p.name}" for p in ROOT.glob("notebooks/*.ipynb")}
ADDED |= {f"examples/{p.name}": f"examples/{p.stem}.md" for p in ROOT.glob("examples/[!_]*.py")}
_CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\[(?P<text>[^][]*)\]\((?P<path>[^\s:#)]+)(?P<anchor>#[^)]*)?\)",
    re.DOTALL | re.MULTILINE,
)


@event_priority(100)  # Before the notebook plugin looks for notebooks.
def on_files(files, config):
    for path, place in ADDED.items():
        if path.endswith(".py"):
            content = f"# {path}\n\n```python\n{(ROOT / path).read_text('utf-8')}```\n"
            files.append(File.generated(config, place, content=content))
        else:
            files.append(File.generated(config, place, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, page, config, files):
    """Points each link at its page in the site. A link to source code becomes its path, as text."""
    place = page.file.src_uri
    source = next((path for path in ADDED if ADDED[path] == place), f"docs/{place}")
    if not source.endswith(".md"):
        return markdown

    def relink(match):
        if match["path"] is None:
            return match[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
        if not (ROOT / path).exists():
            raise PluginError(f"{source} links to {match['path']}, which does not exist.")
        if path in ADDED or path.startswith("docs/"):
            target = ADDED.get(path, path.removeprefix("docs/"))
            return f"[{match['text']}]({target}{match['anchor'] or ''})"
        return match["text"] if path in match["text"] else f"{match['text']} (`{path}`)"

    return _CODE_OR_LINK.sub(relink, markdown)
