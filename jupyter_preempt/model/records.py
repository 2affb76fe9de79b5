"""What the store keeps about a job. Times are seconds since the epoch."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from ..formats.attempt_report import AttemptReport
from ..formats.run_settings import RunSettings
from .findings import Finding
from .spec import Spec, Stored

QUEUED = "queued"
STARTING = "starting"
RUNNING = "running"
RECOVERING = "recovering"
SUCCEEDED = "succeeded"
FAILED = "failed"
CANCELLED = "cancelled"
STOPPED = "stopped"
MOVING = "moving"  # Only ever that of an `Ending`.
ENDED = (SUCCEEDED, FAILED, CANCELLED, STOPPED)
State = Literal[
    "queued", "starting", "running", "recovering", "succeeded", "failed", "cancelled", "stopped"
]

R = TypeVar("R", bound=Stored)


def changed(record: R, **fields: Any) -> R:
    """Return a copy of a frozen record with these fields replaced."""
    return record.model_copy(update=fields)


class Launch(Stored):
    """One request to a backend. A scheduler that requeues makes several attempts out of it."""

    tag: str  # Written before the request is made, so that the request can be found after a crash.
    made: float
    handle: str | None = None
    ended: str | None = None
    # Dollars for each hour of its attempts. Rented machines have their own prices instead.
    price: float = 0.0
    on_demand: float | None = None
    affords: float | None = None  # The running time of all attempts at which --max-cost is reached.


class Ending(Stored):
    """The job is to end in this state, once its worker has gone. With `MOVING`, it falls back."""

    state: str
    message: str = ""
    asked: float
    signalled: float | None = None
    done: bool = False  # A command has ended the worker itself. The supervisor has yet to tidy up.


class Drill(Stored):
    """An eviction that the user asked for."""

    attempt: int
    launch: str
    kill_at: float


class CellFacts(Stored):
    """What a later cell needs to know about a job's cell, to notice that it reads stale variables."""

    code: str = ""  # A digest of the cell's code.
    changes: list[str] = []  # The variables that it seems to change.
    origins: dict[str, str] = {}  # For each variable, a digest of the statement that made it.


class Claim(Stored):
    """A persistent volume claim in Kubernetes that holds a job's folder."""

    context: str | None = None
    namespace: str
    name: str
    visit: dict[str, Any]  # The Job of a pod that mounts it.


class Delivery(Stored):
    """How a job's large inputs reach pods that start with no help from the client."""

    delivery: str = ""  # Names this set of inputs, which is sent once.
    uploads: dict[str, str] = {}  # Paths here, by the input's name.
    downloads: dict[str, str] = {}  # Addresses, likewise.


class OnCluster(Delivery):
    """A Kubernetes job's context, namespace and inputs, fixed at the submit."""

    context: str | None = None  # None for the service account of the pod that submitted it.
    namespace: str
    user: str
    template: dict[str, Any] = {}


class Site(Stored):
    """A remote folder that holds jobs, for workers that do not see the store."""

    host: str | None = None
    control_socket: str | None = None
    root: str
    python: str | None = None  # For our own programs there. By default the login shell's `python3`.
    setup: list[str] = []
    claim: Claim | None = None

    def folder(self, job_id: str) -> str:
        """The path of a job's folder there."""
        return f"{self.root}/jobs/{job_id}"

    def sweep(self, sweep_id: str) -> str:
        """The path of the bundle that a sweep's members share there."""
        return f"{self.root}/sweeps/{sweep_id}"

    def secrets(self, job_id: str) -> str:
        """The path of a job's secrets there."""
        return f"{self.root}/secrets/{job_id}.json"


class Worker(Stored):
    """What was prepared for the job where it runs: its environment, image and inputs.

    Paths are the worker's.
    """

    site: Site | None = None
    template: str | None = None  # The text, as it was at the submit.
    image: str | None = None
    built: bool = False
    bin: str | None = None
    # For pods, each of which is made ready when it has been rented.
    packages: dict[str, Any] | None = None
    storage: str | None = None
    storage_packages: dict[str, Any] | None = None
    sweep_storage: str | None = None  # Beside `storage`: what a sweep's members share.
    cluster: OnCluster | None = None
    delivery: Delivery | None = None  # With SkyPilot.
    inputs: dict[str, str] = {}
    fingerprints: dict[str, str | None] = {}


class Queue(Stored):
    """The scheduler's view of the open launch."""

    id: str
    reason: str | None = None  # Set while it waits.
    position: int | None = None
    expected_start: int | None = None
    ends: int | None = None
    held: bool = False  # It waits for its turn in a sweep, and not for room.


class Place(Stored):
    """A profile that a job may run on, with all that was prepared there."""

    profile: str
    spec: Spec
    python: str
    worker: Worker


