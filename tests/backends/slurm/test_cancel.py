"""A cancel is final, whoever makes it."""

import pytest
from rigs import terminal
from rigs.jobs import folder_of
from rigs.unwatched import Unwatched
from rigs.waiting import until

pytestmark = pytest.mark.confined


def assert_cancelled(job, attempts):
    assert job.wait(60) == "cancelled"
    assert [attempt["reason"] for attempt in job.status()["attempts"]] == ["cancelled"] * attempts


@pytest.mark.parametrize("how", ["ID", "--name=job", "--user=researcher", "--signal=KILL ID"])
def test_scancel_of_a_running_job(cluster, gated, how):
    alone = Unwatched(gated.queue(on="slurm", partition="scavenger"), cluster)
    cluster.run("scancel", *how.replace("ID", alone.reaches()).split())
    assert len(alone.leaves_the_queue()) == 1
    assert_cancelled(alone.job, 1)


def test_the_successor_leaves_the_queue_though_no_node_is_free_for_it(cluster, gated):
    alone = Unwatched(gated.queue(on="slurm"), cluster)
    running = alone.reaches()
    urgent = cluster.take_all_nodes(100)
    cluster.run("scancel", running)
    until(lambda: cluster.queue() == [urgent], 20)


@pytest.mark.parametrize("watched", [True, False])
def test_scancel_of_a_waiting_job(cluster, gated, watched):
    urgent = cluster.take_all_nodes(100)
    job = gated.queue(on="slurm")
    if not watched:
        Unwatched(job, cluster)
    cluster.run("scancel", *until(lambda: set(cluster.queue()) - {urgent}))
    assert_cancelled(job, 0)
    assert cluster.queue() == [urgent]


def test_scancel_of_a_successor_that_waits_after_a_preemption(cluster, gated):
    alone = Unwatched(gated.queue(on="slurm", partition="testpreempt"), cluster)
    alone.reaches()
    (successor,) = cluster.in_state("PENDING")
    urgent = cluster.take_all_nodes(100)
    until(lambda: cluster.in_state("RUNNING") == [urgent])
    cluster.run("scancel", successor)
    assert alone.job.wait(60) == "cancelled"
    assert cluster.queue() == [urgent]


def test_preempt_cancel_of_a_waiting_and_of_a_running_job(cluster, gated):
    running = gated.queue(on="slurm", name="running")
    terminal.reaches(running)
    waiting = gated.queue(on="slurm", name="waiting", sbatch="--begin=now+1hour")
    until(lambda: waiting.status()["queue"])
    terminal.preempt("cancel", "running", "waiting")
    assert_cancelled(running, 1)
    assert_cancelled(waiting, 0)
    until(lambda: not cluster.queue(), 5)


@pytest.mark.parametrize("cancelled", [True, False])
def test_once_slurm_has_forgotten_a_killed_job_its_log_tells_a_cancel_from_a_preemption(
    own_cluster, gated, wrap, cancelled
):
    wrap("srun", '$REAL "$@" && exit; echo "The step is dead."; sleep 100; exit 1')
    cluster = own_cluster(MinJobAge=2)
    alone = Unwatched(gated.queue(on="slurm", partition="testpreempt"), cluster)
    running = alone.reaches()
    (log,) = folder_of(alone.job).path.glob("launches/*.log")
    (successor,) = cluster.in_state("PENDING")
    cluster.run("scontrol", "uhold", successor)
    # With its step dead first, the job can neither save nor take its successor away.
    cluster.run("scancel", "--signal=KILL", f"{running}.0")
    until(lambda: "step is dead" in log.read_text())
    cluster.run("scancel", running) if cancelled else cluster.take_all_nodes(1)
    until(lambda: running not in cluster.run("squeue", "-ah", "-tall", "-o%A").split(), 90)
    cluster.run("scontrol", "release", successor)
    gated.gate.touch()
    assert alone.leaves_the_queue() == ([None] if cancelled else [None, "succeeded"])
    assert alone.job.wait(60) == ("cancelled" if cancelled else "succeeded")
