"""Runs a job on its node's own disk, and copies what it writes back while it runs."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...formats import inputs
from ...formats.atomic_files import replacing
from ...formats.bundle import Bundle
from ...formats.json_files import read_json, write_json
from ...formats.run_layout import RunLayout
from ...formats.run_settings import AUTO, RunSettings
from ..system.proc import open_for_writing
from ..system.tracer_requests import untraced
from .links import GONE, Stamp, stamp_of
from .working_folder import Workdir

_PAUSE = 2.0
_COPIES = "copies.json"


def choose_folder(setting: str, layout: RunLayout, warn: Callable[[str], object]) -> Path:
    """Make the job's private scratch folder, named alike in each attempt unless that name is taken."""
    candidates = [os.environ.get("SLURM_TMPDIR", ""), os.environ.get("TMPDIR", ""), "/tmp"]
    if setting != AUTO:
        named = os.path.expanduser(os.path.expandvars(setting))
        with contextlib.suppress(OSError):
            if "$" not in named:
                os.makedirs(named, exist_ok=True)
        if not os.access(named, os.W_OK):
            warn(f"This node has no scratch folder {named}. Its temporary folder is used instead.")
        candidates.insert(0, named)
    base = Path(next(path for path in candidates if os.access(path, os.W_OK))).resolve()
    folder = base / f"preempt-{os.getuid()}-{inputs.short_digest(str(layout.root))}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.is_symlink():
        folder = folder.with_name(f"{folder.name}-{os.urandom(8).hex()}")
        folder.mkdir(mode=0o700)
    return folder


