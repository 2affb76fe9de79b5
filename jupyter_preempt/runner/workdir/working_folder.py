"""The job's working directory: laid out from the bundle, saved with checkpoints, put back."""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...formats.json_files import read_json, write_json
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import STAGE

if TYPE_CHECKING:
    from ...formats.bundle import BundleManifest

ARTIFACTS = "artifacts"
FIGURES = "figures"
_SETTLED_NS = 2_000_000_000  # A newer file could be written again without its times changing.

_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}

Entry = dict[str, Any]
Stamp = tuple[int, int, int, int]


class Workdir:
    """The folder that the job runs in, which mirrors the notebook's folder.

    Files that the job names are copies from the bundle. Where the notebook's folder is visible,
    its other entries are symbolic links, so that a path which the job computes is found too.
    """

    @classmethod
    def of(
        cls, layout: RunLayout, manifest: BundleManifest, settings: RunSettings, stage: Path | None
    ) -> Workdir:
        """The working folder in the run's folder, or in the scratch folder `stage` if one is given."""
        if stage is None:
            return cls(layout.work, manifest.workdir, settings.inputs, settings.away)
        staged = {name: str(stage / "data" / str(n)) for n, name in enumerate(settings.inputs)}
        return cls(stage / layout.work.name, manifest.workdir, staged, settings.away)

    @classmethod
    def current(cls, layout: RunLayout, manifest: BundleManifest, settings: RunSettings) -> Workdir:
        """The working folder that the attempt monitor has chosen for this process."""
        stage = os.environ.get(STAGE)
        return cls.of(layout, manifest, settings, Path(stage) if stage else None)

    def __init__(
        self, root: Path, plan: dict[str, Any], inputs: dict[str, str], away: bool
    ) -> None:
        self.inputs = inputs
        self._away = away
        self.root = root
        self.cwd = root / plan["cwd"]
        self.artifacts = self.cwd / ARTIFACTS
        self._plan = plan
        self._layout_file = root.with_suffix(".json")
        self._original: dict[str, Stamp] = {}
        self._saved: dict[str, tuple[Stamp, Entry]] = {}

    def lay_out(self, files: Path) -> list[str]:
        """Build the folder afresh. Returns the large inputs that changed since the submit."""
        self._layout_file.unlink(missing_ok=True)
        for leftover in self.root.parent.glob(f".{self.root.name}-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if self.root.exists():
            # An older attempt that is still alive goes on writing into the renamed folder.
            aside = self.root.with_name(f".{self.root.name}-{uuid.uuid4().hex}")
            self.root.rename(aside)
            shutil.rmtree(aside, ignore_errors=True)
        if files.exists():
            shutil.copytree(files, self.root)
        self.artifacts.mkdir(parents=True, exist_ok=True)
        origin, shared = Path(self._plan["origin"]), [self.root / f for f in self._plan["shared"]]
        for folder in shared:
            folder.mkdir(parents=True, exist_ok=True)
        for name, source in sorted(self.inputs.items(), reverse=True):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            _link(self.root / name, Path(source))
        # A folder of that name on another machine is not the notebook's.
        for folder in () if self._away else shared:
            _link(folder, origin / folder.relative_to(self.root), deep=False)
        self._original = {name: stamp_of(status) for name, status in self.scan()}
        write_json(self._layout_file, {"files": self._original})
        return [
            name
            for name, stamp in self._plan["in_place"].items()
            if not self._away
            and (not (origin / name).exists() or size_and_time(origin / name) != stamp)
        ]

    def discard_layout(self) -> None:
        """Delete the folder, if it has been laid out."""
        if self._layout_file.exists():
            shutil.rmtree(self.root, ignore_errors=True)
            self._layout_file.unlink()

    def changes(self) -> tuple[list[str], list[str]]:
        """What has been written since the layout, parents first, and what has been removed."""
        found = {name: stamp_of(status) for name, status in self.scan()}
        written = [name for name, stamp in found.items() if self._original.get(name) != stamp]
        return written, sorted(self._original.keys() - found.keys())

    def take_over(self) -> bool:
        """Use the folder as another process has laid it out. False if none has."""
        if not (self._layout_file.exists() and self.root.exists()):
            return False
        stamps = read_json(self._layout_file)["files"]
        self._original = {name: tuple(stamp) for name, stamp in stamps.items()}
        return True

    def rebased(self, entries: dict[str, Entry], origin: str) -> dict[str, Entry]:
        """Rename another job's files relative to this job's root, which is the same or further up."""
        return {
            os.path.relpath(os.path.join(origin, name), self._plan["origin"]): entry
            for name, entry in entries.items()
        }

    def claim(self, path: str, keep_content: bool) -> None:
        """Before a write: turn a link to the notebook's file into a file of the job's own."""
        if os.path.islink(path) and os.path.isfile(path):
            name = os.path.relpath(os.path.abspath(path), self.root)
            if name in self._original and self.contains(os.path.dirname(os.path.abspath(path))):
                target = os.readlink(path)
                os.unlink(path)
                if keep_content:
                    shutil.copyfile(target, path)

    def is_original(self, name: str, stamp: Stamp) -> bool:
        """Whether a file with this stamp is unchanged since the folder was laid out."""
        return self._original.get(name) == stamp

    def contains(self, path: str) -> bool:
        """Whether a path is inside the folder, after links have been followed."""
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def snapshot(self, pieces: Pieces, spool: Path | None) -> dict[str, Entry]:
        """List what differs from the layout. New content is copied to `spool`, for `store`."""
        entries: dict[str, Entry] = {name: {"kind": "removed"} for name in self._original}
        for name, status in self.scan():
            entries.pop(name, None)
            stamp = stamp_of(status)
            if self._original.get(name) == stamp:
                continue
            if stat.S_ISDIR(status.st_mode):
                entries[name] = {"kind": "folder"}
            elif stat.S_ISLNK(status.st_mode):
                entries[name] = {"kind": "link", "target": os.readlink(self.root / name)}
            elif stat.S_ISREG(status.st_mode):
                saved_stamp, entry = self._saved.pop(name, (None, {}))
                stored = "pieces" in entry and all(map(pieces.holds, entry["pieces"]))
                if saved_stamp != stamp or not stored:
                    try:
                        entry = self._set_aside(name, status, spool)
                    except FileNotFoundError:  # A library's thread removed its temporary file.
                        continue
                if time.time_ns() - status.st_ctime_ns > _SETTLED_NS:
                    self._saved[name] = stamp, entry
                entries[name] = entry
        return entries

    def _set_aside(self, name: str, status: os.stat_result, spool: Path | None) -> Entry:
        source = self.root / name
        if spool:
            spool.mkdir(exist_ok=True)
            source = Path(shutil.copyfile(source, spool / uuid.uuid4().hex))
        mode, size = stat.S_IMODE(status.st_mode), source.stat().st_size
        return {"kind": "file", "mode": mode, "bytes": size, "from": source}

    @staticmethod
    def store(
        entries: dict[str, Entry], pieces: Pieces, go_on: Callable[[], None] = lambda: None
    ) -> None:
        """Store the new content of a `snapshot` as pieces, and put their digests into its entries."""
        for entry in entries.values():
            if "from" in entry:
                entry["pieces"] = pieces.put_file(entry["from"], go_on)
                del entry["from"]

    def restore(
        self,
        entries: dict[str, Entry],
        pieces: Pieces,
        exactly: bool = True,
        spare: re.Pattern[str] | None = None,
    ) -> None:
        """Put saved files back. `exactly` also removes what was not there, unless it is spared."""
        for name, status in reversed(list(self.scan())):
            kind = entries.get(name, {}).get("kind")
            stray = exactly and kind is None and name not in self._original
            stray = stray and not (spare and spare.fullmatch(name))
            if stray or kind not in (None, _kind(status)) or kind == "link":
                if stat.S_ISDIR(status.st_mode):
                    shutil.rmtree(self.root / name)
                else:
                    os.unlink(self.root / name)
        for name, entry in sorted(entries.items()):
            path = self.root / name
            if entry["kind"] == "folder":
                path.mkdir(parents=True, exist_ok=True)
            elif entry["kind"] == "link":
                path.symlink_to(entry["target"])
            elif entry["kind"] == "file":
                path.parent.mkdir(parents=True, exist_ok=True)
                # Written in place: a handle that is already open must see the content.
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
                    for digest in entry["pieces"]:
                        file.write(pieces.read([digest]))
                path.chmod(entry["mode"])
                if "mtime" in entry:
                    os.utime(path, ns=(entry["mtime"], entry["mtime"]))

    def scan(self, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
        """Yield the name and status of each entry, parents first, without caches and environments."""
        try:
            entries = list(os.scandir(self.root / prefix))
        except FileNotFoundError:
            return
        if prefix and any(entry.name in _ENVIRONMENT_MARKS for entry in entries):
            return  # Gigabytes that the job can install again, and that work in no other place.
        for entry in entries:
            if entry.name == "__pycache__":
                continue
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            yield prefix + entry.name, status
            if stat.S_ISDIR(status.st_mode):
                yield from self.scan(f"{prefix}{entry.name}/")


def _link(place: Path, source: Path, deep: bool = True) -> None:
    """Make `source` appear at `place`. Where that is a folder already, its entries are linked."""
    if not os.path.lexists(place):
        place.symlink_to(source)
    elif place.is_dir() and not place.is_symlink() and os.access(f"{source}/.", os.R_OK):
        for entry in source.iterdir():
            if deep or not os.path.lexists(place / entry.name):
                _link(place / entry.name, entry)


def size_and_time(path: Path) -> list[int]:
    """A file's size and modification time, to tell later whether it has changed."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _kind(status: os.stat_result) -> str:
    return {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}.get(stat.S_IFMT(status.st_mode), "file")


def stamp_of(status: os.stat_result) -> Stamp:
    """A file's inode, size and times, which change when it is written. Zeros for a folder."""
    if stat.S_ISDIR(status.st_mode):
        return 0, 0, 0, 0
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
