"""Prepares a cell, a notebook or a command to be queued."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...backends import backend_named
from ...backends.base import NotSetUpError
from ...capture import cell as cell_capture
from ...capture import recipe
from ...capture.cell import Captured, Kernel, Request
from ...capture.command import capture_command, refuse_if_unused
from ...capture.credentials import Credentials
from ...capture.draft import Draft
from ...capture.kernel import recorder
from ...capture.kernel.history import History
from ...capture.kernel.recorder import this_notebook
from ...capture.lineage import EarlierJob
from ...capture.notebook import notebook_as_cell
from ...formats.errors import PreemptError
from ...formats.secrets import Secrets
from ...model import sweeps
from ...model.hosts import this_host
from ...model.records import Announcement, CellFacts, JobRecord, Place, changed
from ...model.spec import Spec
from ...runner.job_process.rehearsal import SWITCH
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ..lifecycle.refresh import catch_up
from ..targets import placement, trust
from ..targets.provision import WorkerPreparation
from . import parents
from .submission import Submission


@dataclass(frozen=True)
class SubmitOptions:
    """The options of one submit."""

    spec_fields: dict[str, Any] = field(default_factory=dict)  # They override the profile's.
    name: str | None = None
    profile: str | None = None
    after: str | None = None
    edit_of: str | None = None
    rehearse: bool = False
    sweep: Sequence[str] = ()
    dry_run: bool = False
    notes: Sequence[str] = ()  # On how the options were read.


def checked_name(name: str) -> str:
    """Return a job's name, or raise if it cannot be one."""
    if not name.strip() or re.search(r"[\x00-\x1f\x7f]", name) or len(name) > 200:
        raise PreemptError("--name needs one line of text, of at most 200 characters.")
    return name


def _running_cell_id() -> str | None:
    return recorder.active.running[0].id if recorder.active and recorder.active.running else None


def _is_the_running_cell_a_submit() -> bool:
    running = recorder.active.running if recorder.active else []
    return bool(running) and running[-1].text.lstrip().startswith("%%preempt_submit")


