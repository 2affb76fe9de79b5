"""The folder that a pull reads: the job's own, or a temporary one if the store has no room."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...backends import backend_named
from ...formats.bundle import Bundle, BundleManifest
from ...formats.errors import DamagedFileError, PreemptError
from ...formats.json_files import checking
from ...formats.pieces import DamagedError
from ...model.disks import disk_error, is_about_the_disk, probe, writing_to
from ...model.records import JobRecord
from ...store.jobs import JobFolder, Store
from ...store.salvage import UNKNOWN, Guessed, Salvaged
from ...supervisor.targets import download_checkpoints, target_of
from ...sync.checkpoint_download import has_local_trouble
from ...transport import NoAnswerError, RefusedError

_OTHER_TMPDIR = "point TMPDIR at another disk"


class StoreUnwritableError(PreemptError):
    """What a pull needs cannot be downloaded into the store."""


class _BundleWithoutManifest(Bundle):
    def manifest(self) -> BundleManifest:
        return BundleManifest(workdir={"cwd": "."}, sys_path=[["last", "."]])


class Source:
    """A job's checkpoints for one pull. It does without the job's damaged files, and notes that."""

    def __init__(self, store: Store, job: JobRecord, path: Path) -> None:
        self._store = store
        self.job = job
        self.folder = JobFolder(path)
        self.is_in_the_store = path == store.folder(job.id).path
        self.notes: list[str] = []
        self.secrets: dict[str, str] = {}
        if isinstance(job, Salvaged):
            self.notes.append(
                f"{store.record_file(job.id)} is damaged, which the pull does without."
            )
        try:
            self.secrets = store.private(job.id).secrets
        except DamagedFileError:
            self.notes.append(
                f"{store.private_file(job.id)} is damaged, so any secret in a variable reads "
                "<secret:NAME>."
            )
        bundle = store.folder(job.id).bundle
        try:
            with checking(bundle.folder):
                os.fspath(bundle.manifest().workdir["cwd"])
        except (DamagedFileError, FileNotFoundError):
            self.folder.bundle = _BundleWithoutManifest(bundle.folder)
            self.notes.append(
                f"{bundle.folder}/bundle.json is damaged, so the job's files may come in other "
                "folders than usual, and variables that it has not changed may come too."
            )

    def download(self, checkpoint: str, only: list[str] | None = None) -> None:
        """Make sure that a checkpoint's pieces, or `only` some of them, are in the folder."""
        folder = self.folder
        try:
            with _noticing_a_full_disk():
                download_checkpoints(self._store, self.job, checkpoint, only=only, into=folder)
        except OSError as error:
            if not is_about_the_disk(error):
                raise
            if self.is_in_the_store:
                raise StoreUnwritableError from None
            raise disk_error(error, folder.path.parent.parent, instead=_OTHER_TMPDIR) from None

    def refuse_if_untraceable(self) -> None:
        """Called when no checkpoint is whole. Raises if only the damaged record said where one is."""
        if isinstance(job := self.job, Guessed) and job.spec.backend == UNKNOWN:
            raise PreemptError(
                f"No whole checkpoint of job {job.name} is here, and its record, which said where "
                f"it ran, is damaged. Copy jobs/{job.id}/checkpoints from its profile's `workdir` "
                f"into {self._store.folder(job.id).path}, and pull again."
            )


@contextlib.contextmanager
def _noticing_a_full_disk() -> Iterator[None]:
    """A bucket is read by another process, whose errors come as text."""
    try:
        yield
    except (NoAnswerError, RefusedError) as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from None
        raise


def in_the_store(store: Store, job: JobRecord) -> Source:
    """The job's own folder. Raises `StoreUnwritableError` if no supervisor can keep it up to date."""
    path = store.folder(job.id).path
    is_remote = job.spec.away or job.worker.site
    if is_remote and (
        probe(path) or (job.active and (isinstance(job, Salvaged) or has_local_trouble(path)))
    ):
        raise StoreUnwritableError
    return Source(store, job, path)


@contextlib.contextmanager
def in_a_temporary_folder(store: Store, job: JobRecord) -> Iterator[Source]:
    """A folder with links to what the store has, and the newest checkpoint that the worker has."""
    with contextlib.ExitStack() as stack:
        with writing_to(Path(tempfile.gettempdir()), _OTHER_TMPDIR):
            top = stack.enter_context(tempfile.TemporaryDirectory(prefix="preempt-"))
            source = Source(store, job, Path(top, job.id))
            _link(store.folder(job.id), source.folder)
            if job.active and job.launch and job.spec.backend != UNKNOWN:
                _fetch_newest(store, source)
        yield source


def _link(own: JobFolder, stand_in: JobFolder) -> None:
    pieces = stand_in.checkpoints.pieces.folder
    pieces.mkdir(parents=True)
    (stand_in.path / "bundle").symlink_to(own.bundle.folder)
    for manifest in own.checkpoints.folder.glob("*.json"):
        with contextlib.suppress(FileNotFoundError):  # It has just been pruned.
            shutil.copyfile(manifest, stand_in.checkpoints.folder / manifest.name)
    for piece in own.checkpoints.pieces.folder.glob("[!.]*"):
        (pieces / piece.name).symlink_to(piece)


def _fetch_newest(store: Store, source: Source) -> None:
    job = source.job
    try:
        with _noticing_a_full_disk():
            target = target_of(store, job, to_start=False)
            backend_named(job.spec.backend).fetch_newest(target, source.folder.path)
    except (NoAnswerError, RefusedError, DamagedFileError, DamagedError) as error:
        source.notes.append(f"The job's worker may have a newer checkpoint than this. {error}")
