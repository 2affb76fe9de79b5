"""What the supervisor decides about a job, as a table of plain values."""

import pytest

from jupyter_preempt.formats.attempt_report import AttemptReport
from jupyter_preempt.formats.exits import EVICTED, FAILED, KILLED, OUT_OF_MEMORY, SUCCEEDED
from jupyter_preempt.model import costs, rules
from jupyter_preempt.model.observations import Absent, Cause, Ended, Pending, Running, Unreachable
from jupyter_preempt.model.records import Drill, Ending, JobRecord, Launch, Member, Queue
from jupyter_preempt.model.rules import Close, Grow, Kill, Move, Show, Start, Stop
from jupyter_preempt.model.spec import Spec

NOW = 10_000.0
OPEN = Launch(tag="now", made=NOW - 100)
PENDING, RUNNING = Pending("1", reason="Priority"), Running("1", note="Installing.")
BROKE = costs.Cost(spent=5, lost=0, saved=None, price=1)
PAID = Spec(backend="ssh", price=1, max_cost=5)
GROWS = Spec(mem=1 << 30, max_mem=3 << 29)


def record(**fields):
    return JobRecord.model_construct(
        **{"id": "ab", "profile": "spot", "spec": Spec(), "state": "running", **fields}
    )


def decide(seen=None, attempts=(), finished=False, facts=(), **fields):
    job = record(**{"launches": [OPEN] if seen else [], **fields})
    return rules.next_action(job, rules.Facts(attempts, finished, seen, **dict(facts)), NOW)


def attempt(number=1, launch="now", **fields):
    return AttemptReport(number, launch=launch, worker="1.0", **fields)


def ending(state, signalled=None):
    return Ending(state=state, message="Why.", asked=0, signalled=signalled)


def closed(count, made=NOW - 100):
    return [Launch(tag=f"old {n}", made=made, ended=EVICTED) for n in range(count)]


LIVE = [attempt(resumed_at=0)]
WAS_EVICTED = [attempt(resumed_at=0, saved_step=5, exit=EVICTED)]
HAS_FAILED = [attempt(exit=FAILED, error="Boom.")]
RAN_OUT = [attempt(exit=FAILED, error=OUT_OF_MEMORY)]
SHORT_STAYS = [attempt(n, saved_step=n, resumed_at=n - 1, exit=KILLED) for n in (1, 2, 3)]
WAITED = {"fallbacks": ["other"], "waiting_since": NOW - 900}
NO_ROOM = "spot had no room for 15m"
AT_MAX_COST = costs.at_max_cost(record(spec=PAID))
AT_MAX_RESTARTS = "Stopped at --max-restarts 0. `preempt resume ab` goes on."

