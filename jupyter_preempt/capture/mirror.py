"""The working folder as a bundle describes it: what is copied, what is linked, and what is missing."""

from __future__ import annotations

import collections
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from ..formats.bundle import Bundle
from ..formats.folder_plan import FolderPlan, Listing
from ..formats.json_files import write_json
from ..model.sources import Source
from ..model.spec import Spec
from ..model.units import format_size
from .files import Files
from .rest_of_folder import AWAY, RestOfFolder, entries_of

_CROWDED = 200  # An attempt links a folder of the bundle with more files, rather than copy it.
_MOST_MISSING = 1000
_LOOKED_FOR = re.compile(r"\.(?!env$).*|.*\.ipynb|jupyter_preempt\.toml")


class Mirror:
    """Completes the files that a job's code names with the rest of their folders."""

    def __init__(self, files: Files, spec: Spec, store: Path) -> None:
        self._files = files
        self._root = root = files.root
        self._submitted = time.time_ns()
        self._away = spec.away
        self._data = [Path(os.path.normpath(files.cwd / Source.parse(t).place)) for t in spec.data]
        self._named = dict(self._with_links_kept(files.copied.items()))
        above = {*files.folders, *(path.parent for path in (*files.copied, *self._named))}
        self._folders = {
            folder
            for start in above
            for folder in (start, *start.parents)
            if folder.is_relative_to(root) and not self._is_behind_a_link(folder)
        }
        given = {*self._named, *self._folders, *self._data, store}
        entries = [p for folder in self._folders for p in entries_of(folder) if p not in given]
        large = tuple(f"{path}/" for path in files.in_place)
        self._large = [path for path in entries if f"{path}/".startswith(large)]
        # A home folder has much in it that is not the notebook's.
        is_home = Path.home().is_relative_to(files.cwd)
        own = {f for f in self._folders if f.is_relative_to(files.cwd) and not is_home}
        unnamed = set(entries) - set(self._large)
        self._rest = RestOfFolder(root, store, spec.away, spec.secret).share_out(unnamed, own)

    def _with_links_kept(self, copied: Iterable[tuple[Path, Path]]) -> Iterable[tuple[Path, Path]]:
        """A file that is named through a link inside the folder is sent under its real name."""
        for place, source in copied:
            real = Path(os.path.realpath(source))
            is_aliased = place == source != real and real.is_relative_to(self._root)
            yield (real, real) if is_aliased else (place, source)

    def _is_behind_a_link(self, folder: Path) -> bool:
        real = Path(os.path.realpath(folder))
        return real != folder and real.is_relative_to(self._root)

    def _names(self, paths: Iterable[Path]) -> list[str]:
        return sorted(os.path.relpath(path, self._root) for path in paths)

    @property
    def unnamed(self) -> tuple[int, int]:
        """How many files are copied although the code does not name them, and their bytes."""
        return len(self._rest.copied), self._rest.bytes

    def notes(self) -> list[str]:
        """Tell the user what a job on another host will not find."""
        rest, cwd = self._rest, self._files.cwd
        absent = [*rest.too_large, *self._links_out()]
        names = sorted(os.path.relpath(p, cwd) for p in absent if p.is_relative_to(cwd))
        if self._away and Path.home().is_relative_to(cwd):
            return [
                "This is your home folder, so the job is sent only the files that its code names."
            ]
        if not (self._away and names):
            return []
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        return [
            f"The job will not find {', '.join(names[:5])}{more}. What its code does not name is sent "
            f"up to {format_size(AWAY.bytes)} and {AWAY.files:,} files, and no link out of the folder "
            "is followed. If it needs one of these, add --data NAME."
        ]

    def plan(self) -> FolderPlan:
        """Describe the working folder for `bundle.json`."""
        files, rest = self._files, self._rest
        counts = collections.Counter(
            folder for path in (*self._named, *rest.copied) for folder in path.parents
        )
        mixed = [*rest.folders, *rest.symlinks, *self._linked(), *self._data, files.cwd / "any"]
        mixed = [path for path in mixed if path not in counts]
        kept_real = {folder for path in mixed for folder in path.parents}
        crowded = [f for f, count in counts.items() if count > _CROWDED and f not in kept_real]
        # Libraries look for `.git` and the like of their own accord.
        private = [path for path in rest.withheld if not _LOOKED_FOR.fullmatch(path.name)]
        missing = [*rest.too_large, *private]
        return {
            "origin": str(self._root),
            "cwd": os.path.relpath(files.cwd, self._root),
            "large": self._names(files.in_place),
            "crowded": self._names(crowded),
            "data": self._names(self._data),
            "missing": self._names(missing[:_MOST_MISSING]),
            "partial": bool(files.in_place or crowded or rest.too_large or self._links_out()),
            "submitted": self._submitted,
        }

    def _links_out(self) -> list[Path]:
        return [path for path in self._rest.withheld if path.is_symlink()]

    def _linked(self) -> list[Path]:
        return [*self._large, *self._rest.too_large, *self._rest.withheld]

    def write(self, bundle: Bundle) -> None:
        """Copy the files into a bundle, and list the other entries."""
        rest = self._rest
        for place, source in (*self._named.items(), *zip(rest.copied, rest.copied, strict=True)):
            target = bundle.files / place.relative_to(self._root)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copy2(source, target)
            except FileNotFoundError:
                if place in self._named:
                    raise
                continue  # Another program's temporary file.
            target.chmod(target.stat().st_mode | 0o600)
        linked = collections.defaultdict(list)
        for path in sorted(self._linked()):
            linked[os.path.relpath(path.parent, self._root)].append(path.name)
        folders = self._names({*self._folders, *rest.folders} - {self._root})
        listing: Listing = {
            "folders": [name for name in folders if not (bundle.files / name).exists()],
            "symlinks": {os.path.relpath(p, self._root): t for p, t in rest.symlinks.items()},
            "linked": linked,
        }
        write_json(bundle.listing, dict(listing))
