"""Each fault is caused for real, but for those of a GPU, which `tests/gpu` has."""

import os

import pytest
from rigs import terminal
from rigs.jobs import command, configure, folder_of, queue
from rigs.terminal import explains
from rigs.waiting import until

FAILURES = {
    "memory": (
        "import resource\nresource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))\nx = b'x' * (2 << 30)",
        ["ran out of memory", "MemoryError", "--on PROFILE"],
    ),
    "disk": (
        "import os\nos.write(os.open('/dev/' + 'full', os.O_WRONLY), b'x')",
        ["The disk is full", "[Errno 28]", "preempt rm --older-than"],
    ),
    "module": (
        "__import__('no_such' + '_module')",
        ["has no module `no_such_module`", "--requirements FILE"],
    ),
    "file that stayed behind": (
        "open('rows.csv')",
        ["has no file rows.csv", "was not sent", "--include rows.csv"],
    ),
    "the text of a GPU's error": (
        "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')",
        ["The GPU ran out of memory", "Tried to allocate", "--gpus TYPE:N"],
    ),
    "the text of NCCL's": (
        "raise RuntimeError('[Rank 0] Watchdog caught collective operation timeout: WorkNCCL')",
        ["ranks waited for each other", "NCCL_DEBUG"],
    ),
    "unknown": ("raise ValueError('odd')", ["ValueError: odd", "fits none of the causes"]),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure(name, folder):
    code, said = FAILURES[name]
    job = queue(code)
    assert job.wait(60) == "failed"
    (folder / "rows.csv").touch()
    explains(job, *said)


def test_a_commands_cause_is_found_in_its_output():
    job = command("bash", "-c", "python -c 'import no_such_module'; exit 3")
    assert job.wait(60) == "failed"
    explains(job, "has no module `no_such_module`")


def test_a_loss_gone_to_nan_but_not_a_best_loss_that_begins_infinite():
    job = queue(
        "import jupyter_preempt as preempt\nw = 10.0\nfor step in range(20):\n"
        "    w = w * w - w\n    preempt.log(best_loss=float('inf'), loss=w - w)"
    )
    explains(terminal.succeeds(job), "gone to NaN", "`loss` was nan at step 8", "finite at step 7")


def test_a_hang_is_shown_with_its_stack_until_the_job_goes_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    job = queue(
        "import os, time\ndef next_batch(step):\n"
        "    if step == 30: os.read(os.open(os.environ['PIPE'], os.O_RDONLY), 1)\n"
        "for step in range(100_000):\n    next_batch(step); time.sleep(0.05)",
        env=[f"PIPE={tmp_path}/pipe"],
    )
    explains(job, "no step for far longer", "cell 1, line 3, in next_batch", f"evict {job.id}")
    (tmp_path / "pipe").write_text("x")
    until(lambda: not job.status()["why"])
    assert len(job.status()["attempts"]) == 1


def test_time_limits(gated):
    job = gated.queue(time="2s")
    explains(job, "Last restart: Attempt", "reached its time limit", "--time TIME")
    job.cancel()
    job = gated.queue(max_time="1s")
    assert job.wait(60) == "stopped"
    explains(job, "Its attempts have run for", f"resume {job.id} --max-time")


@pytest.mark.soak
def test_ranks_that_wait_for_each_other_in_vain():
    job = queue(
        "import datetime, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=10))\n"
        "time.sleep(40 * dist.get_rank())\ndist.all_reduce(torch.ones(1))",
        ranks=2,
    )
    explains(job, "ranks waited for each other", "Timed out waiting", "--rank N")


@pytest.mark.soak
def test_an_idle_gpu_as_a_stand_in_for_nvidia_smi_reports_it(wrap, gated):
    wrap("nvidia-smi", '[[ $1 == --query-gpu=index* ]] && echo "0, GPU-1, 0, 9000"; exit')
    explains(gated.queue(gpus=1), "The GPU is idle", "It holds 8.8 GB", "--cpus 4", timeout=150)


@pytest.mark.confined
def test_a_disk_with_no_room_for_a_checkpoint_and_its_fix(small_disk, monkeypatch, gated):
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(small_disk / "home"))
    old = terminal.succeeds(queue("import os\nbig = os.urandom(30 << 20)", name="old"))
    job = queue(f"import os\nbig = os.urandom(20 << 20)\n{gated.code}", every=50)
    explains(job, "The disk is full, so no checkpoint can be written", "preempt rm")
    with pytest.raises(OSError), open(folder_of(old).path / "filler", "wb", 0) as filler:
        while filler.write(bytes(4096)):
            pass
    terminal.preempt("rm", "--state", "succeeded")
    terminal.is_safe(job, 1)
    gated.open(job)
    assert not terminal.succeeds(job).status()["why"]


@pytest.mark.confined
def test_a_profile_may_raise_the_memory_up_to_its_limit(own_cluster):
    own_cluster(
        SelectTypeParameters="CR_Core_Memory",
        JobAcctGatherType="jobacct_gather/linux",
        JobAcctGatherParams="OverMemoryKill",
        JobAcctGatherFrequency=1,
    )
    configure("[profiles.slurm]", 'mem = "150M"', 'max-mem = "200M"')
    job = queue(
        "import time\ntotal = 0\nfor i in range(9):\n    total += i\n"
        "    if i == 5: big = b'x' * (400 << 20); time.sleep(4); del big",
        on="slurm",
        every=1,
    )
    assert job.wait(150) == "failed"
    assert "ran out of its 150 MB of memory, and goes on with 200 MB" in terminal.preempt(
        "show", "job"
    )
    explains(job, "ran out of memory", f"resume {job.id} --mem 512M")
    terminal.preempt("resume", job.id, "--mem", "1G")
    assert terminal.succeeds(job).pull("total") == {"total": 36}
    assert [a["first_step"] > 0 for a in job.status()["attempts"]] == [False, True, True]
    assert job.status()["usage"]["suggested"] == {"mem": "768M", "cpus": "1", "time": "5m"}
