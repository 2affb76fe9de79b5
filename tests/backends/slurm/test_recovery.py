"""With no kernel and no supervisor, a job outlives each way that Slurm has of taking it away."""

import pytest
from rigs import confine, digits, terminal
from rigs.jobs import command, configure, queue, record_of
from rigs.sweeps import queue_sweep
from rigs.unwatched import Unwatched
from rigs.waiting import until

import jupyter_preempt as preempt

pytestmark = pytest.mark.confined


def finish(gated, alone):
    gated.gate.touch()
    assert alone.leaves_the_queue()[-1] == "succeeded"
    return gated.assert_exact(alone.job)


@pytest.mark.parametrize("partition", ["scavenger", "testpreempt"])
def test_real_preemption_twice_loses_no_step(cluster, gated, partition):
    alone = Unwatched(gated.queue(on="slurm", partition=partition, every="1h"), cluster)
    for attempt in (1, 2):
        alone.reaches(attempt=attempt)
        cluster.take_all_nodes(1)
    alone.reaches(attempt=3)
    first, second, third = finish(gated, alone)
    assert [first["reason"], second["reason"]] == ["evicted", "evicted"]
    assert (first["last_step"], second["last_step"]) == (second["first_step"], third["first_step"])


@pytest.mark.soak
def test_a_notebook_with_loader_workers_is_preempted_and_gives_the_same_bits(cluster, new_kernel):
    cells = [cell.replace("shuffle=True", "shuffle=True, num_workers=2") for cell in digits.CELLS]
    training = digits.TRAINING.replace("range(60)", "range(12)")
    kernel = new_kernel()
    uninterrupted = kernel.run(*cells, training) and kernel.value(f"({digits.BITS})")
    kernel.run(*cells)
    kernel.submit(training, "--on slurm --partition scavenger --every 1h")
    kernel.shut_down()
    alone = Unwatched(preempt.jobs()[0], cluster)
    alone.reaches(50)
    cluster.take_all_nodes(1)
    assert alone.leaves_the_queue() == ["evicted", "succeeded"]
    assert alone.attempts[1].resumed_at == alone.attempts[0].step
    tomorrow = new_kernel()
    tomorrow.run("%preempt pull job model losses")
    assert tomorrow.value(f"({digits.BITS})") == uninterrupted


def set_up_slowly(times, tmp_path):
    """Gives the profile a `setup` that hangs so many times. Returns how often it has begun."""
    log = tmp_path / "setups"
    log.touch()
    lines = [
        "trap true EXIT; trap exit TERM",
        f"echo >> {log}",
        f"(($(wc -l < {log}) > {times})) || {{ sleep 100 & wait; }}",
    ]
    configure("[profiles.slurm]", f"setup = {lines}")
    return lambda: len(log.read_text())


@pytest.mark.parametrize(
    "partition", ["testpreempt", pytest.param("scavenger", marks=pytest.mark.soak)]
)
def test_preemption_during_setup_twice(cluster, gated, tmp_path, partition):
    begun = set_up_slowly(2, tmp_path)
    alone = Unwatched(gated.queue(on="slurm", partition=partition), cluster)
    for count in (1, 2):
        until(lambda count=count: begun() == count, 90)
        cluster.take_all_nodes(1)
    alone.reaches()
    assert len(cluster.queue()) == 2
    assert len(finish(gated, alone)) == 1


def test_a_cancel_during_setup_leaves_nothing_in_the_queue(cluster, gated, tmp_path):
    begun = set_up_slowly(1, tmp_path)
    alone = Unwatched(gated.queue(on="slurm", partition="testpreempt"), cluster)
    until(begun)
    cluster.run("scancel", *cluster.queue())
    assert (alone.leaves_the_queue(), begun()) == ([], 1)
    assert alone.job.wait(60) == "cancelled"


def test_a_sweep_whose_setup_fails_leaves_nothing_in_the_queue(cluster):
    configure(
        "[profiles.slurm]", 'setup = ["sleep 2", "source /none/conda.sh && conda activate ml"]'
    )
    sweep = queue_sweep("y = x", "x=1,2,3", on="slurm", max_parallel=1)
    Unwatched(sweep.jobs[0], cluster).leaves_the_queue()
    assert sweep.wait(60) == ["failed"] * 3
    assert "/none/conda.sh" in sweep.jobs[2].status()["message"]


def test_a_grace_time_that_begins_before_the_runner_is_up(cluster, gated, wrap, tmp_path):
    wrap(
        "srun",
        f"mkdir {tmp_path}/once 2> /dev/null && exec $REAL sh -c '> {tmp_path}/up; exec sleep 100'",
    )
    alone = Unwatched(gated.queue(on="slurm", partition="scavenger"), cluster)
    until((tmp_path / "up").exists)
    cluster.take_all_nodes(1)
    alone.reaches()
    assert len(finish(gated, alone)) == 1


def test_preemption_that_kills_before_the_job_can_save(cluster, gated):
    stall = gated.gate.with_name("stall")
    gated.code += (
        f"    if os.path.exists({str(stall)!r}): os.unlink({str(stall)!r}); time.sleep(100)"
    )
    env = {"JUPYTER_PREEMPT_IGNORE_FILES": str(stall)}  # Or the resume would bring it back.
    alone = Unwatched(gated.queue(on="slurm", partition="testpreempt", every=10, env=env), cluster)
    alone.reaches(25)
    stall.touch()
    until(lambda: not stall.exists())
    cluster.take_all_nodes(1)
    alone.reaches(attempt=2)
    assert alone.attempts[0].exit is None
    assert finish(gated, alone)[1]["first_step"] >= 20


