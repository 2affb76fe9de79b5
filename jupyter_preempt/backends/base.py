"""The interface that every backend has."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import shlex
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..formats.bundle import BundleManifest
from ..model.inventory import Inventory
from ..model.observations import Absent, Ended, Observation, Pending, Running
from ..model.records import JobRecord, Launch, Site, Worker, changed
from ..model.rules import CANCEL_GRACE
from ..model.spec import Spec
from ..runner.remote.programs import source_of
from ..runner.slurm.commands import clean_environment
from ..sync.bucket_access import ADVICE, OF_THE_MACHINE, RENEWED, BucketAccess, access_for
from ..sync.jobs import fetch_reports, settings_file
from ..sync.storage import Storage, modules_for
from ..sync.transfer_client import TransferClient, Upload
from ..transport import NoAnswerError, PodAccess, RefusedError, Transport, connect
from ..transport.base import OUT, Frames

_KILL_WAIT = 35.0


class NotSetUpError(RefusedError):
    """The backend has nowhere to run a job yet. A dry run can still show what it would ask for."""


@dataclass(frozen=True)
class Client:
    """The machine that submits and supervises a job: this end of every connection."""

    folder: Path  # The store.
    environment: dict[str, str]  # Of the process that submitted the job.

    def connect(
        self, host: str | None, control_socket: str | None = None, pod: PodAccess | None = None
    ) -> Transport:
        """A transport to a host, or with None to this machine. It connects when first used."""
        return connect(
            host, control_socket, clean_environment(self.environment), self.folder / "active", pod
        )

    def reach(self, spec: Spec) -> Transport:
        """A transport to the host that a job's spec names."""
        return self.connect(spec.host, spec.control_socket)

    def storage(self) -> Storage:
        """A client for buckets, with the user's own credentials."""
        return Storage(self.connect(None))

    def bucket_access(self, spec: Spec, url: str | None, shared: str | None = None) -> BucketAccess:
        """What a pod is given to reach the job's folder at `url`, and to read `shared` and its data."""
        return access_for(spec, url, self.connect(None), self.environment, shared)

    def check_buckets(self, spec: Spec, note: str = RENEWED) -> list[str]:
        """Try a job's buckets as its pod would. Returns how long the pod's access lasts."""
        url = spec.storage and f"{spec.storage}/trial-{uuid.uuid4().hex[:8]}"
        if url:
            modules_for(url)
        access = self.bucket_access(spec, url)
        if url and spec.storage_role == OF_THE_MACHINE:
            self.storage().ask("probe", str(spec.storage))
        elif url:
            bare = Client(
                self.folder, {"PATH": self.environment.get("PATH", ""), "HOME": "/nonexistent"}
            )
            try:
                Storage(bare.connect(None), access.variables).ask("probe", url)
            except RefusedError as error:
                raise RefusedError(f"{error} A pod never gets your own. {ADVICE}") from None
        return access.note(note) if url else []

    def link(self, site: Site) -> TransferClient:
        """A client for transfers to a job's site: a host's folder or a volume claim."""
        if claim := site.claim:
            from ..transport.kubernetes.api import Api
            from ..transport.kubernetes.helper_pod import HelperPod

            api = Api.of(claim.context, claim.namespace, self.environment)
            return TransferClient(HelperPod.shared(api, claim.name, claim.visit), site)
        return TransferClient(self.connect(site.host, site.control_socket), site)


