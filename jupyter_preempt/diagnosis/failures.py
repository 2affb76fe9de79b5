"""Recognises common failures, such as running out of memory, by their error messages."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..formats.attempt_report import AttemptReport
from ..formats.exits import FAILED, KILLED, OUT_OF_MEMORY
from ..formats.run_layout import RunLayout
from ..model import records
from ..model.findings import Finding
from ..model.records import JobRecord
from ..model.units import format_size
from . import sizing

_TAIL = 16 << 10
_LAST_LINES = 40  # Of a command's output. An error before those did not end it.


@dataclass(frozen=True)
class _Case:
    job: JobRecord
    attempts: Sequence[AttemptReport]
    found: re.Match[str]

    @property
    def resume(self) -> str:
        return f"preempt resume {self.job.id}"


Answer = tuple[str, list[str], str]  # The summary, further evidence, and the fix.


def _gpu_memory(case: _Case) -> Answer:
    peak = sizing.peak(case.attempts, "gpu memory")
    return (
        "The GPU ran out of memory.",
        [f"The most that was seen in use: {format_size(peak)}."] if peak else [],
        f"`{case.resume} --gpus TYPE:N` takes a larger GPU. Or submit the cell with a smaller batch, "
        "and accumulate gradients.",
    )


def _host_memory(case: _Case) -> Answer:
    spec = case.job.spec
    peak = sizing.peak(case.attempts, "memory")
    evidence = [f"It had --mem {sizing.as_option(spec.mem)}."] if spec.mem else []
    evidence += [f"The most that was seen in use: {format_size(peak)}."] if peak else []
    more = sizing.as_option(2 * (spec.mem or max(peak or 0, 2**30)))
    fix = f"`{case.resume} --mem {more}` goes on with more."
    if spec.backend in ("local", "ssh"):
        fix = f"The job has all of its machine. `{case.resume} --on PROFILE` moves it to a larger one."
    return "The job ran out of memory.", evidence, fix


def _disk(case: _Case) -> Answer:
    what = "quota is used up" if "quota" in case.found[0].lower() else "is full"
    fix = "Free some space: `preempt rm --older-than 7d` removes old jobs. "
    if case.job.active:
        return (
            f"The disk {what}, so no checkpoint can be written.",
            [],
            f"{fix}The job tries again.",
        )
    fix += f"Then `{case.resume} --keep 1`, or with --disk or another profile's `workdir`."
    return f"The disk {what}.", [], fix


def _module(case: _Case) -> Answer:
    return (
        f"The worker has no module `{case.found[1]}`.",
        [f"The job ran with {case.job.python}."],
        f"`{case.resume} --requirements FILE` installs packages, and --python names an interpreter "
        "that has them. For a file of your own, submit again with --include.",
    )


def _file(case: _Case) -> Answer:
    name = case.found[1]
    fix = (
        f"Check the path. If another job or cell makes the file, then `{case.resume}` once it has."
    )
    if os.path.exists(os.path.join(case.job.folder, name.replace("\0", ""))):
        option = "--data" if os.path.isabs(name) else "--include"
        fix = f"It is on this machine, but was not sent. Submit again with `{option} {name}`."
    return f"The worker has no file {name}.", [], fix


def _collective(case: _Case) -> Answer:
    return (
        "The ranks waited for each other until their time ran out.",
        [],
        f"`preempt logs {case.job.id} --rank N` shows where each was. All must make the same "
        "collective calls. For a long pause on one, give `init_process_group` a longer `timeout`. "
        f"For the network, `{case.resume} --env NCCL_DEBUG=INFO`.",
    )


def _policy(case: _Case) -> Answer:
    return (
        "Slurm refuses the job under its account or QOS.",
        [],
        f"`preempt nodes {case.job.profile}` lists yours, with their limits. `{case.resume}` takes "
        "another --account or --qos.",
    )


_NO_SPACE = r"No space left on device|Disk quota exceeded"
_KNOWN: dict[str, Callable[[_Case], Answer]] = {
    r"(?:CUDA|HIP) (?:error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor": _gpu_memory,
    r"The job ran out of memory|MemoryError|can't allocate memory|std::bad_alloc": _host_memory,
    _NO_SPACE: _disk,
    r"No module named '?([\w.]+)": _module,
    r"No such file or directory: '([^'\n]+)'": _file,
    r"can't open file '(?:[^'\n]*/(?:work|mirror(?:/[^/]+){4})/)?([^'\n]+)'": _file,
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (?:recv|send)"
    r"|Timed out after \d+ seconds waiting for clients|DistStoreError|NCCL.* timed? ?out": _collective,
    r"Slurm refused.*(?:QOS|Assoc|[Aa]ccount|qos)": _policy,
}


@functools.lru_cache(64)
def _tail(path: Path, size: int) -> list[str]:
    with open(path, "rb") as file:
        file.seek(max(0, size - _TAIL))
        return file.read(_TAIL).decode(errors="replace").splitlines()[-_LAST_LINES:]


def last_lines(layout: RunLayout, attempt: AttemptReport) -> Iterator[str]:
    """The last lines of each rank's output, in reverse order."""
    for path in sorted(layout.attempt(attempt.number).glob("*.log"))[:64]:
        with contextlib.suppress(OSError):
            yield from filter(str.strip, reversed(_tail(path, path.stat().st_size)))


def _recognise(
    job: JobRecord, attempts: Sequence[AttemptReport], lines: list[str]
) -> list[Finding]:
    for line in lines:
        for pattern, explain in _KNOWN.items():
            if found := re.search(pattern, line[:2000]):
                summary, evidence, fix = explain(_Case(job, attempts, found))
                said = [] if line == OUT_OF_MEMORY else [line.strip()[:400]]
                return [Finding(summary=summary, evidence=said + evidence, fix=fix)]
    return []


def of(job: JobRecord, attempts: Sequence[AttemptReport], layout: RunLayout) -> list[Finding]:
    """Explain a job's failure, if its message or its last output matches a known pattern."""
    recent = job.recent(attempts)
    lines = job.message.splitlines()[::-1] if job.state == records.FAILED else []
    if job.active and recent:
        warnings = recent[-1].warnings if recent[-1].cannot_save else []
        lines += [text for text in warnings if re.search(_NO_SPACE, text)]
    # An exception is in the job's message. Why a command failed or aborted is only in its output.
    for attempt in recent[-2:] if job.active else recent[-1:]:
        aborted = attempt.exit == KILLED and attempt.code not in (-9, -15)
        if aborted or (attempt.exit == FAILED and "exited with" in (attempt.error or "")):
            lines += last_lines(layout, attempt)
    return _recognise(job, attempts, lines)
