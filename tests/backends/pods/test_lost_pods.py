"""A pod's processes and disk are destroyed together, at the worst moments."""

import json
import random
import time

import pytest
from rigs import digits, terminal, trainers
from rigs.jobs import command, folder_of, queue, shut_the_laptop
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.api.status.status_text import as_text

pytestmark = pytest.mark.confined
# Each step changes 6 MB. It waits before the step that the file HOLD names.
LARGE = """
import os, pathlib, random, time
hold, state = pathlib.Path(os.environ["HOLD"]), b""
for step in range(4):
    any(time.sleep(0.05) for _ in iter(lambda: hold.exists() and hold.read_text() == str(step), False))
    state = random.Random(state[:99]).randbytes(6 << 20)
last = state[-9:]
"""


def safe_step(job):
    return (job.status()["checkpoint"]["safe"] or {}).get("step")


def in_flight(job):
    sync = job.status()["sync"]
    return sync["bytes_in_flight"] > 1 << 20 and sync["rate"]


def large_job(tmp_path, hold_at):
    (hold := tmp_path / "hold").write_text(str(hold_at))
    return hold, queue(LARGE, every=1, env=f"HOLD={hold}")


def assert_exact(job, monkeypatch):
    monkeypatch.setenv("HOLD", "/nonexistent")
    exec(LARGE, plain := {})
    assert terminal.succeeds(job).pull("last")["last"] == plain["last"]


def test_killed_at_step_832_of_1500_a_trainer_goes_on_from_750_on_a_new_pod(
    cloud, tmp_path, folder
):
    hold, options = trainers.set_up(tmp_path, hold_at=832)
    job = command(*trainers.COMMAND, **options)
    until(lambda: "holding at 832" in job.logs() and safe_step(job) == 750, what=job.status)
    cloud.pod(1).destroy()
    hold.unlink()
    terminal.succeeds(job).pull()
    assert "starting at 750" in job.logs() and job.logs().endswith(trainers.uninterrupted())
    assert [path.name for path in (folder / "out").iterdir()] == ["model-step01500.safetensors"]
    assert cloud.released == cloud.pods and len(cloud.pods) == 2


@pytest.mark.soak
def test_a_notebook_cell_loses_its_pod_and_gives_the_same_bits(cloud, new_kernel):
    kernel = new_kernel()
    uninterrupted = kernel.run(*digits.CELLS, digits.TRAINING) and kernel.value(f"({digits.BITS})")
    kernel.run(*digits.CELLS)
    assert "all work since then is at risk" in kernel.submit(digits.TRAINING, "--every 250").text
    kernel.shut_down()
    job = preempt.job("job")
    until(lambda: (safe_step(job) or 0) >= 750, 120, job.status)
    cloud.pod(1).destroy()
    first, second = terminal.succeeds(job).status()["attempts"]
    assert first["reason"] == "evicted" and second["first_step"] >= 750
    tomorrow = new_kernel()
    tomorrow.run("%preempt pull job model losses")
    assert tomorrow.value(f"({digits.BITS})") == uninterrupted


@pytest.mark.soak
def test_killed_during_a_download_and_then_during_the_restore(cloud, tmp_path, monkeypatch):
    hold, job = large_job(tmp_path, hold_at=1)
    until(lambda: safe_step(job) == 1, what=job.status)
    cloud.rate = cloud.pod(1).proxy.rate = 1 << 20
    hold.write_text("2")
    until(lambda: in_flight(job))
    status = job.status()
    assert (status["checkpoint"]["latest"]["step"], status["sync"]["at_risk"]["steps"]) == (2, 1)
    assert "latest: step 2 · " in as_text(status) and " in flight at " in as_text(status)
    cloud.pod(1).destroy()

    until(lambda: cloud.pod(2).proxy.bytes["up"] > 2 << 20)
    cloud.rate = None
    cloud.pod(2).destroy()
    hold.unlink()
    assert_exact(job, monkeypatch)
    assert [attempt["first_step"] for attempt in job.status()["attempts"]] == [0, 1]
    assert cloud.released == cloud.pods and len(cloud.pods) == 3


@pytest.mark.soak
def test_killed_during_the_upload_of_the_job(cloud, folder):
    (folder / "in").write_bytes(random.randbytes(4 << 20))
    cloud.rate = 1 << 20
    job = command("wc", "-c", "in")
    until(lambda: cloud.pod(1).proxy.bytes["up"] > 2 << 20)
    cloud.rate = None
    cloud.pod(1).destroy()
    assert terminal.succeeds(job).logs() == f"{4 << 20} in\n"


