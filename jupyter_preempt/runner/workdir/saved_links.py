"""Which of a command's symbolic links go into a checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable

from .file_names import FileNames
from .saved_files import Entry


def leads_to(names: FileNames, name: str, entry: Entry) -> str:
    """The name of what a link leads to."""
    return names.name_of(os.path.realpath(names.path_of(name).parent / entry["target"]))


def links_to_save(
    names: FileNames,
    links: Iterable[str],
    before: dict[str, Entry],
    files: Collection[str],
    unsaved: Collection[str],
) -> dict[str, Entry]:
    """Entries for these links, in a checkpoint that has `files`.

    One that leads to a file that has gone, or to something that is still `unsaved` altogether, stays
    as it was `before`. So `last.pt` never leads to nothing.
    """
    saved, waiting, found = _with_folders(files), _with_folders(unsaved), {}
    for name in set(links) - saved:  # A watched folder has what its links lead to, as files.
        with contextlib.suppress(OSError):
            path = names.path_of(name)
            written = os.readlink(path)
            entry = {"kind": "link", "target": written}
            is_on_its_side = names.is_outside(names.name_of(written)) == names.is_outside(name)
            if os.path.isabs(written) and is_on_its_side:  # For `pull`.
                entry["relative"] = os.path.relpath(written, path.parent)
            target = leads_to(names, name, entry)
            if target in saved or (target not in waiting and path.exists()):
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
