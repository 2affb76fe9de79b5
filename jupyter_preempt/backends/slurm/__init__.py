"""Runs jobs through `sbatch`, on this cluster or through a login node."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...formats.sweep_ids import number_of, sweep_id_of
from ...model.findings import Finding
from ...model.inventory import Inventory
from ...model.observations import Cause, Ended, Observation
from ...model.records import RUNNING, STARTING, JobRecord
from ...model.spec import Spec
from ...runner.slurm import commands
from ...sync import jobs as sync
from ...sync.transfer_client import Upload
from ...transport import NoAnswerError, RefusedError, Transport
from ...transport.interactive import InteractiveProcess
from ..base import Backend, Client, ExecTarget, Target, no_worker, until_halted
from . import fit, inventory, queue, script
from .calls import call
from .places import PlacesInLine


def _send(target: Target, beside: Mapping[str, str] | None = None) -> Path:
    """Put the job and its batch script where the nodes find them. Returns that script's path."""
    target.output.parent.mkdir(exist_ok=True)
    job_id, scripts = target.job.id, []
    tag = target.launch.tag
    texts = {f"{tag}.sh": script.for_launch(target), tag + script.GUARD_SUFFIX: script.guard()}
    for name, text in {**texts, **(beside or {})}.items():
        path = target.output.with_name(name)
        path.write_text(text, encoding="utf-8")
        scripts.append(Upload(f"jobs/{job_id}/launches/{path.name}", path))
    if target.link:
        private = sync.as_json(f"secrets/{job_id}.json", {"secrets": target.secrets})
        sync.send_job(target.link, target.folder, [*scripts, target.settings_file, private])
    return target.worker_folder / "launches" / f"{tag}.sh"


def _sbatch(targets: Sequence[Target], words: Sequence[str]) -> str:
    first = script.environment_file(targets[0])
    names = " ".join(script.environment_file(target).name for target in targets)
    save = (
        f"(cd {shlex.quote(str(first.parent))}; umask 077; for f in {names}; do env -0 > $f; done)"
    )
    before = f"{script.unset_overrides(targets[0].job.spec)}; {save}"
    said = call(targets[0].transport, ["sbatch", "--parsable", *words], before).out
    if not (handle := commands.job_id(said)):
        raise NoAnswerError(f"sbatch gave no job id: {said.strip()}")
    return handle


def _release(transport: Transport, tasks: Sequence[str]) -> None:
    call(transport, ["scontrol", "release", ",".join(tasks)])


def _with_a_cause(target: Target, seen: Observation, listing: queue.QueueListing) -> Observation:
    """Tell a cancel from a failed start, for a job that has no log and that Slurm has forgotten."""
    is_cancelled = isinstance(seen, Ended) and seen.cause is Cause.CANCELLED
    if not is_cancelled or target.job.ending or listing.knows(target) or target.output.exists():
        return seen
    words = ["sacct", "--allocations", "--noheader", "--parsable2", "--format=State"]
    state = ""
    with contextlib.suppress(RefusedError):  # The site keeps no accounts.
        state = call(target.transport, [*words, f"--jobs={target.launch.handle}"]).out.strip()
    if state.startswith("FAILED"):
        return Ended(Cause.EXITED, queue.NO_LOG)
    doubt = Finding(
        summary="It was cancelled as it waited, or it failed to start.", fix=queue.NO_LOG
    )
    return seen if state else Ended(Cause.CANCELLED, findings=(doubt,))