# fmt: off
CASES = {
    # No launch is open.
    "a new job starts": (decide(), Start()),
    "results beat a cancel": (decide(finished=True, ending=ending("cancelled")), Show("succeeded")),
    "a cancelled job is not started": (decide(ending=ending("cancelled")), Show("cancelled", "Why.")),
    "a job that has left moves": (decide(ending=ending("moving")), Move("Why.")),
    "it waits for its parent": (decide(parent="p", awaits_parent=True, facts={"parent_state": "running"}), Show("queued", "Waiting for job p.")),
    "it starts after its parent": (decide(parent="p", awaits_parent=True, facts={"parent_state": "succeeded"}), Start()),
    "it stops without its parent": (decide(parent="p", awaits_parent=True), Show("stopped", "Job p, which this one comes after, is removed. Once that job has succeeded, resume this one.")),
    "it is not restarted past its limit": (decide(attempts=WAS_EVICTED, spec=Spec(max_restarts=0)), Show("stopped", AT_MAX_RESTARTS)),
    "a resume clears the limit": (decide(attempts=WAS_EVICTED, spec=Spec(max_restarts=0), settled_attempts=1), Start()),
    "it is not started with no money": (decide(spec=PAID, facts={"cost": BROKE}), Show("stopped", AT_MAX_COST)),
    "short stays make it move": (decide(attempts=SHORT_STAYS, fallbacks=["other"]), Move("spot evicted it 3 times in a row")),
    "it waits for its turn": (decide(facts={"has_turn": False}), Show("queued", rules.ITS_TURN)),
    "launches that never run are spaced out": (decide(launches=closed(4, made=NOW - 1)), Show("running")),
    "and are tried again": (decide(launches=closed(4)), Start()),
    "but not for ever": (decide(launches=closed(100)), Show("stopped", "The job was started 100 times and never began to run.")),
    # The backend does not know.
    "silence is not death": (decide(Unreachable("No answer."), LIVE), Show("running", "No answer.")),
    "a request may be on its way": (decide(Absent(asked=OPEN.made + 1)), Show("running")),
    "a request is lost": (decide(Absent(asked=NOW)), Close(rules.LOST)),
    "a launch that ran is forgotten": (decide(Absent(asked=NOW), LIVE), Close(EVICTED)),
    # The launch is to end.
    "a cancel first asks": (decide(RUNNING, LIVE, ending=ending("cancelled")), Stop("cancelled", "Why.", force=False)),
    "then gives time to save": (decide(RUNNING, LIVE, ending=ending("cancelled", NOW - 5)), Show("running", "Stopping.")),
    "then kills": (decide(RUNNING, LIVE, ending=ending("cancelled", NOW - 11)), Stop("cancelled", "Why.", force=True)),
    "a limit gives longer to save": (decide(RUNNING, LIVE, ending=ending("stopped", NOW - 11)), Show("running", "Stopping.")),
    # It is pending.
    "it is queued": (decide(PENDING), Show("queued", "Priority")),
    "it is requeued": (decide(PENDING, WAS_EVICTED), Show("recovering", "Priority")),
    "a finished job is not requeued": (decide(PENDING, LIVE, finished=True), Stop("succeeded", "", force=False)),
    "nor is a failed one": (decide(PENDING, HAS_FAILED), Stop("failed", "Boom.", force=False)),
    "unless it may get more memory": (decide(PENDING, RAN_OUT, spec=GROWS), Show("recovering", "Priority")),
    "nor one at its limit": (decide(PENDING, WAS_EVICTED, spec=Spec(max_restarts=0)), Stop("stopped", AT_MAX_RESTARTS, force=False)),
    "a long wait makes it leave": (decide(PENDING, **WAITED), Stop("moving", NO_ROOM, force=False)),
    "unless its work would stay behind": (decide(PENDING, facts={"is_portable": False}, **WAITED), Show("queued", "Priority")),
    # It has a worker.
    "it is starting": (decide(RUNNING, [attempt()]), Show("starting", "Installing.")),
    "it runs": (decide(RUNNING, LIVE), Show("running")),
    "it is starting again": (decide(RUNNING, [*WAS_EVICTED, attempt(2)]), Show("recovering", "Installing.")),
    "it is paused": (decide(Running("1", paused="Suspended."), LIVE), Show("recovering", "Suspended.")),
    "an earlier pod's attempt does not count": (decide(Running("1", first_attempt=2), LIVE), Show("recovering")),
    "nor does an earlier Slurm job's": (decide(Running("1", queue=Queue(id="2")), LIVE), Show("recovering")),
    "its end is left to the backend": (decide(RUNNING, [attempt(exit=SUCCEEDED)]), Show("running")),
    "a job with a worker does not move": (decide(RUNNING, [*SHORT_STAYS[:2], attempt(3, resumed_at=2)], fallbacks=["other"]), Show("running")),
    "a drill gives its notice": (decide(RUNNING, LIVE, drills=[Drill(attempt=1, launch="now", kill_at=NOW + 1)]), Show("running")),
    "and then kills": (decide(RUNNING, LIVE, drills=[Drill(attempt=1, launch="now", kill_at=NOW)]), Kill("1.0")),
    "a rented machine is stopped at its cost": (decide(RUNNING, LIVE, spec=PAID, facts={"cost": BROKE}), Stop("stopped", AT_MAX_COST, force=False)),
    "but not once it has finished": (decide(RUNNING, LIVE, True, spec=PAID, facts={"cost": BROKE}), Show("running")),
    # The launch has ended.
    "results beat any cause": (decide(Ended(Cause.CANCELLED), finished=True), Close(SUCCEEDED, "succeeded")),
    "an eviction keeps it active": (decide(Ended(Cause.TAKEN_AWAY), WAS_EVICTED), Close(EVICTED)),
    "a failure ends it": (decide(Ended(Cause.EXITED), HAS_FAILED), Close(FAILED, "failed", "Boom.")),
    "a failure does not move": (decide(Ended(Cause.EXITED), HAS_FAILED, ending=ending("moving")), Close(FAILED, "failed", "Boom.")),
    "it has left for a move": (decide(Ended(Cause.CANCELLED), ending=ending("moving")), Close(EVICTED, "queued")),
    "our cancel is done": (decide(Ended(Cause.EXITED), LIVE, ending=ending("cancelled")), Close("cancelled", "cancelled", "Why.")),
    "another's cancel holds": (decide(Ended(Cause.CANCELLED), LIVE), Close("cancelled", "cancelled", "Cancelled through the scheduler.")),
    "its restart is refused": (decide(Ended(Cause.REFUSED, "No."), WAS_EVICTED), Close(EVICTED, "failed", "No.")),
    "the backend has hit a limit": (decide(Ended(Cause.AT_LIMIT, "Limit."), LIVE), Close(EVICTED, "stopped", "Limit.")),
    "it has run out of memory": (decide(Ended(Cause.OUT_OF_MEMORY), LIVE), Close(FAILED, "failed", OUT_OF_MEMORY)),
    "and may have more": (decide(Ended(Cause.EXITED), RAN_OUT, spec=GROWS), Grow(3 << 29, "It ran out of its 1.0 GB of memory, and goes on with 1.5 GB.")),
    "it never began": (decide(Ended(Cause.EXITED, "No python.")), Close(FAILED, "failed", "The job could not be started:\nNo python.")),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_the_next_action(case):
    decided, expected = CASES[case]
    assert decided == expected


def test_a_sweep_keeps_its_cap_and_an_evicted_member_keeps_its_turn():
    def member(job_id, **fields):
        sweep = Member.model_construct(id="s")
        return record(id=job_id, sweep=sweep, spec=Spec(max_parallel=3), **fields)

    members = [
        member("a", launches=[OPEN]),
        member("b"),
        member("c"),
        member("d", launches=closed(1)),
    ]
    assert rules.turns(members) == {"b", "d"}


@pytest.mark.parametrize(("age", "waits"), [(30, True), (600, False)])
def test_a_finished_slurm_job_is_not_queued_again_while_nfs_hides_its_results(age, waits):
    done = [attempt(exit=SUCCEEDED, last_seen=NOW - age)]
    action = decide(Ended(Cause.EXITED), done, spec=Spec(backend="slurm"))
    assert isinstance(action, Show) if waits else action == Close(EVICTED)


def test_launches_that_were_put_off_are_spaced_out_and_count_towards_no_limit():
    def after(seconds):
        launch = Launch(tag="t", made=NOW - seconds, ended=rules.PUT_OFF)
        return decide(launches=[launch] * 50, message="Later.")

    assert (after(1), after(60)) == (Show("running", "Later."), Start())