def test_on_a_slow_link_a_transfer_is_finished_and_then_the_newest_goes(
    cloud, tmp_path, monkeypatch
):
    hold, job = large_job(tmp_path, hold_at=0)
    terminal.reaches(job, 0)
    cloud.pod(1).proxy.rate = 1 << 20
    hold.write_text("1")
    until(lambda: in_flight(job))
    hold.unlink()
    assert_exact(job, monkeypatch)
    assert len(folder_of(job).checkpoints.names()) == 1
    assert cloud.pod(1).proxy.bytes["down"] < 13 << 20


def test_only_pieces_that_home_lacks_are_fetched(cloud, gated):
    gated.code = f"import random; frozen = random.randbytes(8 << 20)\n{gated.code}"
    job = gated.queue(every=20)
    until(lambda: len(folder_of(job).checkpoints.names()) == 3)
    gated.assert_exact(job)
    assert 8 << 20 < cloud.pod(1).proxy.bytes["down"] < 9 << 20


@pytest.mark.soak
def test_a_pod_that_was_only_unreachable_cannot_overwrite_its_successor(cloud, gated):
    cloud.give_back = lambda pod: None
    job = gated.queue(every=20)
    until(lambda: (safe_step(job) or 0) >= 20)
    old, cut_off = cloud.pod(1), time.monotonic()
    old.proxy.passing.clear()
    until(lambda: job.state == "recovering")
    assert time.monotonic() - cut_off > 10
    terminal.reaches(job, 20, attempt=2, timeout=120)
    theirs = max(old.job_folder(job).glob("checkpoints/*.json"))
    old.proxy.passing.set()
    first, second = gated.assert_exact(job)
    until((theirs.with_name("final.json")).exists)
    assert (
        first["last_step"]
        < json.loads(theirs.with_name("final.json").read_text())["checkpoint"]["step"]
    )
    assert len(job.pull("draws")["draws"]) == second["last_step"]
    assert not folder_of(job).checkpoints.path(theirs.stem).exists()


@pytest.mark.soak
def test_no_network_and_no_supervisor_do_not_disturb_a_job_or_its_log(cloud, gated):
    gated.code += "    print(len(draws))"
    job = gated.queue()
    terminal.reaches(job, 5)
    cloud.pod(1).proxy.cut()
    terminal.reaches(job, 100)
    shut_the_laptop()
    terminal.reaches(job, 300)
    cloud.sold_out = True
    cloud.pod(1).proxy.passing.clear()
    until(lambda: "`provision` command failed" in job.status()["message"], what=job.status)
    cloud.pod(1).proxy.passing.set()
    terminal.reaches(job, 1000)
    (only,) = gated.assert_exact(job)
    assert job.logs().split() == [str(step + 1) for step in range(only["last_step"])]
    assert len(cloud.pods) == 1


def test_a_full_disk_at_home_is_reported_and_loses_nothing(
    cloud, tmp_path, monkeypatch, small_disk
):
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(small_disk / "home"))
    hold, job = large_job(tmp_path, hold_at=1)
    until(lambda: safe_step(job) == 1)
    with pytest.raises(OSError), open(small_disk / "filler", "wb", 0) as filler:
        while filler.write(bytes(4096)):
            pass
    hold.unlink()
    until((cloud.pod(1).job_folder(job) / "checkpoints/final.json").exists)
    until(lambda: "No space left" in terminal.preempt("show", job.id))
    assert (safe_step(job), job.state != "succeeded", cloud.released) == (1, True, [])
    (small_disk / "filler").unlink()
    assert_exact(job, monkeypatch)
    assert not job.status()["warnings"]


def test_a_failed_commands_files_come_home_before_its_pod_goes(cloud, folder):
    job = command("bash", "-c", "[ -e half ] && exec cp half whole; echo kept > half; exit 3")
    assert job.wait(60) == "failed" and cloud.released
    job.pull()
    assert (folder / "half").read_text() == "kept\n"
    job.resume()
    terminal.succeeds(job).pull()
    assert (folder / "whole").read_text() == "kept\n"


@pytest.mark.soak
def test_a_pod_that_answers_but_can_no_longer_run_the_job_ends_it_and_is_kept(cloud, gated):
    job = gated.queue(every=5)
    terminal.is_safe(job, 5)
    shut_the_laptop()
    (cloud.pod(1).job_folder(job) / "pod/runtime.zip").unlink()
    assert job.wait(200) == "failed"
    assert "is kept" in as_text(job.status()) and not cloud.released
