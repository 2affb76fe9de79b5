"""Runs jobs through `sbatch`, on a cluster that shares the job's folder with this machine."""

from __future__ import annotations

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence

from ...model.rules import Absent, Cause, Ended, Observation, Pending, Running, Unreachable
from ...model.spec import BACKEND_OWN, Spec
from ..base import Backend, NoAnswerError, RefusedError, Target
from . import script

_TIMEOUT = 60
_NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Connection refused|temporarily|Zero Bytes", re.IGNORECASE
)
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
}
_ENDED = {
    "COMPLETED": Cause.EXITED,
    "FAILED": Cause.EXITED,
    "CANCELLED": Cause.CANCELLED,
    "DEADLINE": Cause.CANCELLED,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    **dict.fromkeys(("PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"), Cause.TAKEN_AWAY),
}


def _run(command: list[str], environment: dict[str, str], text: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            env=script.clean_environment(environment),
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except FileNotFoundError:
        raise RefusedError(f"`{command[0]}` is not on the PATH. Run this on the cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"`{command[0]}` did not answer in {_TIMEOUT} s.") from None
    if done.returncode:
        said = "; ".join(
            line.removeprefix(f"{command[0]}: error: ") for line in done.stderr.strip().splitlines()
        )
        if _NO_ANSWER.search(said):
            raise NoAnswerError(f"Slurm does not answer: {said}")
        raise RefusedError(f"Slurm refused: {said}")
    return done.stdout


class SlurmBackend(Backend):
    options = BACKEND_OWN
    poll_seconds = (1.0, 15.0)

    def check(self, spec: Spec, environment: dict[str, str]) -> list[str]:
        if spec.host:
            raise RefusedError(
                f'Reaching Slurm through `host = "{spec.host}"` is not available in this release. '
                "Run the notebook on the cluster, and leave `host` out."
            )
        try:
            _run(["sbatch", "--test-only", *script.resources(spec), "--wrap=true"], environment)
        except RefusedError as error:
            raise RefusedError(
                f"{error}\nCheck the job's resources against `sinfo -a`. Nothing was queued."
            ) from None
        except NoAnswerError as error:
            return [f"{error} The job is submitted once it does."]
        return []

    def submit(self, target: Target) -> str:
        target.output.parent.mkdir(exist_ok=True)
        path = target.output.with_suffix(".sh")
        path.write_text(script.batch_script(target), encoding="utf-8")
        said = _run(
            ["sbatch", "--parsable", *script.arguments(target), str(path)], target.environment
        )
        found = re.search(r"^(\d+)(;\S+)?\s*\Z", said, re.MULTILINE)
        if not found:
            raise NoAnswerError(f"sbatch gave no job id: {said.strip()}")
        return found[1]

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        clusters = defaultdict(list)
        for target in targets:
            clusters[target.environment.get("SLURM_CONF")].append(target)
        seen: dict[str, Observation] = {}
        for members in clusters.values():
            # Hidden partitions need --all. A name can hold anything, so it is not asked for.
            command = [
                "squeue",
                "--all",
                "--noheader",
                "--states=all",
                f"--user={os.getuid()}",
                "--format=%A|%T|%k|%r",
            ]
            try:
                rows = [
                    line.split("|", 3)
                    for line in _run(command, members[0].environment).splitlines()
                ]
            except (NoAnswerError, RefusedError) as error:
                seen.update({target.launch.tag: Unreachable(str(error)) for target in members})
            else:
                queue = [row for row in rows if len(row) == 4]
                seen.update({target.launch.tag: _observe(target, queue) for target in members})
        return [seen[target.launch.tag] for target in targets]

    def cancel(self, target: Target, force: bool) -> None:
        # Slurm sends SIGTERM, and SIGKILL after its KillWait.
        _run(["scancel", "--quiet", str(target.launch.handle)], target.environment)

    def evict(self, target: Target, notice: bool) -> None:
        signal = "--signal=TERM" if notice else "--signal=KILL"
        _run(["scancel", "--quiet", signal, str(target.launch.handle)], target.environment)


def _observe(target: Target, queue: list[list[str]]) -> Observation:
    handle = target.launch.handle
    for job_id, state, comment, reason in queue:
        if job_id == handle if handle else comment == script.comment(target):
            if state in _ENDED:
                return Ended(_ENDED[state], target.output_tail())
            if state in _WAITING:
                return Pending(
                    job_id, "" if reason == "None" else f"Slurm is waiting for: {reason}."
                )
            return Running(job_id)
    if handle is None and not target.output.exists():
        return Absent()
    return Ended(cause_in_log(target.output_tail(), target.output.exists()), target.output_tail())


def cause_in_log(tail: str, started: bool) -> Cause:
    """Slurm forgets a job after MinJobAge. What it wrote to the job's log stays."""
    if not started:  # Only a cancel takes a job out of the queue before it has run.
        return Cause.CANCELLED
    if re.search(r"oom[-_]kill", tail):
        return Cause.OUT_OF_MEMORY
    endings = re.findall(r"\*\*\* (?:JOB|STEP) .* CANCELLED AT \S+( DUE TO [^*]+?)? \*\*\*", tail)
    if not endings:
        return Cause.EXITED if tail else Cause.UNKNOWN
    # A requeued job that is no longer in the queue was cancelled while it waited.
    return Cause.CANCELLED if not endings[-1] or "REQUEUE" in endings[-1] else Cause.TAKEN_AWAY
