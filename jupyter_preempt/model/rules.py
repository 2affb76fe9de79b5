"""Decides what to do about a job next. These are pure functions: the supervisor acts on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..formats import restart_limits
from ..formats.attempt_report import AttemptReport, lost_state
from ..formats.exits import EVICTED, FAILED, KILLED, MAX_TIME, OUT_OF_MEMORY, SUCCEEDED
from ..formats.restart_limits import FRUITLESS_STARTS, SAME_STEP_DEATHS, Limit
from . import costs, records
from .observations import Absent, Cause, Ended, Observation, Pending, Running, Unreachable
from .records import Ending, JobRecord
from .units import format_duration, format_size

CANCEL_GRACE = 10.0  # Seconds that a cancelled job gets to save before it is killed.
_LIMIT_GRACE = 120.0  # The same for a job that is stopped at a limit, or moved.
SHORT_STAYS = 3  # Evictions in a row, each within --fallback-after, at which a job falls back.
_EVICTION_EXITS = (None, EVICTED, KILLED)
ITS_TURN = "Waiting for its turn in the sweep."
LOST = "lost"  # How a launch ends that its backend has never heard of.
PUT_OFF = "put off"  # How one ends that its backend has refused for a reason that passes.
_PUT_OFF_FOR = 20.0
_RESULTS_APPEAR = 180.0  # NFS remembers for up to a minute that a file was not there.
LOST_REQUEST = 10.0  # A request that a killed supervisor had under way may still arrive this late.


@dataclass(frozen=True)
class Show:
    """Only record this state and message."""

    state: str
    message: str = ""


@dataclass(frozen=True)
class Start:
    """Submit a new launch to the backend."""


@dataclass(frozen=True)
class Close:
    """Mark the open launch as over. With a `state`, the job gets that state."""

    outcome: str
    state: str | None = None
    message: str = ""


@dataclass(frozen=True)
class Stop:
    """Signal the worker, or with `force` kill it, so that the job ends in `state`."""

    state: str
    message: str
    force: bool


@dataclass(frozen=True)
class Kill:
    """Kill the attempt, because the notice of a `preempt evict` has run out."""

    worker: str | None


@dataclass(frozen=True)
class Move:
    """Go on with the next fallback profile. No launch is open."""

    because: str


@dataclass(frozen=True)
class Grow:
    """Launch again with `mem` bytes, because the open launch has run out of memory."""

    mem: int
    message: str


Action = Show | Start | Close | Stop | Kill | Move | Grow


@dataclass(frozen=True)
class Facts:
    """What the rules need to know about a job besides its record."""

    attempts: Sequence[AttemptReport]
    finished: bool  # The final checkpoint is there.
    seen: Observation | None  # None when no launch is open.
    parent_state: str | None = None  # None when it has been removed.
    cost: costs.Cost | None = None  # Only for a job with --max-cost.
    has_turn: bool = True  # Its sweep has room for it.
    is_portable: bool = True  # Its checkpoints have all that it needs to go on elsewhere.


def next_action(job: JobRecord, facts: Facts, now: float) -> Action:
    """Decide what the supervisor does next about an active job."""
    action = _by_its_launch(job, facts, now)
    succeeds = isinstance(action, Show | Close) and action.state == records.SUCCEEDED
    if succeeds and (lost := lost_state(facts.attempts)):
        return replace(action, state=records.FAILED, message=lost)  # type: ignore[arg-type]
    return action


def _by_its_launch(job: JobRecord, facts: Facts, now: float) -> Action:
    launch = job.launch
    if launch is None:
        return _between_launches(job, facts, now)
    own = [attempt for attempt in facts.attempts if attempt.launch == launch.tag]
    last = own[-1] if own else None
    if _awaits_its_results(job, facts, last, now):
        return Show(job.state, "It has finished. Waiting for its results to appear here.")
    match facts.seen:
        case Ended() as ended:
            return _after_end(job, facts, last, ended)
        case Absent(asked) if asked - launch.made > LOST_REQUEST:
            return _after_end(job, facts, last, Ended(Cause.UNKNOWN)) if last else Close(LOST)
        case Pending() | Running() if job.ending:
            return _while_stopping(job, job.ending, now)
        case Pending() as pending:
            return _while_pending(job, facts, last, pending, now)
        case Running() as running:
            return _stop_early(job, facts, now) or _while_running(job, facts, last, running, now)
        case Unreachable(reason):
            # Silence is not death: a second attempt would race the first.
            return Show(job.state, reason)
    return Show(job.state, job.message)


def _awaits_its_results(
    job: JobRecord, facts: Facts, last: AttemptReport | None, now: float
) -> bool:
    """Whether a node has written the results to a shared disk that does not show them yet."""
    if (
        job.spec.backend != "slurm"
        or facts.finished
        or job.ending
        or not isinstance(facts.seen, Ended)
    ):
        return False
    return bool(last and last.exit == SUCCEEDED and now - (last.last_seen or 0) < _RESULTS_APPEAR)


def _between_launches(job: JobRecord, facts: Facts, now: float) -> Action:
    if facts.finished:
        return Show(records.SUCCEEDED)
    if job.ending and job.ending.state == records.MOVING:
        return Move(job.ending.message)
    if job.ending:
        return Show(job.ending.state, job.ending.message)
    if job.awaits_parent and facts.parent_state != records.SUCCEEDED:
        return _without_parents_results(job, facts.parent_state)
    if reason := limit_reached(job, job.recent(facts.attempts)):
        return Show(records.STOPPED, reason)
    if _is_out_of_money(job, facts, margin=1.0):
        return Show(records.STOPPED, costs.at_max_cost(job))
    if because := _reason_to_move(job, facts, now):
        return Move(because)
    if not facts.has_turn:
        return Show(records.QUEUED, ITS_TURN)
    return _start_or_back_off(job, facts, now)


def _without_parents_results(job: JobRecord, parent_state: str | None) -> Show:
    if parent_state and parent_state not in records.ENDED:
        return Show(records.QUEUED, f"Waiting for job {job.parent}.")
    return Show(
        records.STOPPED,
        f"Job {job.parent}, which this one comes after, is {parent_state or 'removed'}. "
        "Once that job has succeeded, resume this one.",
    )


def _start_or_back_off(job: JobRecord, facts: Facts, now: float) -> Action:
    """Start the job, but ever more slowly while its launches end before any attempt begins."""
    latest = job.launches[-1] if len(job.launches) > job.settled_launches else None
    if latest and latest.ended == PUT_OFF and now - latest.made < _PUT_OFF_FOR:
        return Show(job.state, job.message)
    silent = _launches_without_attempt(job, facts)
    if silent >= FRUITLESS_STARTS:
        return Show(records.STOPPED, f"The job was started {silent} times and never began to run.")
    if silent > 2 and now - job.launches[-1].made < min(2.0 ** (silent - 3), 60):
        return Show(job.state, job.message)
    return Start()


def _is_out_of_money(job: JobRecord, facts: Facts, margin: float = 0.0) -> bool:
    """Whether a job has reached --max-cost."""
    limit = job.spec.max_cost
    cost = facts.cost
    return bool(limit and cost and cost.price and costs.seconds_afforded(limit, cost) <= margin)


def has_no_room(seen: Observation | None) -> bool:
    """Whether a launch is waiting for lack of capacity, and not for its turn in a sweep."""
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
    short = [a for a in last if a.exit in _EVICTION_EXITS and a.seconds < patience]
    if len(short) == SHORT_STAYS:
        return f"{job.profile} evicted it {SHORT_STAYS} times in a row"
    return None


def turns(members: Sequence[JobRecord]) -> set[str]:
    """The ids of a sweep's active members that may be launched now, within --max-parallel."""
    idle = [job for job in members if not job.launch]
    begun = [job for job in idle if len(job.launches) > job.settled_launches]
    busy = [job for job in members if job.launch and not (job.queue and job.queue.held)]
    room = max(job.spec.max_parallel for job in members) - len(busy) - len(begun)
    fresh = sorted(job.id for job in idle if job not in begun)
    return {*(job.id for job in begun), *fresh[: max(0, room)]}