@dataclass(frozen=True)
class Target:
    """One launch of one job, with all that a backend needs to act on it."""

    job: JobRecord
    launch: Launch
    folder: Path  # Here. With a site, it mirrors the folder that the worker uses.
    secrets: dict[str, str]
    secrets_file: Path
    client: Client

    @property
    def transport(self) -> Transport:
        return self.client.reach(self.job.spec)

    @property
    def settings_file(self) -> Upload:
        """The job's `run.json`, ready to be uploaded to its site."""
        return settings_file(self.job.id, self.job.run_settings(sorted(self.secrets)))

    @property
    def link(self) -> TransferClient | None:
        """A client for transfers to the job's site. None if the worker uses the folder here."""
        site = self.job.worker.site
        return TransferClient(self.transport, site) if site else None

    @property
    def worker_folder(self) -> Path:
        """The job's folder as the worker sees it."""
        site = self.job.worker.site
        return Path(site.folder(self.job.id)) if site else self.folder

    @property
    def worker_secrets(self) -> Path:
        site = self.job.worker.site
        return Path(site.secrets(self.job.id)) if site else self.secrets_file

    @property
    def command(self) -> list[str]:
        """The command that runs one attempt on the worker."""
        program = str(self.worker_folder / "bundle" / "job.py")
        options = ["--run", str(self.worker_folder), "--secrets", str(self.worker_secrets)]
        return [self.job.python, program, *options, "--launch", self.launch.tag]

    @property
    def setup(self) -> list[str]:
        """The profile's lines, for a login shell.

        That may set the PATH anew, so the folder of the submit's own `python3` is put back first.
        """
        spec = self.job.spec
        python = shutil.which("python3", path=self.client.environment.get("PATH", ""))
        if not (spec.setup and python) or spec.host:
            return spec.setup
        return [f"PATH={shlex.quote(os.path.dirname(python))}:$PATH", *spec.setup]

    @property
    def output(self) -> Path:
        """Where the launch's own output goes. The job's goes to its attempt's log."""
        return self.folder / "launches" / f"{self.launch.tag}.log"

    def output_tail(self) -> str:
        """The end of the launch's own output, which says why a job did not start."""
        try:
            with open(self.output, "rb") as output:
                output.seek(max(0, self.output.stat().st_size - 2000))
                return output.read().decode(errors="replace").strip()
        except FileNotFoundError:
            return ""


class RemoteProcess(Protocol):
    """A program that runs beside a job, for `shell` and `forward`."""

    def frames(self, send: Iterable[bytes], silence: float | None) -> Frames: ...

    def resize(self, columns: int, lines: int) -> None: ...


@dataclass(frozen=True)
class ExecTarget:
    """A way to run programs beside a job."""

    name: str
    python: str
    folder: str  # The job's, there.
    start: Callable[[list[str], bool], RemoteProcess]  # With True, on a terminal.


def no_worker(job: JobRecord) -> RefusedError:
    """The error for a `shell` or a `forward` on a job that has no worker."""
    return RefusedError(f"Job {job.name} has no worker: its state is {job.state}.")