class Member(Stored):
    """A job's part in a sweep. Its id is the sweep's, and then its number in three digits."""

    id: str
    name: str
    number: int
    size: int
    values: dict[str, str]  # As Python literals.
    alone: bool = False  # The scheduler would not take the members as one array.

    @property
    def parsed(self) -> dict[str, Any]:
        """The swept values as Python objects."""
        return {name: ast.literal_eval(text) for name, text in self.values.items()}


class Announcement(Stored):
    """A webhook call that is due when the job ends, and its retries."""

    tries: int = 0
    not_before: float = 0.0


class JobRecord(Stored):
    """A job's `job.json`: what was submitted, where it runs, and its state."""

    id: str
    name: str
    created: float
    host: str  # Where it was submitted or resumed.
    folder: str  # The working directory of the submit.
    notebook: str = ""
    cell_id: str | None = None
    # The cell begins with the magic. Any other cell may submit several jobs.
    is_all_of_its_cell: bool = False
    is_imported: bool = False
    profile: str
    spec: Spec
    python: str
    worker: Worker = Worker()
    fallbacks: list[Place] = []
    earlier_sites: list[Site] = []  # They have files of the job's until it is removed.
    earlier_storage: list[str] = []
    identity: str  # A digest of all that was submitted, by which a repeated submit is recognised.
    cell: CellFacts = CellFacts()
    notes: list[str] = []
    protection: str = ""  # Where it resumes, in a line.
    parent: str | None = None
    sweep: Member | None = None
    awaits_parent: bool = False
    state: str = QUEUED
    message: str = ""
    launches: list[Launch] = []
    queue: Queue | None = None
    waiting_since: float | None = None  # Set while there is no room for a job that can fall back.
    findings: list[Finding] = []
    needs_login: bool = False
    stale_since: float | None = None  # Set while the backend is out of reach: its last answer.
    ending: Ending | None = None
    drills: list[Drill] = []
    # How many came before the last `resume`. They count towards no limit of restarts.
    settled_attempts: int = 0
    settled_launches: int = 0
    pulled: list[str] = []
    forwards: dict[str, list[str]] = {}  # By port: the command that serves it, if we start one.
    announcement: Announcement | None = None

    @property
    def active(self) -> bool:
        """Whether the job has not ended."""
        return self.state not in ENDED

    @property
    def is_halted(self) -> bool:
        """Whether its worker has been ended, although the supervisor could not record that yet."""
        return self.active and self.ending is not None and self.ending.done

    @property
    def launch(self) -> Launch | None:
        """The launch that has not ended, if there is one."""
        return self.launches[-1] if self.launches and not self.launches[-1].ended else None

    @property
    def place(self) -> Place:
        """Where the job runs now, in the form that its fallbacks have."""
        return Place(profile=self.profile, spec=self.spec, python=self.python, worker=self.worker)

    def run_settings(self, secrets: list[str]) -> RunSettings:
        """Build the `run.json` that the runner reads. `secrets` has only their names."""
        spec = self.spec
        worker = self.worker
        limits = [spec.max_time, self.launch.affords if self.launch else None]
        return RunSettings(
            every_steps=spec.every.steps,
            every_seconds=spec.every.seconds,
            keep=spec.keep,
            time=spec.time,
            max_time=min(filter(None, limits), default=None),
            max_idle=spec.max_idle,
            env=spec.env,
            secrets=secrets,
            launch=self.launch.tag if self.launch else "none" if self.launches else None,
            settled=self.settled_attempts,
            drilled=[drill.attempt for drill in self.drills],
            max_restarts=spec.max_restarts,
            gpus=spec.gpus.count if spec.gpus else 0,
            nodes=spec.nodes,
            ranks=spec.ranks or 1,
            notice=spec.notice,
            may_lose_its_folder=spec.may_lose_its_folder,
            scratch=spec.scratch if spec.nodes == 1 else None,
            away=spec.away,
            watch=spec.watch,
            inputs=worker.inputs,
            fingerprints=worker.fingerprints,
            image=worker.image,
            image_python=spec.python,
            isolated=worker.built or bool(worker.image),
            bin=worker.bin,
            swept=self.sweep.values if self.sweep else {},
            max_parallel=spec.max_parallel if self.sweep else None,
        )

    def recent(self, attempts: Sequence[AttemptReport]) -> list[AttemptReport]:
        """Those of the attempts that came after the last `preempt resume`."""
        return [attempt for attempt in attempts if attempt.number > self.settled_attempts]

    def with_launch(self, **fields: Any) -> JobRecord:
        """Return a copy with these fields replaced in the last launch."""
        return changed(self, launches=[*self.launches[:-1], changed(self.launches[-1], **fields)])