def _launches_without_attempt(job: JobRecord, facts: Facts) -> int:
    began = {attempt.launch for attempt in facts.attempts}
    recent = [launch for launch in job.launches[job.settled_launches :] if launch.ended != PUT_OFF]
    return next(
        (n for n, launch in enumerate(reversed(recent)) if launch.tag in began), len(recent)
    )


def _while_stopping(job: JobRecord, ending: Ending, now: float) -> Action:
    """Signal the worker, give it time to save a checkpoint, and then kill it."""
    if ending.signalled is None:
        return Stop(ending.state, ending.message, force=False)
    grace = CANCEL_GRACE if ending.state == records.CANCELLED else _LIMIT_GRACE
    if now - ending.signalled > grace:
        return Stop(ending.state, ending.message, force=True)
    return Show(job.state, "Stopping.")


def _while_pending(
    job: JobRecord, facts: Facts, last: AttemptReport | None, seen: Pending, now: float
) -> Action:
    if last and (stop := _stop_requeue(job, facts, last)):
        return stop
    if stop := _stop_early(job, facts, now):
        return stop
    if seen.is_hopeless and not job.fallbacks:
        fixes = [finding.fix for finding in seen.findings]
        return Stop(records.STOPPED, " ".join([seen.reason, *fixes]), force=False)
    has_run = bool(job.recent(facts.attempts))
    return Show(records.RECOVERING if has_run else records.QUEUED, seen.reason)


