"""Labelled texts kept as one file each, in a folder for each class, as ``aclImdb`` has them."""

import collections
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import archives, files
from seqkit.recipes.reading.columns import Example, example
from seqkit.recipes.reading.lines import decode

UNSPLIT = ""
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def read_class_folders(path: Path, encoding: str | None) -> dict[str, list[Example]]:
    """Reads ``[split/]class/*.txt`` from a folder or an archive, if it has two classes or more."""
    with files.reporting(path):
        texts = _texts(path)
    # A file that stands beside folders of texts, such as a README, is in no class.
    above = {path, *(parent for folder in {f.parent for f in texts} for parent in folder.parents)}
    classes = {file.parent for file in texts} - above
    if len(classes) < 2:
        return {}
    groups = collections.defaultdict(list)
    for file in sorted(texts):
        if file.parent in classes:
            text = decode(texts[file], encoding, file)
            groups[file.parent.parent].append(example(text, file.parent.name, file, None))
    splits = [UNSPLIT if f == path else _SPLITS.get(f.name.casefold(), UNSPLIT) for f in groups]
    if len(groups) > 1 and (UNSPLIT in splits or len(set(splits)) < len(splits)):
        names = ", ".join(quoted(folder.relative_to(path).as_posix()) for folder in [*groups][:5])
        raise InputError(
            f"has classes in several places ({names}), which are not train, dev and test. "
            "Pass the folder of each split by itself.",
            path,
        )
    return dict(zip(splits, groups.values(), strict=True))


def _texts(path: Path) -> dict[Path, bytes]:
    texts, total = {}, 0
    for member in archives.members(path):
        if member.path.suffix.lower() == ".txt" and member.path.parent.name != "unsup":
            if member.size > files.MAX_LINE:
                problem = f"is longer than {files.MAX_LINE >> 20} MiB. Put one text in each file."
                raise InputError(problem, member.path)
            files.refuse_large(total := total + member.size, path)
            with member.open() as file:
                texts[member.path] = file.read(member.size + 1)
    return texts
