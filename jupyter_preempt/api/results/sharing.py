"""Hands a finished job to somebody else: its results, log, metrics and recipe, and no secrets."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import sys
import time
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from ...formats.atomic_files import replacing
from ...formats.bundle import BundleManifest
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...formats.json_files import FORMAT, parse_json
from ...formats.pieces import DamagedError
from ...model import records
from ...model.hosts import this_host
from ...model.recipe import Recipe
from ...model.records import CellFacts, JobRecord
from ...model.spec import Gpus, Spec
from ...model.units import format_size
from ...runner.remote.transfer_server import REPORT
from ...store.jobs import JobFolder, Store
from ...store.private import Private
from ...supervisor.targets import download_checkpoints
from . import differences

_ABOUT = "results.json"
_PIECE = re.compile(r"checkpoints/pieces/[0-9a-f]{64}")
_LARGEST_ABOUT = 64 << 20


def _staying_inside(path: str) -> str:
    if os.path.isabs(path) or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError("it leads out of the job's folder")
    return path


_Inside = Annotated[str, AfterValidator(_staying_inside)]


class _About(BaseModel):
    """`results.json`. An import takes only these fields from it, and none names a program to run."""

    name: str = Field(pattern=r"^[^\x00-\x1f\x7f]{1,200}$")
    is_a_cell: bool
    gpus: Gpus | None
    cpus: int | None
    mem: int | None
    nodes: int
    cwd: _Inside
    sys_path: list[_Inside]
    modules: list[_Inside]
    recipe: Recipe


def _about(store: Store, job: JobRecord) -> _About:
    manifest, spec = store.folder(job.id).bundle.manifest(), job.spec
    recipe = differences.made(store, job).recipe
    return _About(
        name=job.name[:200],  # A member of a sweep has its number too.
        is_a_cell=bool(job.cell.code),
        gpus=spec.gpus,
        cpus=spec.cpus,
        mem=spec.mem,
        nodes=spec.nodes,
        cwd=manifest.workdir["cwd"],
        sys_path=[path for _, path in manifest.sys_path if not os.path.isabs(path)],
        modules=manifest.modules,
        recipe=recipe.model_copy(update={"environment": {}}),
    )


def export_results(store: Store, job_id: str, target: Path) -> None:
    """Write a zip file with a job that has succeeded."""
    job, folder = store.read(job_id), store.folder(job_id)
    if job.state != records.SUCCEEDED:
        raise PreemptError(f"Job {job.name} has no results to hand on: its state is {job.state}.")
    if os.path.lexists(target):
        raise PreemptError(f"{target} exists. Name a new file, such as {job.id}.zip.")
    download_checkpoints(store, job, FINAL)
    try:
        digests = folder.checkpoints.verified(FINAL).digests()
    except DamagedError as error:
        raise PreemptError(f"The results of job {job.name} are damaged: {error}.") from None
    about = _about(store, job)
    files = {f"checkpoints/pieces/{d}": folder.checkpoints.pieces.locate(d) for d in digests}
    own = [folder.checkpoints.path(FINAL), *folder.path.glob("attempts/*/*")]
    own += [folder.bundle.files / name for name in about.modules]
    files |= {n: path for path in own if _is_taken(n := str(path.relative_to(folder.path)), about)}
    with replacing(target) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.writestr(_ABOUT, json.dumps({"format": FORMAT, **about.model_dump(mode="json")}))
        for name, path in files.items():
            if path.is_file():
                archive.write(path, name)


def _is_taken(name: str, about: _About) -> bool:
    is_a_report = name.startswith("attempts/") and REPORT.fullmatch(name)
    is_a_module = name.removeprefix("bundle/files/") in about.modules and name.startswith(
        "bundle/files/"
    )
    return bool(
        is_a_report or is_a_module or _PIECE.fullmatch(name) or name == f"checkpoints/{FINAL}.json"
    )


@contextlib.contextmanager
def _reading(source: Path) -> Iterator[None]:
    advice = "Ask for a new file from `preempt export JOB FILE --results`."
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValidationError, ValueError, RuntimeError, EOFError):
        raise PreemptError(f"{source} is not a job's results, or is damaged. {advice}") from None
    except DamagedError as error:
        raise PreemptError(f"The results in {source} are damaged: {error}. {advice}") from None


def import_results(store: Store, source: Path, name: str | None, taken: set[str]) -> JobRecord:
    """Add a job from such a file to the store. Nothing in it is run or unpickled.

    Its own name is changed if it is `taken`, or `pull NAME` would give this job for one of the user's.
    """
    store.require_room()
    with _reading(source), zipfile.ZipFile(source) as archive:
        with archive.open(_ABOUT) as file:
            given = parse_json(file.read(_LARGEST_ABOUT), source)
        about = _About.model_validate(given)
        free = (
            about.name[:180] + (f"-imported{n or ''}" if n >= 0 else "")
            for n in itertools.count(-1)
        )
        about.name = name or next(word for word in free if word not in taken)
        members = [member for member in archive.infolist() if _is_taken(member.filename, about)]
        if (size := sum(m.file_size for m in members)) > shutil.disk_usage(store.root).free:
            raise PreemptError(
                f"{source} needs {format_size(size)}, which {store.root} has no room for."
            )

        def fill(folder: JobFolder) -> None:
            for member in members:
                archive.extract(member, folder.path)
            folder.bundle.files.mkdir(parents=True, exist_ok=True)
            folder.bundle.write_manifest(_manifest(about))
            about.recipe.write(folder.path)
            folder.checkpoints.verified(FINAL)

        record = _record(store, about, source)
        store.create(record, Private({}, {}), fill)
    return store.write(record)  # This takes it off the supervisor's list.


def _manifest(about: _About) -> BundleManifest:
    return BundleManifest(
        {"origin": "/", "cwd": about.cwd, "large": [], "data": []},
        modules=about.modules,
        sys_path=[["end", path] for path in about.sys_path],
    )


def _record(store: Store, about: _About, source: Path) -> JobRecord:
    return JobRecord(
        id=uuid.uuid4().hex[:8],
        name=about.name,
        created=time.time(),
        host=this_host(store.root),
        folder="",
        profile="imported",
        spec=Spec(gpus=about.gpus, cpus=about.cpus, mem=about.mem, nodes=about.nodes),
        python=sys.executable,
        identity="",
        cell=CellFacts(code="imported" if about.is_a_cell else ""),
        state=records.SUCCEEDED,
        is_imported=True,
        notes=[
            f"Imported from {source.name}. `pull` loads only data and models from it without --trust."
        ],
    )
