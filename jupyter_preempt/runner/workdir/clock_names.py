"""Joins what a repeated set-up has named after the clock to what the first attempt had named so.

Hydra makes `outputs/2026-01-31/09-15-02`, and after a resume it makes another. The new name becomes a
link to the old one, so the job has one folder, whichever name its objects hold.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Sequence

from ...formats.folder_plan import ALIAS
from ...formats.json_files import read_json, write_json
from ...formats.run_layout import RunLayout
from .links import target_of

_VARYING = re.compile(r"(?<=^tmp)\w{8}|[0-9a-f]{6,}|\d+")
_MONTH = re.compile(r"Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec")


def shape_of(path: str) -> tuple[str, str, bool]:
    """What paths have in common that differ only by a date, a time or a number."""
    folder, name = os.path.split(path)
    return folder, _VARYING.sub("#", _MONTH.sub("#", name)), os.path.isdir(path)


def _may_be_random(one: str, other: str) -> bool:
    """Whether two folders are named as `mkdtemp` does it, with a prefix of the user's."""
    is_alike = (
        len(one) == len(other) and one[:-8] == other[:-8] and "/" not in one[-8:] + other[-8:]
    )
    return is_alike and os.path.isdir(one) and os.path.isdir(other)


def join(first: Sequence[str], again: Sequence[str]) -> list[str]:
    """Pair the paths that the set-up made at `first` and has made `again`. Returns the new links."""
    old = [path for path in first if path not in again and os.path.exists(path)]
    aliases = []
    # Parents come first, and among those of one shape the latest are paired.
    for _, made in sorted(enumerate(again), key=lambda pair: (pair[1].count("/"), -pair[0])):
        path = os.path.join(os.path.realpath(os.path.dirname(made)), os.path.basename(made))
        if path in first or os.path.islink(path) or not os.path.exists(path):
            continue
        alike = [one for one in old if shape_of(one) == shape_of(path)]
        if match := next(
            reversed(alike or [one for one in old if _may_be_random(one, path)]), None
        ):
            old.remove(match)
            _merge(path, match)
            os.symlink(ALIAS + os.path.basename(match), path)
            aliases.append(path)
    return aliases


def note_aliases(layout: RunLayout, paths: list[str]) -> None:
    """Add to the links that are removed once the job has succeeded."""
    if paths:
        write_json(layout.aliases, {"paths": [*_aliases_of(layout), *paths]})


def remove_aliases(layout: RunLayout) -> None:
    """Remove those links."""
    for path in _aliases_of(layout):
        if target_of(path).startswith(ALIAS):
            os.unlink(path)


def _aliases_of(layout: RunLayout) -> list[str]:
    return read_json(layout.aliases)["paths"] if layout.aliases.exists() else []


def _merge(new: str, old: str) -> None:
    """Move `new` to `old`, whose content wins. The new files stay, since the set-up has them open."""
    if not os.path.lexists(old):
        os.rename(new, old)
    elif os.path.islink(new) or os.path.islink(old) or os.path.isdir(new) != os.path.isdir(old):
        with contextlib.suppress(IsADirectoryError, PermissionError):
            os.unlink(new)
        shutil.rmtree(new, ignore_errors=True)
    elif os.path.isdir(new):
        for name in os.listdir(new):
            _merge(f"{new}/{name}", f"{old}/{name}")
        os.rmdir(new)
    else:
        shutil.copy2(old, new)
        os.replace(new, old)