class Preparation:
    """Checks a submit's options against its profiles, captures its code, and builds its record."""

    def __init__(self, options: SubmitOptions, default_name: str) -> None:
        self.options = options
        self.store = Store()
        self.name = checked_name(options.name if options.name is not None else default_name)
        if options.after and options.edit_of:
            raise PreemptError(
                "Choose one of --after (a new cell on a job's final variables) and --from (an "
                "edited cell on its last checkpoint)."
            )
        if options.sweep and (options.after or options.edit_of):
            raise PreemptError(
                "--sweep goes with neither --after nor --from: what that job has derived from a "
                "swept name cannot be made again. Pull its results, and sweep from those."
            )
        places = placement.resolve_all(options.profile, options.spec_fields)
        self.profile, first = places[0]
        self.fallbacks = places[1:]
        self.spec = changed(
            first, secret=list(dict.fromkeys(n for _, s in places for n in s.secret))
        )
        trust.check_moves([spec for _, spec in places], False, "a checkpoint")
        self.environment = placement.inherited_environment()
        self.notes = self._check(self.profile, self.spec)
        for name, spec in self.fallbacks:
            self.notes += [f"On {name}: {t}" for t in self._check(name, spec)]
        self.notes += options.notes
        self.members: list[dict[str, str]] = []
        self.parent: EarlierJob | None = None

    def _check(self, profile: str, spec: Spec) -> list[str]:
        try:
            return placement.check(self.store, profile, spec, self.environment)
        except NotSetUpError as error:
            if self.options.dry_run:
                return [f"The job cannot be submitted yet. {error}"]
            raise

    def cell(self, kernel: Kernel, text: str, label: str, first_line: int) -> Submission:
        """Prepare the code of a cell, with what it needs from this kernel."""
        store = self.store
        options = self.options
        self.members = sweeps.members(options.sweep, kernel.namespace) if options.sweep else []
        if reference := options.after or options.edit_of:
            found = parents.named(store, reference, self.name, _running_cell_id(), text)
            catch_up(store, [found])
            found = store.read_or_salvage(found.id)
            self.parent = (parents.to_wait_for if options.after else parents.with_checkpoints)(
                store, found
            )
        after, edit_of = (self.parent, None) if options.after else (None, self.parent)
        if self.parent:
            self._check_trust(self.parent.record)
        unpulled = parents.unpulled(store, kernel, self.parent) if kernel.live else []
        if _is_the_running_cell_a_submit():  # An edited cell starts afresh, in its job's place.
            own = _running_cell_id() or object()
            unpulled = [j for j in unpulled if not (j.record.active and j.record.cell_id == own)]
        inherited = store.private(self.parent.record.id).secrets if self.parent else {}
        request = Request(
            text,
            label,
            first_line,
            self.spec,
            store.root,
            options.name,
            unpulled,
            after,
            edit_of,
            inherited,
            list(self.members[0]) if self.members else (),
            any(s.is_a_strangers for s in (self.spec, *(s for _, s in self.fallbacks))),
        )
        return self.finish(cell_capture.capture_cell(kernel, request))

    def _check_trust(self, parent: JobRecord) -> None:
        places = [self.spec, *(spec for _, spec in self.fallbacks)]
        places += [Spec(trust=self.spec.trust)] if self.options.rehearse else []
        is_doubtful = trust.has_been_with_a_stranger(self.store, parent) or (
            parent.spec.is_a_strangers
        )
        trust.check_moves(places, is_doubtful, f"the variables of job {parent.name}")

    def command(self, words: list[str]) -> Submission:
        """Prepare a command line."""
        if self.options.after or self.options.edit_of or self.spec.send or self.spec.replay:
            raise PreemptError(
                "--after, --from, --send and --replay are about a cell's variables, and a "
                "command has none."
            )
        draft = capture_command(words, self.spec, self.store.root)
        if self.options.sweep:
            self.members = sweeps.members(self.options.sweep, None)
            refuse_if_unused(draft, self.members[0])
        if self.fallbacks and not (self.spec.watch or self.spec.on_pods):
            self.notes.append(
                "A command goes on from the files that it left where it ran. So once it has begun, "
                "it falls back only to a profile with the same folder."
            )
        return self.finish(Captured(draft, CellFacts(), recipe=recipe.of_a_command(draft)))

    def _sweep_notes(self) -> list[str]:
        spec = self.spec
        count = len(self.members)
        if count < 2:
            return []
        notes = [f"It is a sweep of {count} jobs, {min(count, spec.max_parallel)} at a time."]
        if count > spec.max_parallel and not backend_named(spec.backend).has_arrays:
            notes.append(
                f"The later ones start only while the supervisor on {socket.gethostname()} runs."
            )
        if spec.max_cost:
            notes.append(f"--max-cost is for each of them, so ${spec.max_cost * count:g} in all.")
        return notes

    def finish(self, captured: Captured) -> Submission:
        """Build the job's record, and plan what its worker needs on each profile."""
        draft = captured.draft
        spec, *others = (
            _as_stored(spec, self.spec, draft)
            for spec in (self.spec, *(s for _, s in self.fallbacks))
        )
        named = [self.profile, *(name for name, _ in self.fallbacks)]
        moving = placement.check_fallbacks(
            list(zip(named, [spec, *others], strict=True)), draft.manifest
        )
        parent = self.parent.record.id if self.parent else None
        identity = [draft.identity(), self.name, self.profile, spec.model_dump_json(), parent]
        identity += [name for name, _ in self.fallbacks] + list(map(str, self.members))
        identity += [value.digest for name, value in captured.recipe.values.items() if "." in name]
        job_id = uuid.uuid4().hex[:8]
        client = client_of(self.store, self.environment)
        provision, *fallback_provisions = (
            WorkerPreparation(job_id, s, draft.manifest, client) for s in (spec, *others)
        )
        fallbacks = [
            Place(profile=name, spec=other, python=prepared.python, worker=prepared.worker)
            for (name, _), other, prepared in zip(
                self.fallbacks, others, fallback_provisions, strict=True
            )
        ]
        if (
            self.options.after
            and self.parent
            and self.parent.record.active
            and spec.backend != "local"
        ):
            self.notes.append(
                f"The supervisor on {socket.gethostname()} queues this job once the other has "
                "succeeded. If it is not running then, the next `preempt` command does."
            )
        if spec.nodes * draft.ranks > 1:
            self.notes.append(
                f"It runs as {spec.nodes * draft.ranks} processes. --ranks sets how many on each node."
            )
        record = JobRecord(
            id=job_id,
            name=self.name,
            created=time.time(),
            host=this_host(self.store.root),
            folder=os.getcwd(),
            notebook=this_notebook(),
            cell_id=_running_cell_id(),
            is_all_of_its_cell=_is_the_running_cell_a_submit(),
            profile=self.profile,
            spec=spec,
            python=provision.python,
            worker=provision.worker,
            fallbacks=fallbacks,
            announcement=Announcement() if spec.webhook else None,
            identity=hashlib.sha256(repr(identity).encode()).hexdigest(),
            cell=captured.facts,
            notes=[*self.notes, *moving, *self._sweep_notes(), *provision.notes, *draft.notes],
            protection=draft.protection,
            parent=parent,
            awaits_parent=bool(self.options.after),
        )
        return Submission(
            self.store,
            record,
            captured,
            provision,
            fallback_provisions,
            self.members,
            self.spec.webhook,
            self.options.rehearse,
            lambda: self._rehearsal(captured),
        )

    def _rehearsal(self, captured: Captured) -> Submission:
        if not captured.draft.manifest.tracked or self.options.edit_of:
            raise PreemptError(
                "--rehearse needs a cell or a Python script with a loop that resumes, from its "
                "start. Leave it out."
            )
        other = copy.copy(self)
        other.name = f"rehearsal of {other.name}"
        other.spec = changed(
            other.spec, env={**other.spec.env, SWITCH: "1"}, max_restarts=None, webhook=None
        )
        other.members = other.members[:1]
        other.fallbacks = []
        return other.finish(captured)


