"""The job's working directory: laid out from the bundle, saved with checkpoints, put back."""

from __future__ import annotations

import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ...formats.folder_plan import FolderPlan, root_in
from ...formats.json_files import read_json, write_json
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import STAGE
from ..system.tracer_requests import untraced
from . import layout
from .changes import Changes, Survey
from .links import Links, Original, Stamp, make_link, stamp_of
from .saved_files import Entry, SavedFiles, write_back
from .surroundings import ELSEWHERE, Surroundings

if TYPE_CHECKING:
    from ...formats.bundle import Bundle, BundleManifest

ARTIFACTS = "artifacts"
FIGURES = "figures"
_KINDS = ("file", "folder", "link", "removed")


class Workdir:
    """The folder that the job runs in, which mirrors the notebook's folder.

    Small files are copies from the bundle, and the rest are links (see `links`). A checkpoint holds
    what differs from that.
    """

    @classmethod
    def of(
        cls, layout: RunLayout, manifest: BundleManifest, settings: RunSettings, stage: Path | None
    ) -> Workdir:
        """The working folder in the run's folder, or in the scratch folder `stage` if one is given."""
        if stage is None:
            return cls(layout.root, manifest.workdir, settings.inputs, settings.away)
        staged = {name: str(stage / "data" / str(n)) for n, name in enumerate(settings.inputs)}
        return cls(stage, manifest.workdir, staged, settings.away)

    @classmethod
    def current(cls, layout: RunLayout, manifest: BundleManifest, settings: RunSettings) -> Workdir:
        """The working folder that the attempt monitor has chosen for this process."""
        stage = os.environ.get(STAGE)
        return cls.of(layout, manifest, settings, Path(stage) if stage else None)

    def __init__(self, base: Path, plan: FolderPlan, inputs: dict[str, str], away: bool) -> None:
        """`base` is the run's folder, or its scratch folder."""
        self.inputs = inputs
        self.away = away
        self.base = base
        self.root = root = root_in(base, plan)
        self.cwd = root / plan["cwd"]
        self.artifacts = self.cwd / ARTIFACTS
        self.plan = plan
        self._link = RunLayout(base).work
        self.links = Links(root, self._link, None if away else plan["origin"])
        self._layout_file = self._link.with_suffix(".json")
        self.bundle_files = Path()
        self._survey = Survey(self.links, {})
        self._saved = SavedFiles()

    @functools.cached_property
    def surroundings(self) -> Surroundings:
        """The folders above this one."""
        origin = Path(self.plan["origin"])
        return Surroundings(self.root, None if self.away or not origin.is_dir() else origin)

    def create(self) -> None:
        """Make an empty `artifacts` folder if there is none, without a layout."""
        self.artifacts.mkdir(parents=True, exist_ok=True)
        self._make_the_link()

    def _make_the_link(self) -> None:
        if not os.path.lexists(self._link):
            self._link.symlink_to(self.root.relative_to(self.base))

    def lay_out(self, bundle: Bundle) -> None:
        """Build the folder afresh."""
        with untraced():
            self._clear()
            layout.build(self.links, bundle, self.plan, self.inputs, self.away)
            artifacts = self.links.open_the_way_to(str(self.artifacts.relative_to(self.root)))
            self.links.open_up(artifacts)
            if not os.path.lexists(artifacts):
                os.mkdir(artifacts)
            self._make_the_link()
            self.surroundings.link_all()
            originals = dict(layout.originals_in(self.root))
        self.links.journal.unlink(missing_ok=True)
        content = {
            "files": {name: original.stamp for name, original in originals.items()},
            "targets": {name: o.target for name, o in originals.items() if o.target},
            "bundle": str(bundle.files),
        }
        write_json(self._layout_file, content)
        self.bundle_files, self._survey = bundle.files, Survey(self.links, originals)

    def _clear(self) -> None:
        self._layout_file.unlink(missing_ok=True)
        for leftover in self.base.glob(".work-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if self.root.exists():
            # An older attempt that is still alive goes on writing into the renamed folder.
            aside = self.base / f".work-{uuid.uuid4().hex}"
            self.root.rename(aside)
            shutil.rmtree(aside, ignore_errors=True)

    def discard_layout(self) -> None:
        """Delete the folder, if it has been laid out."""
        if self._layout_file.exists():
            self._clear()

    def take_over(self) -> bool:
        """Use the folder as another process has laid it out. False if none has."""
        if not (self._layout_file.exists() and self.root.exists()):
            return False
        content = read_json(self._layout_file)
        targets = content.get("targets", {})
        originals = {n: Original(tuple(s), targets.get(n, "")) for n, s in content["files"].items()}
        self.bundle_files = Path(content.get("bundle", ""))
        self._survey = Survey(self.links, originals)
        return True

    def changes(self) -> Changes:
        """What has been written since the layout, and what has been removed."""
        with untraced():
            return self._survey.changes()

    def rebased(self, entries: dict[str, Entry], origin: str) -> dict[str, Entry]:
        """Rename another job's files relative to this job's root, which is the same or further up."""
        return {
            os.path.relpath(os.path.join(origin, name), self.plan["origin"]): entry
            for name, entry in entries.items()
        }

    def catch_up(self) -> None:
        """Learn of the originals that the job has been given copies of."""
        self._survey.catch_up()

    def is_original(self, name: str, stamp: Stamp) -> bool:
        """Whether a file with this stamp is unchanged since the folder was laid out."""
        original = self._survey.original(name)
        return original is not None and original.stamp == stamp

    def contains(self, path: str) -> bool:
        """Whether a path is inside the folder, after links have been followed."""
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def snapshot(self, pieces: Pieces, spool: Path | None) -> dict[str, Entry]:
        """List what differs from the layout. New content is copied to `spool`, to be stored later."""
        with untraced():
            written, removed = self._survey.changes()
            found = {self.root / name: status for name, status in written.items()}
            saved = self._saved.entries(found, pieces, spool)
        for path, entry in saved.items():
            if Path(entry.get("target", "")).is_relative_to(self.root):  # For `pull`.
                entry["relative"] = os.path.relpath(entry["target"], path.parent)
        entries = {self.links.name_of(str(path)): entry for path, entry in saved.items()}
        return {**{name: {"kind": "removed"} for name in removed}, **entries}

    def restore(
        self,
        entries: dict[str, Entry],
        pieces: Pieces,
        exactly: bool = True,
        spare: Callable[[str], object] = lambda name: False,
    ) -> None:
        """Put saved files back. `exactly` also undoes every other change, unless it is spared."""
        entries = {name: entry for name, entry in entries.items() if entry["kind"] in _KINDS}
        with untraced():
            if exactly:
                self.undo_all_but(entries, spare)
            for name, entry in sorted(entries.items()):
                if entry["kind"] == "removed":
                    self.remove(name)
                else:
                    write_back(self.make_room(name, entry["kind"]), entry, pieces)
            if ELSEWHERE in entries:
                self.surroundings.link_all()

    def undo_all_but(self, entries: dict[str, Entry], spare: Callable[[str], object]) -> None:
        """Make every other entry what it was in the layout, or remove it if that did not have it."""
        written, removed = self.changes()
        names = sorted(n for n in (*written, *removed) if n not in entries and not spare(n))
        needed = {str(folder) for name in entries for folder in Path(name).parents}
        for name in names:
            parents = map(str, Path(name).parents)
            if any(entries.get(parent, {}).get("kind", "folder") != "folder" for parent in parents):
                continue
            if self._survey.original(name):
                self._bring_back([name])
            elif name not in needed:
                self.remove(name)

    def take_back(self, name: str) -> None:
        """Put back what the job was given under this name, if anything."""
        if self._survey.original(name):
            self._bring_back([name])

    def _bring_back(self, names: Iterable[str]) -> None:
        for name in names:
            original = self._survey.original(name)
            assert original
            if original.target:
                made = make_link(str(self.make_room(name, "link")), original.target)
                self.links.note({name: made})
            elif (self.bundle_files / name).is_file():
                path = self.make_room(name, "file")
                shutil.copy2(self.bundle_files / name, path)  # In place, as `write_back` does it.
                self.links.note({name: Original(stamp_of(path.lstat()))})
            else:
                self.make_room(name, "folder").mkdir(exist_ok=True)
                self._bring_back(self._survey.originals_in(name))

    def make_room(self, name: str, kind: str) -> Path:
        """Ready `name` to be written as a "file", "folder" or "link" with no harm to an original."""
        path = self.links.open_the_way_to(name)
        if kind == "folder":
            self.links.open_up(path)
        is_right = os.path.isdir(path) if kind == "folder" else os.path.isfile(path)
        if kind == "link" or not is_right or os.path.islink(path):
            self.remove(name)
        return Path(path)

    def remove(self, name: str) -> None:
        """Remove an entry with all that is in it. Its original stays."""
        if not os.path.lexists(self.root / name):
            return
        path = self.links.open_the_way_to(name)
        # The job may make a folder of that name again, which must not seem to have the old entries.
        for link in list(self.links.links_to_files(path)):
            self.links.release(link)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
