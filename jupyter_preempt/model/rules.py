"""Decides what to do about a job next. Pure: the supervisor looks, asks this, and acts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..formats import restart_limits
from ..formats.attempt_report import AttemptReport
from ..formats.exits import EVICTED, FAILED, KILLED, MAX_TIME, OUT_OF_MEMORY, SUCCEEDED
from ..formats.restart_limits import FRUITLESS_STARTS, SAME_STEP_DEATHS, Limit
from . import costs, records
from .observations import Absent, Cause, Ended, Observation, Pending, Running, Unreachable
from .records import JobRecord
from .units import format_duration, format_size

CANCEL_GRACE = 10.0  # Seconds that a cancelled job gets to save before it is killed.
_LIMIT_GRACE = 120.0  # The same, where it is we who end it.
SHORT_STAYS = 3  # Evictions in a row, each within --fallback-after, at which a job falls back.
_TAKEN = (None, EVICTED, KILLED)
ITS_TURN = "Waiting for its turn in the sweep."
LOST = "lost"  # How a launch ends that its backend has never heard of.
LOST_REQUEST = 10.0  # A request that a killed supervisor had under way may still arrive this late.


@dataclass(frozen=True)
class Show:
    state: str
    message: str = ""


@dataclass(frozen=True)
class Start:
    pass


@dataclass(frozen=True)
class Close:
    """The open launch is over. With a `state`, so is the job."""

    outcome: str
    state: str | None = None
    message: str = ""


@dataclass(frozen=True)
class Stop:
    """Take the worker away, to end the job in `state`."""

    state: str
    message: str
    force: bool


@dataclass(frozen=True)
class Kill:
    """A drill's notice has run out."""

    worker: str | None


@dataclass(frozen=True)
class Move:
    """No launch is open. Go on with the next profile."""

    because: str


@dataclass(frozen=True)
class Grow:
    """The open launch has run out of memory. Go on with this much."""

    mem: int
    message: str


Action = Show | Start | Close | Stop | Kill | Move | Grow


@dataclass(frozen=True)
class Facts:
    attempts: Sequence[AttemptReport]
    finished: bool  # The final checkpoint is there.
    seen: Observation | None  # None when no launch is open.
    parent_state: str | None = None  # None when it has been removed.
    cost: costs.Cost | None = None  # Only for a job with --max-cost.
    has_turn: bool = True  # Its sweep has room for it.
    is_portable: bool = True  # Its checkpoints have all that it needs to go on elsewhere.


def next_action(job: JobRecord, facts: Facts, now: float) -> Action:
    launch = job.launch
    if launch is None:
        return _between_launches(job, facts, now)
    own = [attempt for attempt in facts.attempts if attempt.launch == launch.tag]
    match facts.seen:
        case Ended() as ended:
            return _after_end(job, facts, own, ended)
        case Absent(asked) if asked - launch.made > LOST_REQUEST:
            return _after_end(job, facts, own, Ended(Cause.UNKNOWN)) if own else Close(LOST)
        case Pending() | Running():
            return _while_open(job, facts, own, now)
        case Unreachable(reason):
            # Silence is not death: a second attempt would race the first.
            return Show(job.state, reason)
    return Show(job.state, job.message)


def _between_launches(job: JobRecord, facts: Facts, now: float) -> Action:
    if facts.finished:
        return Show(records.SUCCEEDED)
    if job.ending and job.ending.state == records.MOVING:
        return Move(job.ending.message)
    if job.ending:
        return Show(job.ending.state, job.ending.message)
    if job.awaits_parent and facts.parent_state != records.SUCCEEDED:
        if facts.parent_state and facts.parent_state not in records.ENDED:
            return Show(records.QUEUED, f"Waiting for job {job.parent}.")
        return Show(
            records.STOPPED,
            f"Job {job.parent}, which this one comes after, is {facts.parent_state or 'removed'}. "
            "Once that job has succeeded, resume this one.",
        )
    if reason := limit_reached(job, job.recent(facts.attempts)):
        return Show(records.STOPPED, reason)
    if _is_out_of_money(job, facts, margin=1.0):
        return Show(records.STOPPED, costs.at_max_cost(job))
    if because := _reason_to_move(job, facts, now):
        return Move(because)
    if not facts.has_turn:
        return Show(records.QUEUED, ITS_TURN)
    silent = _launches_without_attempt(job, facts)
    if silent >= FRUITLESS_STARTS:
        return Show(records.STOPPED, f"The job was started {silent} times and never began to run.")
    if silent > 2 and now - job.launches[-1].made < min(2.0 ** (silent - 3), 60):
        return Show(job.state, job.message)
    return Start()


