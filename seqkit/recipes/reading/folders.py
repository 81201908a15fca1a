"""Reads labelled texts stored one to a file, with a folder for each class, as in ``aclImdb``."""

import collections
from pathlib import Path

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import archives, limits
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

    def is_text(file: Path) -> bool:
        named = file.suffix.lower() == ".txt" and file.parent.name != "unsup"
        return named and path in file.parent.parents

    texts = dict(archives.files(path, is_text))
    # A file next to the class folders, such as a README, belongs to no class.
    above = {path, *(parent for folder in {f.parent for f in texts} for parent in folder.parents)}
    classes = {file.parent for file in texts} - above
    if len(classes) < 2:
        return {}
    groups = collections.defaultdict(list)
    for file in sorted(texts):
        if file.parent in classes:
            limits.refuse_long(len(texts[file]), file)
            text = decode(texts[file], encoding, file)
            groups[file.parent.parent].append(example(text, file.parent.name, file, None))
    splits = [UNSPLIT if f == path else _SPLITS.get(f.name.casefold(), UNSPLIT) for f in groups]
    if len(groups) > 1 and (UNSPLIT in splits or len(set(splits)) < len(splits)):
        names = ", ".join(quoted(folder.relative_to(path).as_posix()) for folder in [*groups][:5])
        problem = f"has classes in several places ({names}), which are not train, dev and test."
        raise InputError(f"{problem} Pass the folder of each split by itself.", path)
    return dict(zip(splits, groups.values(), strict=True))
