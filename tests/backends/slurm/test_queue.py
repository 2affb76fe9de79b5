"""Queue state, `nodes`, `init`, and requests that could never run."""

import json
import os
import time
from pathlib import Path

import pytest
from rigs import terminal
from rigs.jobs import command
from rigs.slurm import ClusterWithAccounting
from rigs.waiting import until

pytestmark = pytest.mark.confined


def nodes():
    return json.loads(terminal.preempt("nodes", "--json"))


def test_a_waiting_job_says_why_where_and_until_when(cluster, gated):
    cluster.run("sbatch", "--nodes=2", "--exclusive", "--time=30", "--wrap=sleep 100")
    until(lambda: cluster.in_state("RUNNING"))
    cluster.take_all_nodes(1)
    job = gated.queue(on="slurm", time="1h")
    until(lambda: (job.status()["queue"] or {}).get("position"))
    status = terminal.show(job.id)
    assert (status["state"], status["queue"]["position"]) == ("queued", 2)
    # Slurm gives either reason, depending on which of its two schedulers has looked last.
    assert status["message"].startswith(
        ("Waiting behind jobs of higher", "Waiting for a node with")
    )
    cluster.run("scancel", "--name=urgent")
    start = until(lambda: job.status()["queue"]["expected_start"])
    assert 1600 < start - time.time() < 1900
    assert "in line, expected to start in " in terminal.preempt("show", job.id)


def test_a_suspended_job_says_so(cluster, gated):
    job = gated.queue(on="slurm", partition="pausing")
    terminal.reaches(job)
    cluster.take_all_nodes(100)
    until(lambda: "Suspended" in job.status()["message"])
    assert job.state == "recovering"


def test_nodes_shows_hidden_partitions_gpus_and_preemption(cluster):
    cluster.run("sbatch", "--gres=gpu:1", "--wrap=sleep 100")
    until(lambda: cluster.in_state("RUNNING"))
    found = {partition["name"]: partition for partition in nodes()["partitions"]}
    assert {name: found[name]["preemption"] for name in found} == {
        "normal": None,
        "short": None,
        "scavenger": "requeue",
        "testpreempt": "cancel",
        "pausing": "suspend",
    }
    hidden = found["testpreempt"]
    assert (hidden["hidden"], hidden["max_time"], found["scavenger"]["grace"]) == (
        True,
        8 * 3600,
        10,
    )
    assert [(node["features"], node["gpus"]) for node in hidden["nodes"]] == [
        (["old"], []),
        (["new"], [{"type": "a100", "total": 2, "free": 1}]),
    ]
    assert "a100 1/2" in terminal.preempt("nodes", "slurm")


def test_init_writes_working_profiles_and_keeps_what_was_there(cluster):
    config = Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_preempt.toml")
    config.parent.mkdir()
    mine = '# Mine.\n[profiles.normal]\nbackend = "local"\n'
    config.write_text(mine)
    assert "scavenger, pausing, testpreempt, normal-2" in terminal.preempt("init")
    written = config.read_text()
    assert mine.split("\n", 1)[1] in written and "# Mine." in written
    terminal.preempt("init")
    assert config.read_text() == written
    assert terminal.succeeds(command("printenv", "SLURM_JOB_PARTITION")).logs() == "scavenger\n"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--gpus 3", "--gpus a100:2 --cpus 2 --mem 8000M (features: new)"),
        ("--gpus v100:1", "--gpus a100:2"),
        ("--gpus 1 --constraint old", "--cpus 2 --mem 8000M (features: old)"),
        ("--mem 1T", "--mem 8000M"),
        ("--disk 1T", "with 0 B of --disk"),
        ("--partition scavanger", "Did you mean `scavenger`?"),
    ],
)
def test_a_request_that_can_never_run_is_refused_with_what_would_fit(cluster, options, advice):
    assert advice in terminal.preempt(
        "submit", "--on", "slurm", *options.split(), "--", "true", status=1
    )
    assert not cluster.queue() and terminal.preempt("list", "--json").strip() == "[]"


def test_a_job_over_a_limit_is_warned_of_and_stopped_once_slurm_says_so(cluster):
    job = command("true", on="slurm", partition="testpreempt", time="30h")
    assert "above the limit of partition testpreempt, 8h" in " ".join(job.status()["notes"])
    assert job.wait(60) == "stopped" and "PartitionTimeLimit" in job.status()["message"]
    until(lambda: not cluster.queue())
    job.resume(time="1h")
    terminal.succeeds(job)


def test_a_job_that_the_sites_filter_moves_under_another_limit_runs(cluster, wrap):
    wrap("sbatch", '[[ $1 == --test-only ]] || set -- --partition=normal "$@"')
    terminal.succeeds(command("true", on="slurm", partition="testpreempt", time="30h"))


def test_a_job_for_a_drained_node_waits_for_it(own_cluster):
    cluster = own_cluster()
    cluster.run("scontrol", "update", "NodeName=node2", "State=drain", "Reason=repair")
    job = command("true", on="slurm", gpus=1)
    until(lambda: "down, drained" in job.status()["message"], what=job.status)
    cluster.run("scontrol", "update", "NodeName=node2", "State=resume")
    terminal.succeeds(job)


def test_a_cluster_with_accounting(own_cluster, gated):
    cluster = own_cluster(ClusterWithAccounting)
    found = nodes()
    assert found["accounts"] == ["lab"]
    assert found["qos"][1] == {
        "name": "spot",
        "max_time": 14400,
        "limits": "cpu=1 a user; 8 submitted",
        "preemptible": True,
    }
    assert "spot, normal" in terminal.preempt("init")
    assert "Your accounts: lab" in terminal.preempt("submit", "--account=x", "--", "true", status=1)
    too_long = command("true", time="5h")
    assert "QOS spot allows --time 4h" in " ".join(too_long.status()["notes"])
    assert too_long.wait(60) == "stopped" and "MaxWall" in too_long.status()["message"]
    too_wide = command("true", cpus=2)
    assert "allows --cpus 1" in " ".join(too_wide.status()["notes"])
    too_wide.cancel()
    job = gated.queue(partition="scavenger", every="1h")
    terminal.reaches(job, 5)
    held = command("true", partition="scavenger")
    terminal.explains(held, "QOSMaxCpuPerUserLimit", "lists your accounts and QOS")
    held.cancel()
    cluster.run("sbatch", "--partition=scavenger", "--nodes=2", "--exclusive", "--wrap=true")
    terminal.reaches(job, attempt=2)
    first, second = gated.assert_exact(job)
    assert (first["reason"], second["first_step"]) == ("evicted", first["last_step"])
