"""Finds out what it can about a job whose record is damaged: enough to end, pull or remove it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from ..formats.attempt_report import AttemptReport, read_attempts
from ..formats.bundle import checkpoints_in
from ..formats.checkpoints import FINAL
from ..formats.errors import DamagedFileError
from ..formats.json_files import checking, read_json
from ..formats.run_layout import RunLayout
from ..formats.run_settings import RunSettings
from ..formats.sweep_ids import number_of, sweep_id_of
from ..model import records
from ..model.hosts import this_host
from ..model.machines import Machines
from ..model.records import JobRecord, Launch, Member
from ..model.spare_copies import spare_of
from ..model.spec import Spec
from .index_file import IndexEntry, read_index

UNKNOWN = "unknown"


class Salvaged(JobRecord):
    """Stands in for a damaged record, and is never stored. This one is its spare copy."""


class Guessed(Salvaged):
    """A record without a spare copy, made up from the job's other files. It cannot run the job."""


def salvage(record: Path, is_marked_active: bool) -> Salvaged:
    """The best stand-in for this damaged `job.json`."""
    with contextlib.suppress(OSError, DamagedFileError), checking(record):
        spare = Salvaged.model_validate(read_json(spare_of(record)))
        if spare.id == record.parent.name:
            return spare
    return _guess(record.parent, is_marked_active)


def _guess(folder: Path, is_marked_active: bool) -> Guessed:
    entry = read_index(folder.parent.parent).get(folder.name)
    attempts: list[AttemptReport] = []
    with contextlib.suppress(OSError):
        attempts = read_attempts(RunLayout(folder))
    last = attempts[-1] if attempts else AttemptReport(0)
    state = records.RUNNING if is_marked_active else records.STOPPED
    if os.path.exists(checkpoints_in(folder).path(FINAL)) and not is_marked_active:
        state = records.SUCCEEDED
    spec = _guess_spec(folder)
    return Guessed(
        id=folder.name,
        name=entry.name if entry else folder.name,
        created=entry.created if entry else 0.0,
        host=last.host or this_host(folder.parent.parent),
        folder=entry.folder if entry else "",
        profile=UNKNOWN,
        spec=spec,
        python="",
        identity="",
        state=state,
        sweep=_member(entry) if entry else None,
        launches=[Launch(tag=_last_tag(folder, last), made=0.0)],
    )


def _last_tag(folder: Path, last: AttemptReport) -> str:
    tags = []
    with contextlib.suppress(OSError, DamagedFileError):
        tags.append(RunSettings.read(RunLayout(folder).settings).launch)
    with contextlib.suppress(OSError):
        logs = sorted(folder.glob("launches/*.log"), key=os.path.getmtime, reverse=True)
        tags += [last.launch, *(log.stem for log in logs)]
    # Backends look for processes by the tag, so one that is not this job's is not taken.
    own = re.compile(rf"{re.escape(folder.name)}-\w+")
    return next((tag for tag in map(str, tags) if own.fullmatch(tag)), f"{folder.name}-{UNKNOWN}")


def _member(entry: IndexEntry) -> Member | None:
    if not entry.sweep_name:
        return None
    sweep_id, number = sweep_id_of(entry.id), number_of(entry.id)
    return Member(id=sweep_id, name=entry.sweep_name, number=number, size=0, values={})


def _guess_spec(folder: Path) -> Spec:
    """Tell the backend by the files that each leaves. It is `UNKNOWN` if they do not say where."""
    scripts = list(folder.glob("launches/*.sh"))
    try:
        if machines := Machines(folder).all:
            # It has moved, one way or the other, or it is with SkyPilot.
            if scripts or any(folder.glob("launches/*.sky.json")):
                return Spec(backend=UNKNOWN)
            if any(machine.kind for machine in machines):
                return Spec(backend="runpod")
            was_rented = any(machine.unanswered for machine in machines)
            return Spec(backend="ssh", provision=UNKNOWN if was_rented else None)
        if (folder / "sync.json").exists():
            return Spec(backend=UNKNOWN)
        if scripts:
            is_here = all(os.fsencode(folder) in script.read_bytes() for script in scripts)
            return Spec(backend="slurm" if is_here else UNKNOWN)
    except (OSError, DamagedFileError):
        return Spec(backend=UNKNOWN)
    return Spec(backend="local")