class SlurmBackend(Backend):
    """Runs each launch as a chain of Slurm jobs, each of which queues its own successor."""

    options = (
        "partition",
        "constraint",
        "account",
        "qos",
        "sbatch",
        "template",
        "image",
        "host",
        "control_socket",
        "workdir",
        "max_mem",
    )
    has_nodes = has_arrays = True
    poll_seconds = (1.0, 30.0)

    def __init__(self) -> None:
        self._places = PlacesInLine()

    def recovers_alone(self, spec: Spec) -> bool:
        return True

    def check(self, spec: Spec, client: Client) -> list[str]:
        transport = client.reach(spec)
        if spec.host:  # A controller that is away is waited for. A host that is away is an error.
            transport.run("true")
        return fit.check(spec, transport)

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        return inventory.read(client.reach(spec))

    def gpu_types(self, spec: Spec, client: Client) -> list[str]:
        with contextlib.suppress(NoAnswerError, RefusedError):
            if found := fit.gpu_types(spec, self.inspect(spec, client)):
                return found
        return super().gpu_types(spec, client)

    def script(self, target: Target) -> str:
        return script.for_launch(target)

    def export(self, job: JobRecord, folder: Path) -> list[str]:
        path = folder / script.EXPORTED
        path.write_text(script.for_export(job), encoding="utf-8")
        path.with_suffix(script.GUARD_SUFFIX).write_text(script.guard(), encoding="utf-8")
        return ["sbatch", script.EXPORTED]

    def submit(self, target: Target) -> str:
        return _sbatch([target], [str(_send(target))])

    def submit_together(self, targets: Sequence[Target]) -> list[str]:
        first = targets[0]
        text, options = script.for_array(first)
        for target in targets[1:]:
            _send(target)
        # Beside the first member's own, under the sweep's id. Slurm keeps a copy of it.
        name = first.launch.tag.replace(first.job.id, sweep_id_of(first.job.id)) + ".sh"
        path = _send(first, {name: text}).with_name(name)
        numbers = [number_of(target.job.id) for target in targets]
        options += [f"--array={','.join(map(str, numbers))}", "--hold"]
        array = _sbatch(targets, [*options, str(path)])
        handles = [f"{array}_{number}" for number in numbers]
        with contextlib.suppress(NoAnswerError, RefusedError):  # The next poll sees to it.
            _release(first.transport, handles[: first.job.spec.max_parallel])
        return handles

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        transport, link = targets[0].transport, targets[0].link
        snapshot = queue.QueueListing.take(transport)
        if link:
            sync.fetch_reports(link, [target.folder for target in targets])
        seen = [_with_a_cause(target, snapshot.observe(target), snapshot) for target in targets]
        if strays := [
            job for pair in zip(targets, seen, strict=True) for job in snapshot.strays(*pair)
        ]:
            with contextlib.suppress(RefusedError):
                call(transport, ["scancel", "--quiet", *strays])
        if due := snapshot.due(targets, seen):
            with contextlib.suppress(RefusedError):
                _release(transport, due)
        return self._places.add_to(targets, seen, snapshot)

    def cancel(self, target: Target, force: bool) -> None:
        # Slurm sends SIGTERM, and SIGKILL after its KillWait. The successor goes first.
        jobs = str(target.launch.handle).split(",")
        call(target.transport, ["scancel", "--quiet", *reversed(jobs)])

    def halt(self, target: Target, discarding: bool) -> list[str]:
        told: set[str] = set()
        for _ in until_halted(1):  # A job may queue its successor as it leaves.
            listing = queue.QueueListing.take(target.transport)
            if not (live := listing.live(target)):
                break
            if new := [row.id for row in live if row.id not in told]:
                call(target.transport, ["scancel", "--quiet", *new])
                told.update(new)
        if target.launch.handle or told or listing.knows(target):
            return []
        return [
            f"Slurm on {target.transport.name} has no job of it. If it ran elsewhere, look there."
        ]

    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        if target.link:
            target.link.upload([target.settings_file])
        # The step: SIGKILL for the whole job is a cancel to Slurm.
        if not (worker and re.fullmatch(r"[0-9]+(_[0-9]+)?\.[0-9]+", worker)):
            worker = f"{str(target.launch.handle).split(',')[0]}.0"
        signal = "--signal=TERM" if notice else "--signal=KILL"
        with contextlib.suppress(RefusedError):  # It has ended meanwhile.
            call(target.transport, ["scancel", "--quiet", signal, worker])

    @contextlib.contextmanager
    def enter(self, job: JobRecord, client: Client, or_a_copy: bool) -> Iterator[ExecTarget]:
        transport, site = client.reach(job.spec), job.worker.site
        folder = site.folder(job.id) if site else str(client.folder / "jobs" / job.id)
        name, step = transport.name, []
        if job.launch and job.queue and job.state in (STARTING, RUNNING):
            # `srun` takes an array's task only by its number.
            words = ["squeue", "--all", "--noheader", "--format=%A", f"--jobs={job.queue.id}"]
            number = call(transport, words).out.strip()
            name = f"Slurm job {job.queue.id}"
            step = ["srun", f"--jobid={number}", "--overlap", "--relative=0", "--nodes=1"]
            step += ["--ntasks=1", "--unbuffered", "--quiet", "--job-name=preempt-shell"]
            if job.spec.cpus:
                step.append(f"--cpus-per-task={job.spec.cpus}")
        elif not or_a_copy:
            raise no_worker(job)
        start = InteractiveProcess.starter(transport, job.python, job.spec.setup, step)
        yield ExecTarget(name, job.python, folder, start)
