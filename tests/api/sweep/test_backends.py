import random
import re
import sys
import time
from pathlib import Path

import pytest
from rigs import terminal
from rigs.jobs import configure, on_backends, record_of, shut_the_laptop
from rigs.sweeps import most_at_once, queue_sweep
from rigs.waiting import until

from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

pytestmark = pytest.mark.confined
CODE = """
import os, random, time
seed = 0
random.seed(seed); x = 0.0
for i in range(20):
    if "FATE" in os.environ: __import__("fate").tick()
    x = x / 2 + random.random(); time.sleep({pause})
"""


def assert_each_is_its_plain_run(sweep, count):
    found = [terminal.succeeds(job).pull("x")["x"] for job in sweep.jobs]
    plain = []
    for seed in range(count):
        exec(CODE.format(pause=0).replace("seed = 0", f"seed = {seed}"), space := {})
        plain.append(space["x"])
    assert found == plain


def test_an_array_keeps_its_cap_and_recovers_with_no_supervisor(cluster, wrap):
    calls = wrap("sbatch")
    options = {"partition": "scavenger", "max_parallel": 2, "env": ["FATE=9"], "every": 4}
    sweep = queue_sweep(CODE.format(pause=0.02), "seed=range(4)", on="slurm", **options)
    shut_the_laptop()
    until(lambda: not cluster.queue(), 200, lambda: cluster.queue("%i %T %r"))
    assert not Lease(Store()).holder()
    (own,) = [
        c for c in calls.read_text().splitlines() if not re.search("--dependency|--test-only", c)
    ]
    assert "--array=0,1,2,3" in own
    assert_each_is_its_plain_run(sweep, 4)
    assert [len(job.status()["attempts"]) for job in sweep.jobs] == [2] * 4
    assert most_at_once(sweep) == 2


@pytest.mark.soak
def test_a_member_of_an_array_is_evicted_entered_and_cancelled_alone(cluster):
    sweep = queue_sweep(CODE.format(pause=5), "seed=range(3)", on="slurm", max_parallel=2)
    first, second, third = sweep.jobs
    until(lambda: (first.state, second.state) == ("running", "running"))
    assert terminal.preempt("shell", second.id, "--", "echo", "in", input="") == "in\n"
    first.cancel()
    until(lambda: third.state == "running")
    terminal.preempt("evict", third.id)
    terminal.reaches(third, 0, attempt=2)
    assert second.state == "running" and len(second.status()["attempts"]) == 1
    sweep.cancel()
    until(lambda: not cluster.queue())


@pytest.mark.soak
def test_a_cluster_that_takes_no_such_array_gets_the_members_one_by_one(own_cluster):
    own_cluster(MaxArraySize=2)
    sweep = queue_sweep(CODE.format(pause=0), "seed=range(3)", on="slurm", max_parallel=1)
    assert_each_is_its_plain_run(sweep, 3)
    assert "not taken as one array" in sweep.jobs[0].status()["notes"][-1]
    assert most_at_once(sweep) == 1


def test_shared_data_goes_to_the_cluster_once(login, folder):
    (folder / "data.bin").write_bytes(random.randbytes(1 << 20))
    configure(f'python = "{sys.executable}"')
    sweep = queue_sweep(CODE.format(pause=0), "seed=range(3)", include=["data.bin"])
    assert_each_is_its_plain_run(sweep, 3)
    root = Path(record_of(sweep.jobs[0]).worker.site.root)
    copies = [path.stat().st_ino for path in root.glob("*/*/bundle/files/**/data.bin")]
    assert len(copies) == 4 and len(set(copies)) == 1
    terminal.preempt("rm", "sweep")
    assert not list(root.rglob("data.bin"))


@pytest.mark.soak
@on_backends("ssh", "kubernetes")
def test_members_take_turns_on_pods(backend):
    code = CODE.format(pause=0)
    sweep = queue_sweep(code, "seed=range(3)", max_parallel=2)
    assert_each_is_its_plain_run(sweep, 3)
    terminal.preempt("rm", "sweep")


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_a_hundred_members_under_random_preemption(cluster):
    sweep = queue_sweep(
        CODE.format(pause=0.1), "seed=range(100)", on="slurm", partition="scavenger", every=3
    )
    chance = random.Random(8)
    while Store().active_ids():
        time.sleep(chance.uniform(1, 5))
        if chance.random() < 0.2 and "urgent" not in cluster.queue("%j"):
            cluster.take_all_nodes(1)
        elif steps := cluster.run("squeue", "--steps", "--noheader", "--format=%i").split():
            own = [step for step in steps if step.endswith(".0")]
            for step in chance.sample(own, min(1, len(own))):
                cluster.run(
                    "scancel", f"--signal={chance.choice(['KILL', 'TERM'])}", step, check=False
                )
    assert_each_is_its_plain_run(sweep, 100)
    evictions = sum(len(job.status()["attempts"]) - 1 for job in sweep.jobs)
    print(f"{evictions} evictions")
    assert evictions >= 20 and most_at_once(sweep) <= 4