def _is_out_of_money(job: JobRecord, facts: Facts, margin: float = 0.0) -> bool:
    """RunPod's pods see to that themselves."""
    limit, cost = job.spec.max_cost, facts.cost
    return bool(limit and cost and job.spec.price and costs.seconds_afforded(limit, cost) <= margin)


def has_no_room(seen: Observation | None) -> bool:
    if isinstance(seen, Pending):
        return not (seen.queue and seen.queue.held)
    return isinstance(seen, Running) and seen.vacant and not seen.silent


def _reason_to_move(job: JobRecord, facts: Facts, now: float) -> str | None:
    if not (job.fallbacks and facts.is_portable):
        return None
    patience = job.spec.fallback_after
    if job.waiting_since and now - job.waiting_since >= patience:
        return f"{job.profile} had no room for {format_duration(patience)}"
    if isinstance(facts.seen, Running) and not has_no_room(facts.seen):
        return None  # A job that has a worker is left to run.
    drilled = {drill.attempt for drill in job.drills}
    last = [a for a in job.recent(facts.attempts) if a.number not in drilled][-SHORT_STAYS:]
    short = [a for a in last if a.exit in _TAKEN and a.seconds < patience]
    if len(short) == SHORT_STAYS:
        return f"{job.profile} evicted it {SHORT_STAYS} times in a row"
    return None


def turns(members: Sequence[JobRecord]) -> set[str]:
    """Of one sweep's active members, those that have no launch and may have one."""
    idle = [job for job in members if not job.launch]
    begun = [job for job in idle if len(job.launches) > job.settled_launches]
    busy = [job for job in members if job.launch and not (job.queue and job.queue.held)]
    room = max(job.spec.max_parallel for job in members) - len(busy) - len(begun)
    fresh = sorted(job.id for job in idle if job not in begun)
    return {*(job.id for job in begun), *fresh[: max(0, room)]}


def _launches_without_attempt(job: JobRecord, facts: Facts) -> int:
    began = {attempt.launch for attempt in facts.attempts}
    recent = job.launches[job.settled_launches :]
    return next(
        (n for n, launch in enumerate(reversed(recent)) if launch.tag in began), len(recent)
    )


def _while_open(job: JobRecord, facts: Facts, own: list[AttemptReport], now: float) -> Action:
    if job.ending:
        signalled = job.ending.signalled
        grace = CANCEL_GRACE if job.ending.state == records.CANCELLED else _LIMIT_GRACE
        if signalled is None or now - signalled > grace:
            return Stop(job.ending.state, job.ending.message, force=signalled is not None)
        return Show(job.state, "Stopping.")
    current = own[-1] if own else None
    waiting = facts.seen if isinstance(facts.seen, Pending) else None
    if current and waiting:  # The scheduler is about to start it again by itself.
        if facts.finished:
            return Stop(records.SUCCEEDED, "", force=False)
        if current.exit == FAILED and not _more_memory(job, current.error):
            return Stop(records.FAILED, current.error or "The job failed.", force=False)
        if reason := limit_reached(job, job.recent(facts.attempts)):
            return Stop(records.STOPPED, reason, force=False)
    if because := _reason_to_move(job, facts, now):
        return Stop(records.MOVING, because, force=False)
    # Elsewhere the bill is for the attempts alone, so the runner can tell.
    if job.spec.rents and _is_out_of_money(job, facts) and not facts.finished:
        return Stop(records.STOPPED, costs.at_max_cost(job), force=False)
    if isinstance(facts.seen, Running):
        if facts.seen.paused:
            return Show(records.RECOVERING, facts.seen.paused)
        if current and _is_bygone(current, facts.seen):
            current = None
    if current and not waiting and current.exit is None:
        if any(drill.attempt == current.number and now >= drill.kill_at for drill in job.drills):
            return Kill(current.worker)
        if current.running:
            return Show(records.RUNNING)
    if current and not waiting and current.exit in (SUCCEEDED, FAILED, MAX_TIME):
        return Show(job.state)
    restarted = len(job.recent(facts.attempts)) > (
        1 if current and current.exit is None and not waiting else 0
    )
    first = records.QUEUED if waiting else records.STARTING
    note = facts.seen.note if isinstance(facts.seen, Running) else ""
    return Show(records.RECOVERING if restarted else first, waiting.reason if waiting else note)


