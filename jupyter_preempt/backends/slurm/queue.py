"""One look at the queue, and what it says about each launch."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ...formats.event_log import events_of_kind
from ...formats.launch_events import LaunchEnded, SuccessorQueued
from ...model.observations import Absent, Cause, Ended, Observation, Pending, Running
from ...model.records import Queue
from ...model.rules import ITS_TURN
from ...runner.slurm import endings, sweep_throttle
from ...runner.slurm.commands import number
from ...transport import Transport
from ..base import Target
from .calls import call
from .reasons import HELD_BY_SLURM, OVER_A_LIMIT, explain, in_plain_words

_WAITING = {
    *("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"),
    *("RESV_DEL_HOLD", "EXPEDITING"),
}
_NOT_IN_LINE = re.compile(r"Dependency|JobHeld|BeginTime|Limit|held")
_CAUSES = {endings.CANCELLED: Cause.CANCELLED, endings.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY}
# A step that is ended before the runner is up leaves a job that Slurm calls FAILED.
_SIGNALLED = re.compile(r"srun: .*(: (Killed|Terminated)$|step aborted)|\*\*\* STEP \S+ ON", re.M)
NO_LOG = "It wrote no log, so its node may not see the job's folder. Set `workdir` in the profile."


class Row(NamedTuple):
    """One line of `squeue`. A job's name can hold any character, so it is not asked for."""

    id: str
    state: str
    partitions: str
    priority: str
    start: str
    end: str
    limit: str
    reason: str
    command: str  # The batch script's path, which has the launch's tag in it.


def _running(handle: str, row: Row) -> Running:
    if row.state in ("SUSPENDED", "STOPPED"):
        reason = "Suspended for a job of higher priority. It goes on after that."
        return Running(handle, reason, Queue(id=row.id), vacant=True)
    ends = None if row.limit == "UNLIMITED" else number(row.end)
    return Running(handle, "", Queue(id=row.id, ends=ends))