@pytest.mark.soak
def test_suspended_time_counts_towards_no_limit(cluster, gated):
    alone = Unwatched(gated.queue(on="slurm", partition="pausing", max_time="12s"), cluster)
    running = alone.reaches()
    cluster.take_all_nodes(13)
    until(lambda: cluster.in_state("SUSPENDED") == [running])
    until(lambda: running in cluster.in_state("RUNNING"))
    alone.reaches(alone.attempts[0].step + 20)
    (only,) = finish(gated, alone)
    assert only["seconds"] < 12


@pytest.mark.soak
def test_work_longer_than_the_partitions_limit_goes_on_in_a_new_job(cluster, gated):
    alone = Unwatched(gated.queue(on="slurm", partition="short", every="1h"), cluster)
    assert alone.reaches() != alone.reaches(attempt=2)
    first, second = finish(gated, alone)
    assert (first["reason"], second["first_step"]) == ("time-limit", first["last_step"])
    assert 45 < first["seconds"] < 60


def test_a_node_that_dies(own_cluster, gated):
    cluster = own_cluster(SlurmdTimeout=9)
    alone = Unwatched(gated.queue(on="slurm", every=10), cluster)
    node = cluster.run("squeue", "-ho", "%N", "-j", alone.reaches(25))
    cluster.pull_the_plug(node)
    assert cluster.run("squeue", "-ho", "%N", "-j", alone.reaches(attempt=2)) != node
    assert finish(gated, alone)[1]["first_step"] >= 20


def test_a_requeue_by_an_administrator_leaves_one_successor(cluster, gated):
    alone = Unwatched(gated.queue(on="slurm"), cluster)
    running = alone.reaches()
    cluster.run("scontrol", "update", f"JobId={running}", "Requeue=1")
    cluster.run("scontrol", "requeue", running)
    assert alone.reaches(attempt=2) == running
    assert len(cluster.queue()) == 2
    assert len(finish(gated, alone)) == 2


def test_where_nodes_cannot_submit_the_job_is_requeued_and_says_so(cluster, gated, wrap):
    wrap("sbatch", '[[ $* != *afternotok* ]] || { echo "Access denied" >&2; exit 1; }')
    alone = Unwatched(gated.queue(on="slurm", partition="scavenger", every="1h"), cluster)
    until(lambda: alone.attempts and alone.attempts[0].warnings and alone.attempts[0].step)
    cluster.take_all_nodes(1)
    until(lambda: alone.attempts[1:])
    first, second = finish(gated, alone)
    assert second["first_step"] == first["last_step"]
    assert "No successor could be queued (Access denied)" in alone.job.status()["warnings"][0]


def assert_a_slow_save_is_finished(cluster, folder, partition):
    (folder / "train.py").write_text(
        "import os, signal, sys, time\n"
        "def save(*_): time.sleep(1); open('saved', 'w').write('late'); os._exit(1)\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('up'); os.path.exists('saved') or time.sleep(100)\n"
    )
    job = command("bash", "-c", "python train.py; echo done", on="slurm", partition=partition)
    until(lambda: "up" in job.logs())
    cluster.take_all_nodes(1)
    terminal.succeeds(job, 60).pull()
    assert (folder / "saved").read_text() == "late"


def test_a_script_under_a_shell_gets_the_time_to_save(cluster, folder):
    assert_a_slow_save_is_finished(cluster, folder, "scavenger")


def test_there_is_time_to_save_where_srun_gets_the_signal_too(own_cluster, folder):
    assert_a_slow_save_is_finished(own_cluster(signals_all=True), folder, "testpreempt")


@pytest.mark.parametrize(
    ("code", "options", "exits", "state", "message"),
    [
        ("for i in range(5): 1 / (3 - i)", {}, ["failed"], "failed", "ZeroDivisionError"),
        ("import ctypes\nfor i in range(9): i == 6 and ctypes.string_at(0)", {}, ["killed"] * 5, "stopped", "keeps dying"),
        ("import os\nfor i in range(9): i == 6 and os.kill(os.getpid(), 9)", {"max_restarts": 1}, ["killed"] * 2, "stopped", "--max-restarts 1"),
        ("import time\nwhile True: time.sleep(0.1)", {"max_time": "2s"}, ["max-time"], "stopped", "--max-time"),
    ],
)  # fmt: skip
def test_what_should_not_go_on_does_not(cluster, code, options, exits, state, message):
    alone = Unwatched(queue(code, on="slurm", **options), cluster)
    assert alone.leaves_the_queue() == exits
    status = terminal.show("job")
    assert (status["state"], len(status["attempts"])) == (state, len(exits))
    assert message in status["message"]


def test_running_out_of_memory_is_not_an_eviction(own_cluster):
    by_polling = {
        "JobAcctGatherType": "jobacct_gather/linux",
        "JobAcctGatherParams": "OverMemoryKill",
        "JobAcctGatherFrequency": 1,
    }
    limit = {} if confine.is_in_the_guest() else by_polling  # There, a control group holds it.
    cluster = own_cluster(SelectTypeParameters="CR_Core_Memory", **limit)
    code = "import time\nbig = b'x' * (400 << 20)\ntime.sleep(40)"
    alone = Unwatched(queue(code, on="slurm", mem="200M"), cluster)
    assert len(alone.leaves_the_queue()) == 1
    assert "ran out of memory" in terminal.preempt("wait", "job", status=1)


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_signal_before_the_runner_is_up_is_an_eviction(cluster, wrap, tmp_path, signal):
    wrap("srun", f"mkdir {tmp_path}/once 2> /dev/null && exec $REAL sh -c 'kill -{signal} $$'")
    job = terminal.succeeds(queue("x = 1", on="slurm"))
    assert len(record_of(job).launches) == 2