def _stop_requeue(job: JobRecord, facts: Facts, last: AttemptReport) -> Stop | None:
    """Stop a job that its scheduler has queued again, if it should not run again."""
    if facts.finished:
        return Stop(records.SUCCEEDED, "", force=False)
    if last.exit == FAILED and not _more_memory(job, last.error):
        return Stop(records.FAILED, last.error or "The job failed.", force=False)
    if reason := limit_reached(job, job.recent(facts.attempts)):
        return Stop(records.STOPPED, reason, force=False)
    return None


def _stop_early(job: JobRecord, facts: Facts, now: float) -> Stop | None:
    """Stop a job that should move to its fallback profile, or that has reached --max-cost."""
    if because := _reason_to_move(job, facts, now):
        return Stop(records.MOVING, because, force=False)
    # Where only the attempts are billed, the runner stops at the limit by itself.
    if job.spec.rents and _is_out_of_money(job, facts) and not facts.finished:
        return Stop(records.STOPPED, costs.at_max_cost(job), force=False)
    return None


def _while_running(
    job: JobRecord, facts: Facts, last: AttemptReport | None, seen: Running, now: float
) -> Action:
    if seen.paused:
        return Show(records.RECOVERING, seen.paused)
    earlier_attempts = len(job.recent(facts.attempts))
    if last and not _ran_on_an_earlier_worker(last, seen):
        if last.exit in (SUCCEEDED, FAILED, MAX_TIME):
            return Show(job.state)  # The backend is about to report the launch's end.
        if last.exit is None:
            if any(drill.attempt == last.number and now >= drill.kill_at for drill in job.drills):
                return Kill(last.worker)
            if last.running:
                return Show(records.RUNNING)
            earlier_attempts -= 1  # The last one is only starting.
    return Show(records.RECOVERING if earlier_attempts > 0 else records.STARTING, seen.note)


def _ran_on_an_earlier_worker(attempt: AttemptReport, seen: Running) -> bool:
    """Whether the attempt was killed, and its successor has not reported yet."""
    if seen.first_attempt is not None:
        return attempt.number < seen.first_attempt
    return bool(attempt.worker and seen.queue and attempt.worker.partition(".")[0] != seen.queue.id)


def _after_end(job: JobRecord, facts: Facts, last: AttemptReport | None, ended: Ended) -> Action:
    if facts.finished:
        return Close(SUCCEEDED, records.SUCCEEDED)
    if job.ending:
        return _after_our_stop(job.ending, facts, last)
    if ended.cause is Cause.REFUSED:
        outcome = EVICTED if last and last.exit != FAILED else FAILED
        return Close(outcome, records.FAILED, ended.output)
    if ended.cause is Cause.AT_LIMIT:
        return Close(EVICTED, records.STOPPED, ended.output)
    if failure := _after_failure(job, last, ended):
        return failure
    if ended.cause is Cause.CANCELLED:
        return Close(records.CANCELLED, records.CANCELLED, "Cancelled through the scheduler.")
    if last is None and ended.cause is Cause.EXITED:
        message = f"The job could not be started:\n{ended.output or 'it printed nothing'}"
        return Close(FAILED, records.FAILED, message)
    return Close(EVICTED)


def _after_our_stop(ending: Ending, facts: Facts, last: AttemptReport | None) -> Close:
    if ending.state != records.MOVING:
        outcome = records.CANCELLED if ending.state == records.CANCELLED else EVICTED
        return Close(outcome, ending.state, ending.message)
    if last and last.exit == FAILED:
        return Close(FAILED, records.FAILED, last.error or "The job failed.")
    return Close(EVICTED, records.RECOVERING if facts.attempts else records.QUEUED)


def _after_failure(job: JobRecord, last: AttemptReport | None, ended: Ended) -> Action | None:
    """Fail a job that crashed, or give it more memory if that may help. None if it did not crash."""
    error = last.error if last else None
    if ended.cause is Cause.OUT_OF_MEMORY:
        error = OUT_OF_MEMORY
    if mem := _more_memory(job, error):
        had = format_size(job.spec.mem or 0)
        return Grow(mem, f"It ran out of its {had} of memory, and goes on with {format_size(mem)}.")
    if ended.cause is Cause.OUT_OF_MEMORY or (last and last.exit == FAILED):
        return Close(FAILED, records.FAILED, error or "The job failed.")
    return None


def _more_memory(job: JobRecord, error: str | None) -> int | None:
    """The memory to retry with after running out: twice as much, up to the profile's `max-mem`."""
    mem, most = job.spec.mem, job.spec.max_mem
    if error == OUT_OF_MEMORY and mem and most and mem < most:
        return min(2 * mem, most)
    return None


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
            where = "before its first step" if last.step is None else f"after step {last.step}"
            return (
                f"The job keeps dying at the same step: it was killed {SAME_STEP_DEATHS} times in a "
                f"row {where}{signal}. That looks like a crash or a lack of memory, "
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