class QueueListing:
    """The result of one `squeue`, from which all launches on a cluster are observed."""

    @classmethod
    def take(cls, transport: Transport, waiting_in: Collection[str] = ()) -> QueueListing:
        """Run `squeue` for the user's jobs, or for everyone's that wait in some partitions."""
        # Hidden partitions need --all.
        words = ["squeue", "--all", "--array", "--noheader", "--format=%i|%T|%P|%Q|%S|%e|%l|%r|%o"]
        others = ["--states=PENDING", f"--partition={','.join(sorted(waiting_in))}"]
        words += others if waiting_in else ["--states=all", "--me"]
        lines = call(transport, words, "export SLURM_TIME_FORMAT=%s").out.splitlines()
        rows = (line.split("|", len(Row._fields) - 1) for line in lines)
        whole = [
            Row(*row)
            for row in rows
            if len(row) == len(Row._fields) and sweep_throttle.is_job(row[0])
        ]
        return cls(whole)

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = {row.id: row for row in rows}
        self._of_job: dict[str, list[tuple[str, Row]]] = defaultdict(list)
        for row in rows:
            if found := sweep_throttle.launch_of(row.id, row.command):
                self._of_job[found[0]].append((found[1], row))

    def _own(self, target: Target) -> list[Row]:
        """Oldest first. A site's wrapper may hide the script's path, so the handle counts too."""
        ids = {row.id for tag, row in self._of_job[target.job.id] if tag == target.launch.tag}
        ids.update((target.launch.handle or "").split(","))
        return [
            self._rows[job] for job in sorted(ids & self._rows.keys(), key=sweep_throttle.order_of)
        ]

    def live(self, target: Target) -> list[Row]:
        """The Slurm jobs of all of a job's launches that have not ended, newest first."""
        rows = {*self._own(target), *(row for _, row in self._of_job[target.job.id])}
        live = [row for row in rows if row.state not in endings.STATES]
        return sorted(live, key=lambda row: sweep_throttle.order_of(row.id), reverse=True)

    def knows(self, target: Target) -> bool:
        """Whether Slurm remembers any of the job's launches."""
        return bool(self._own(target) or self._of_job[target.job.id])

    def observe(self, target: Target) -> Observation:
        """The state of one launch."""
        own = self._own(target)
        live = [row for row in own if row.state not in endings.STATES]
        handle = ",".join(row.id for row in live)
        for row in reversed(live):
            if row.state not in _WAITING:
                return _running(handle, row)
        return self._waiting_or_ended(target, handle, own, live)

    def _waiting_or_ended(
        self, target: Target, handle: str, own: list[Row], live: list[Row]
    ) -> Observation:
        journal = target.output.with_suffix(".jsonl")
        follows = {event.job: event.after for event in events_of_kind(journal, SuccessorQueued)}
        known = [*(row.id for row in own), *follows, *(target.launch.handle or "").split(",")]
        log = endings.read_log(target.output)
        known += re.findall(endings.greeting(r"([\d_]+)"), log)
        if not (known := [job for job in known if sweep_throttle.is_job(job)]):
            return Absent()
        last = live[0].id if live else max(known, key=sweep_throttle.order_of)
        if not live and self._state(last) not in (None, *endings.STATES):
            return Pending(last)  # A successor that only the journal knows to be this launch's.
        # The job before the last decides too: a cancel of it also releases its successor.
        deciding = [follows.get(last)] if live else [follows.get(last), last]
        if why := self._why_over(journal, deciding, log):
            return Ended(_CAUSES.get(why, Cause.UNKNOWN), target.output_tail())
        if any(HELD_BY_SLURM.fullmatch(row.reason) for row in live):
            return Ended(Cause.TAKEN_AWAY)  # So it is cancelled as a stray, and submitted anew.
        return self._pending(target, handle, live[0]) if live else self._ended(last, log)

    def _why_over(self, journal: Path, jobs: list[str | None], log: str) -> str | None:
        """Why no attempt may follow: what the journal says, or else how these Slurm jobs ended."""
        for event in events_of_kind(journal, LaunchEnded):
            return event.why or "it has ended"
        for job in filter(None, jobs):
            if why := endings.ending(job, self._state(job), log):
                return why
        return None

    def _state(self, job: str) -> str | None:
        return self._rows[job].state if job in self._rows else None

    def _pending(self, target: Target, handle: str, row: Row) -> Pending:
        if row.reason == sweep_throttle.HELD and "_" in row.id:
            return Pending(handle, ITS_TURN, Queue(id=row.id, held=True))
        queue = Queue(id=row.id, reason=row.reason, expected_start=number(row.start))
        # With several partitions, the reason is that of only one.
        is_hopeless = "," not in row.partitions and bool(OVER_A_LIMIT.fullmatch(row.reason))
        findings = explain(target.job, queue)
        return Pending(handle, in_plain_words(row.reason), queue, findings, is_hopeless)

    def in_line(self, job: str) -> Row | None:
        """A Slurm job's row, if it waits for its turn and for nothing else."""
        row = self._rows.get(job)
        return (
            row if row and row.state == "PENDING" and not _NOT_IN_LINE.search(row.reason) else None
        )

    def place_of(self, row: Row) -> int:
        """The place of a job in the shortest of its lines, among the jobs of this listing."""
        ahead = [r for r in self._rows.values() if self.in_line(r.id) and _rank(r) < _rank(row)]
        counts = (
            sum(n in r.partitions.split(",") for r in ahead) for n in row.partitions.split(",")
        )
        return min(counts) + 1

    def _ended(self, job: str, log: str) -> Ended:
        said = log.rpartition(endings.greeting(job))[2]
        said = said.partition("\n")[2].strip()[-2000:] if said != log else log.strip()[-2000:]
        state = self._state(job)
        exited = state in ("COMPLETED", "FAILED") or (not state and said and " DUE TO " not in said)
        if exited and not (_SIGNALLED.search(said) or endings.REPLACED in said):
            return Ended(Cause.EXITED, said if log else NO_LOG)
        return Ended(Cause.TAKEN_AWAY)

    def due(self, targets: Sequence[Target], seen: Sequence[Observation]) -> list[str]:
        """The held tasks whose turn it is. A member that has just ended may yet be started again."""
        caps = {t.job.sweep.id: t.job.spec.max_parallel for t in targets if t.job.sweep}
        for target, now in zip(targets, seen, strict=True):
            if target.job.sweep and isinstance(now, Ended):
                caps[target.job.sweep.id] -= 1
        live = [r for r in self._rows.values() if r.state not in endings.STATES] if caps else []
        queued = [(row.id, row.reason, row.command) for row in live]
        return [job for pair in caps.items() for job in sweep_throttle.to_release(queued, *pair)]

    def strays(self, target: Target, seen: Observation) -> list[str]:
        """The successor of a launch that has ended, and an earlier launch whose sbatch came late."""
        rows = [row for tag, row in self._of_job[target.job.id] if tag != target.launch.tag]
        rows += self._own(target) if isinstance(seen, Ended) else []
        return [row.id for row in rows if row.state in _WAITING]


def _rank(row: Row) -> tuple[int, ...]:
    return -(number(row.priority) or 0), *sweep_throttle.order_of(row.id)