class Scratch:
    """A working folder on the node's own disk, whose files are copied back to the lasting one.

    A command's whole folder is copied back, since its files are all the state that it has. A cell's
    files are in its checkpoints, and its artifacts are copied only so that they can be seen.
    """

    def __init__(
        self,
        folder: Path,
        bundle: Bundle,
        layout: RunLayout,
        settings: RunSettings,
        lasting: Workdir,
        warn: Callable[[str], object],
    ) -> None:
        self._folder = folder
        self._bundle = bundle
        self._layout = layout
        self._settings = settings
        self._lasting = lasting
        self._warn = warn
        manifest = bundle.manifest()
        self._is_command = bool(manifest.command)
        self.workdir = Workdir.of(layout, manifest, settings, folder)
        self._copied: dict[str, Stamp | None] = {}
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def stage_in(self) -> None:
        """Copy the inputs, and a command's files from earlier attempts, to the scratch folder."""
        shutil.rmtree(self._folder / "data", ignore_errors=True)
        for name, source in self._settings.inputs.items():
            target = Path(self.workdir.inputs[name])
            (target if os.path.isdir(source) else target.parent).mkdir(parents=True, exist_ok=True)
            for path in inputs.files_under(Path(source)):
                copy = target / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
        if self._is_command:
            self.workdir.lay_out(self._bundle)
            written, removed = self._lasting.changes()
            for name in removed:
                self.workdir.remove(name)
            for name in written:
                _copy(name, self._lasting, self.workdir)
            self._copied = self._stamps()
        else:
            self._lasting.discard_layout()
            self._lasting.create()
            self._copied = dict.fromkeys(_copies(self._layout))

    def start(self, ready: Callable[[], bool]) -> None:
        """Start a thread that copies files back every few seconds, whenever `ready()`."""

        def run() -> None:
            pause = _PAUSE
            while not self._stopping.wait(pause):
                began = time.monotonic()
                if ready():
                    self._try_to_copy_back(open_for_writing)
                pause = max(_PAUSE, 4 * (time.monotonic() - began))

        self._thread = threading.Thread(target=run, name="scratch", daemon=True)
        self._thread.start()

    def finish(self, killed: bool) -> bool:
        """Copy back once more, after the job's process has gone. False if something was left behind."""
        ended = time.time()
        self._stopping.set()
        if self._thread is None:
            return True
        self._thread.join()

        def cut_off() -> set[int]:
            written = self.workdir.changes().written.values()
            return {s.st_ino for s in written if killed and s.st_mtime > ended - 1}

        return self._try_to_copy_back(cut_off)

    def remove(self) -> None:
        """Delete the scratch folder."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _try_to_copy_back(self, unfinished: Callable[[], set[int]]) -> bool:
        try:
            self._copy_back(unfinished)
        except OSError as error:
            self._warn(
                f"Files could not be copied back from scratch: {error.strerror}. It is tried again. "
                f"Free some space in {self._layout.root}."
            )
            return False
        return True

    def _stamps(self) -> dict[str, Stamp | None]:
        written, removed = self.workdir.changes()
        return {**dict.fromkeys(removed, GONE), **{n: stamp_of(s) for n, s in written.items()}}

    def _copy_back(self, unfinished: Callable[[], set[int]]) -> None:
        found, removed = self.workdir.changes()
        if not self._is_command:
            artifacts = f"{self.workdir.artifacts.relative_to(self.workdir.root)}/"
            found, removed = {n: s for n, s in found.items() if n.startswith(artifacts)}, []
        changed = [n for n, status in found.items() if self._copied.get(n) != stamp_of(status)]
        if not self._is_command:
            changed = [name for name in changed if not stat.S_ISLNK(found[name].st_mode)]
            if set(changed) - set(self._copied):
                write_json(
                    self._layout.root / _COPIES, {"names": sorted({*self._copied, *changed})}
                )
        being_written = unfinished() if changed else set()
        whole = True
        for name in changed:
            source, target = self.workdir.root / name, self._lasting.root / name
            try:
                # Half a file must not take the place of a whole one. A log may grow, though.
                if found[name].st_ino in being_written:
                    whole = whole and target.exists()  # Or it may be what replaces an older file.
                    if _extends(source, target):
                        _copy(name, self.workdir, self._lasting)
                else:
                    _copy(name, self.workdir, self._lasting, unchanged=stamp_of(found[name]))
                    self._copied[name] = stamp_of(found[name])
            except (FileNotFoundError, _ChangedError):
                whole = False
        if whole:
            self._remove_copies(self._copied.keys() - found.keys() - set(removed), removed)

    def _remove_copies(self, gone: set[str], originals: list[str]) -> None:
        """Remove from the lasting folder what the job has removed of its own files, and of others."""
        for name in sorted(gone, reverse=True):
            path = self._lasting.root / name
            # A cell may have written into the lasting folder itself.
            if self._is_command or not path.is_dir() or not any(path.iterdir()):
                self._lasting.remove(name)
            del self._copied[name]
        for name in originals:
            self._lasting.remove(name)
            self._copied[name] = GONE


def gather(layout: RunLayout, lasting: Workdir, scratch: Workdir) -> None:
    """Add what a cell wrote straight into PERSISTENT_ARTIFACTS_DIR to its results."""
    artifacts, copies = f"{lasting.artifacts.relative_to(lasting.root)}/", set(_copies(layout))
    with untraced():
        for name in lasting.changes().written:
            if name.startswith(artifacts) and name not in copies and not name.endswith(".tmp"):
                _copy(name, lasting, scratch)


def _copies(layout: RunLayout) -> list[str]:
    path = layout.root / _COPIES
    return read_json(path)["names"] if path.exists() else []


class _ChangedError(Exception):
    pass


def _copy(name: str, one: Workdir, other: Workdir, unchanged: Stamp | None = None) -> None:
    source = one.root / name
    status = source.lstat()
    if stat.S_ISDIR(status.st_mode):
        other.make_room(name, "folder").mkdir(exist_ok=True)
    elif stat.S_ISLNK(status.st_mode):
        other.make_room(name, "link").symlink_to(os.readlink(source))
    elif stat.S_ISREG(status.st_mode):
        target = other.make_room(name, "file")
        with (
            open(source, "rb") as original,
            replacing(target, stat.S_IMODE(status.st_mode)) as copy,
        ):
            shutil.copyfileobj(original, copy, 1 << 20)
            if unchanged and stamp_of(os.fstat(original.fileno())) != unchanged:
                raise _ChangedError
        # Scripts often take the newest file for their latest checkpoint.
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _extends(source: Path, target: Path) -> bool:
    """Whether `source` begins with all that `target` has."""
    if not target.is_file():
        return True
    with open(source, "rb") as new, open(target, "rb") as old:
        return all(new.read(len(block)) == block for block in iter(lambda: old.read(1 << 20), b""))
