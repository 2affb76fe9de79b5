import itertools
import sys

import pytest
from rigs import terminal
from rigs.jobs import configure, folder_of, queue
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.formats.attempt_report import read_attempts


def assert_one_at_a_time(job):
    attempts = read_attempts(folder_of(job).layout)
    assert all(a.last_seen <= b.started for a, b in itertools.pairwise(attempts))


@pytest.mark.confined
def test_from_slurm_to_a_pod_to_local_with_no_step_lost(cluster, cloud, gated):
    job = gated.queue(on="slurm", partition="scavenger", every="1h")
    for attempt, profile in enumerate(("pod", "local"), 1):
        terminal.reaches(job, 10 + (job.status()["progress"]["step"] or 0), attempt)
        terminal.preempt("resume", job.id, "--on", profile, *(["--trust"] if attempt == 2 else []))
    terminal.reaches(job, attempt=3)
    attempts = gated.assert_exact(job)
    assert [a["first_step"] for a in attempts] == [0, *(a["last_step"] for a in attempts[:2])]
    assert_one_at_a_time(job)
    assert not cluster.queue() and cloud.released == cloud.pods and len(cloud.pods) == 1


@pytest.mark.confined
def test_a_pod_is_rented_only_once_the_cluster_has_no_room(cluster, cloud, gated):
    job = gated.queue(on="slurm,pod", partition="scavenger", fallback_after="4s", every="1h")
    terminal.reaches(job, 10)
    assert not cloud.pods and job.status()["fallbacks"] == ["pod"]
    urgent = cluster.take_all_nodes(200)
    terminal.reaches(job, attempt=2)
    assert "It has moved to pod, because slurm had no room for 4s." in job.status()["notes"]
    assert cluster.queue() == [urgent]
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]
    assert_one_at_a_time(job)


def test_a_profile_that_keeps_evicting_is_left():
    configure("[profiles.shaky]", 'backend = "local"', 'env = { FATE = "2n ..." }')
    configure("[profiles.local]", 'env = { FATE = "" }')
    job = queue(
        "from fate import tick\nx = 0\nfor i in range(30): tick(); x += i", on="shaky,local"
    )
    status = terminal.succeeds(job).status()
    assert (status["profile"], len(status["attempts"])) == ("local", 4)
    assert "shaky evicted it 3 times in a row" in status["notes"][-1]
    assert job.pull("x") == {"x": 435}


def test_a_move_that_is_refused_leaves_the_job_running(gated):
    configure("[profiles.two]", 'backend = "local"', "ranks = 2")
    configure("[profiles.broken]", 'backend = "local"', f'python = "{sys.executable}.none"')
    for on, said in {
        "local,two": "differ in their",
        "local,": "once",
        "local,loca": "Did you mean",
    }.items():
        with pytest.raises(preempt.PreemptError, match=said):
            gated.queue(on=on)
    job = gated.queue()
    until(lambda: job.state == "running")
    assert ".none" in terminal.preempt("resume", job.id, "--on", "broken", status=1)
    assert len(gated.assert_exact(job)) == 1
