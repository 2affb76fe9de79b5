"""Which of a command's symbolic links go into a checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from .saved_files import Entry


def leads_to(root: Path, name: str, entry: Entry) -> str:
    """The name in the working folder of what a link leads to."""
    return os.path.relpath(os.path.realpath((root / name).parent / entry["target"]), root)


def links_to_save(
    root: Path,
    names: Iterable[str],
    before: dict[str, Entry],
    files: Collection[str],
    unsaved: Collection[str],
) -> dict[str, Entry]:
    """Entries for the links of these names, in a checkpoint that has `files`.

    One that leads to a file that has gone, or to something that is still `unsaved` altogether, stays
    as it was `before`. So `last.pt` never leads to nothing.
    """
    saved, waiting, found = _with_folders(files), _with_folders(unsaved), {}
    for name in set(names) - saved:  # A watched folder has what its links lead to, as files.
        with contextlib.suppress(OSError):
            entry = {"kind": "link", "target": os.readlink(root / name)}
            if Path(entry["target"]).is_relative_to(root):  # For `pull`.
                entry["relative"] = os.path.relpath(entry["target"], (root / name).parent)
            target = leads_to(root, name, entry)
            if target in saved or (target not in waiting and (root / name).exists()):
                found[name] = entry
            elif name in before:
                found[name] = before[name]
    return found


def _with_folders(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while name and name not in found:
            found.add(name)
            name = name.rpartition("/")[0]
    return found