def until_halted(pause: float) -> Iterator[bool]:
    """Pace a loop that ends a worker: yields whether its time to save is up. Raises if it stays."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < CANCEL_GRACE + _KILL_WAIT:
        yield waited > CANCEL_GRACE
        time.sleep(pause)
    raise NoAnswerError("It has been told to end, and is still there.")


class Backend(abc.ABC):
    """Runs launches somewhere. A backend reports what it sees, and `model.rules` decides.

    At a submit, the submitting process calls `check`, and `plan_worker` if the job's machines come
    later. The supervisor then calls `submit` once for each launch, and `poll` until that launch has
    ended. It may call `cancel` or `evict` in between, and calls `release` after a launch that no
    other follows. `preempt rm` calls `discard`. Where the supervisor cannot do its part, as on a
    full disk, a command calls `halt` or `fetch_newest` itself.

    The supervisor can die at any moment, and the next one repeats its last call on a new instance.
    So every method has to be safe to repeat. Raise `NoAnswerError` when the outcome is unknown, and
    `RefusedError` when asking again will not help.
    """

    options: tuple[str, ...] = ()  # Which of `model.options.BACKEND_OWN` it accepts.
    has_nodes = False  # A job may have several.
    has_arrays = False  # It has `submit_together`.
    script_name = "batch script"
    # Between polls: after a change, and when nothing happens. With 0, it is several times a second.
    poll_seconds: tuple[float, float] = (0.0, 0.0)

    @abc.abstractmethod
    def check(self, spec: Spec, client: Client) -> list[str]:
        """Raise if the job could never run here. Returns what the user should know."""

    @abc.abstractmethod
    def inspect(self, spec: Spec, client: Client) -> Inventory:
        """List the partitions, nodes and GPUs, and what is free, for `preempt nodes`."""

    @abc.abstractmethod
    def submit(self, target: Target) -> str:
        """Start the launch, marked with its tag, and return a handle for it."""

    def submit_together(self, targets: Sequence[Target]) -> list[str]:
        """Start a sweep's members in one request, with at most `max_parallel` running at once."""
        raise NotImplementedError

    @abc.abstractmethod
    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        """One observation for each. They are on one cluster.

        A launch with no handle yet is looked for by its tag. Afterwards, the reports in each job's
        folder are at least as new as its observation.
        """

    @abc.abstractmethod
    def cancel(self, target: Target, force: bool) -> None:
        """End the launch for good: with notice, or at once."""

    @abc.abstractmethod
    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        """Send an attempt a notice, or kill it. `worker` is what the attempt has reported."""

    def halt(self, target: Target, discarding: bool) -> list[str]:
        """End the launch with no supervisor, writing nothing here, and wait until it has gone.

        Returns what the user should know, and raises if it may still run. With `discarding`, the
        job's checkpoints are not wanted, and `discard` follows.
        """
        told = None
        for is_late in until_halted(max(0.1, self.poll_seconds[0])):
            force = discarding or is_late
            try:
                (seen,) = self.poll([target])
            except Exception:  # `cancel` may work all the same.
                self.cancel(target, force)
                raise
            if isinstance(seen, Ended | Absent):
                break
            if isinstance(seen, Pending | Running) and told != force:
                launch = changed(target.launch, handle=seen.handle)
                self.cancel(dataclasses.replace(target, launch=launch), force)
                told = force
        return []

    def fetch_newest(self, target: Target, folder: Path) -> None:
        """Download the newest manifest into `folder`, with its pieces if only a pod has them.

        `folder` stands in for the job's own, which cannot be written.
        """
        if site := target.job.worker.site:
            fetch_reports(target.client.link(site), [folder])

    def recovers_alone(self, spec: Spec) -> bool:
        """Whether an evicted job is started again with no supervisor."""
        return False

    def gpu_types(self, spec: Spec, client: Client) -> list[str]:
        """A description of each kind of GPU that the job may get. Empty if there is no telling."""
        return [spec.gpus.type] if spec.gpus and spec.gpus.type else []

    def plan_worker(
        self, spec: Spec, manifest: BundleManifest, worker: Worker, client: Client
    ) -> Worker:
        """Add what has to stay as it was at the submit, for a job whose machines come later."""
        return worker

    def enter(
        self, job: JobRecord, client: Client, or_a_copy: bool
    ) -> AbstractContextManager[ExecTarget]:
        """Open a way to run programs beside the job, for `shell` and `forward`.

        With `or_a_copy`, a stand-in with the same files will do where the job has no worker.
        """
        raise RefusedError(f"The {job.spec.backend} backend has no way into a job's worker.")

    def send_cell(
        self, job: JobRecord, client: Client, attempt: int, request: bytes
    ) -> Generator[bytes, None, None]:
        """Hand a cell from `preempt exec` to an attempt, and yield the parts of its reply.

        Until that comes, it yields blanks. Closing the generator withdraws the cell.
        """
        with self.enter(job, client, or_a_copy=False) as target:
            program = [target.python, "-I", "-c", source_of("runner.remote.send_exec")]
            process = target.start([*program, f"{target.folder}/attempts/{attempt}/exec"], False)
            with contextlib.closing(process.frames([request], None)) as frames:
                for kind, data in frames:
                    yield data if kind == OUT else b""

    def fence_launch(self, target: Target) -> None:
        """Tell the worker's folder that this launch, which never arrived, is to start nothing."""
        if link := target.link:
            link.upload([target.settings_file])

    def release(self, target: Target) -> None:
        """Give up what is still held for a launch that has ended, and that no other follows."""
        return None

    def log_in(self, spec: Spec, client: Client) -> None:
        """Connect from a process that can ask the user for a code."""
        client.reach(spec).run("true")

    def discard(self, job: JobRecord, folder: Path, client: Client) -> None:
        """Give up what the backend still keeps for a job that is being removed."""
        return None

    def strays(self, spec: Spec, client: Client, owned: Collection[str]) -> list[str]:
        """A line for each machine of ours that costs money and is not among these names."""
        return []

    def script(self, target: Target) -> str | None:
        """What `submit` would hand over, for `--dry-run`."""
        return None

    def export(self, job: JobRecord, folder: Path) -> list[str] | None:
        """Add what submits an exported bundle by hand, and return the command to run there."""
        return None