def _is_bygone(attempt: AttemptReport, seen: Running) -> bool:
    """It was killed, and its successor has not reported yet."""
    if seen.first_attempt is not None:
        return attempt.number < seen.first_attempt
    return bool(attempt.worker and seen.queue and attempt.worker.partition(".")[0] != seen.queue.id)


def _after_end(job: JobRecord, facts: Facts, own: list[AttemptReport], ended: Ended) -> Action:
    last = own[-1] if own else None
    if facts.finished:
        return Close(SUCCEEDED, records.SUCCEEDED)
    if job.ending and job.ending.state == records.MOVING:
        if last and last.exit == FAILED:
            return Close(FAILED, records.FAILED, last.error or "The job failed.")
        return Close(EVICTED, records.RECOVERING if facts.attempts else records.QUEUED)
    if job.ending:
        outcome = records.CANCELLED if job.ending.state == records.CANCELLED else EVICTED
        return Close(outcome, job.ending.state, job.ending.message)
    if ended.cause is Cause.REFUSED:
        return Close(
            EVICTED if last and last.exit != FAILED else FAILED,
            records.FAILED,
            ended.output,
        )
    if ended.cause is Cause.AT_LIMIT:
        return Close(EVICTED, records.STOPPED, ended.output)
    error = last.error if last else None
    if mem := _more_memory(job, OUT_OF_MEMORY if ended.cause is Cause.OUT_OF_MEMORY else error):
        had = format_size(job.spec.mem or 0)
        return Grow(mem, f"It ran out of its {had} of memory, and goes on with {format_size(mem)}.")
    if ended.cause is Cause.OUT_OF_MEMORY:
        return Close(FAILED, records.FAILED, OUT_OF_MEMORY)
    if last and last.exit == FAILED:
        return Close(FAILED, records.FAILED, last.error or "The job failed.")
    if ended.cause is Cause.CANCELLED:
        return Close(records.CANCELLED, records.CANCELLED, "Cancelled through the scheduler.")
    if last is None and ended.cause is Cause.EXITED:
        message = f"The job could not be started:\n{ended.output or 'it printed nothing'}"
        return Close(FAILED, records.FAILED, message)
    return Close(EVICTED)


def _more_memory(job: JobRecord, error: str | None) -> int | None:
    mem, most = job.spec.mem, job.spec.max_mem
    can_grow = error == OUT_OF_MEMORY and mem and most and mem < most
    return min(2 * mem, most) if mem and most and can_grow else None


def limit_reached(job: JobRecord, attempts: Sequence[AttemptReport]) -> str | None:
    """Why a job whose attempts have all ended should not be started again."""
    drilled = {drill.attempt for drill in job.drills}
    match restart_limits.reached(attempts, job.spec.max_restarts, drilled):
        case Limit.MAX_TIME if _cost_came_first(job):
            return costs.at_max_cost(job)
        case Limit.MAX_TIME:
            return (
                f"Stopped at --max-time {format_duration(job.spec.max_time or 0)}. "
                f"`preempt resume {job.id}` goes on from its last checkpoint."
            )
        case Limit.MAX_RESTARTS:
            return (
                f"Stopped at --max-restarts {job.spec.max_restarts}. "
                f"`preempt resume {job.id}` goes on."
            )
        case Limit.SAME_STEP:
            last = next(a for a in reversed(attempts) if a.number not in drilled)
            signal = f", by signal {-last.code}" if last.code and last.code < 0 else ""
            return (
                f"The job keeps dying at the same step: it was killed {SAME_STEP_DEATHS} times in a "
                f"row after step {last.step}{signal}. That looks like a crash or a lack of memory, "
                "not like evictions. See its log, then resume it, or mend the cell and use --from."
            )
        case Limit.FRUITLESS:
            return (
                f"The job has not advanced: its last {FRUITLESS_STARTS} attempts each ended before a "
                "new checkpoint. Resume it with a longer --time or a shorter --every."
            )
    return None


def _cost_came_first(job: JobRecord) -> bool:
    affords = job.launches[-1].affords if job.launches else None
    return bool(affords and affords < (job.spec.max_time or float("inf")))