def _as_stored(spec: Spec, first: Spec, draft: Draft) -> Spec:
    """Return a spec as the record has it: with no secrets, and with the first profile's inputs."""
    credentials = Credentials(())
    env = credentials.sift({k: v for k, v in spec.env.items() if k not in draft.secrets.values})
    draft.secrets = Secrets({**credentials.values, **draft.secrets.values})
    return changed(
        spec if spec.ranks else placement.with_ranks(spec, draft.manifest),
        env={name: draft.secrets.hide(value or "") for name, value in env.items()},
        data=first.data,
        watch=first.watch,
    )


def prepare_cell(options: SubmitOptions, text: str, recording: recorder.Recorder) -> Submission:
    """Prepare a cell of the running kernel to be queued."""
    shell = recording.shell
    kernel = Kernel(
        shell.user_ns, shell.user_ns_hidden, History.of(recording), recording.snapshot(), live=True
    )
    preparation = Preparation(options, Path(this_notebook()).stem or "job")
    return preparation.cell(kernel, text, f"<cell {recording.number}>", first_line=2)


def prepare_text(
    options: SubmitOptions, text: str, label: str, default_name: str = "job"
) -> Submission:
    """Prepare code that needs nothing from a kernel to be queued."""
    return Preparation(options, default_name).cell(Kernel(), text, label, first_line=1)


def prepare_notebook(options: SubmitOptions, path: Path) -> Submission:
    """Prepare a notebook file, from top to bottom, to be queued as one cell."""
    text, notes = notebook_as_cell(path)
    options = dataclasses.replace(options, notes=[*options.notes, *notes])
    before = os.getcwd()
    folder = str(path.resolve().parent)  # Where a kernel would run it, and find modules.
    os.chdir(folder)
    sys.path.insert(0, folder)
    try:
        return prepare_text(options, text, f"<{path.name}>", path.stem)
    finally:
        sys.path.remove(folder)
        os.chdir(before)


def prepare_command(
    options: SubmitOptions, words: list[str], default_name: str | None = None
) -> Submission:
    """Prepare a command line to be queued. By default, the job is named after its script."""
    script = next((word for word in words if re.fullmatch(r"[^\s]+\.(py|sh)", word)), words[0])
    return Preparation(options, default_name or Path(script).stem or "job").command(words)
