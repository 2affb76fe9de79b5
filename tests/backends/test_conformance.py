"""What every backend must do."""

import os
import signal

import pytest
from rigs import terminal
from rigs.file_programs import make_tree, tree_of
from rigs.jobs import configure, on_backends, queue
from rigs.kube.spaces import GIVEN
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

pytestmark = pytest.mark.usefixtures("backend")
# Long enough for a job to start, which under emulation takes a while.
SHORT = "30s" if GIVEN in os.environ else "2s"
# For what the runner decides by itself, which is the same in a Kubernetes pod.
mostly_the_runners = on_backends(
    "local", "slurm", "ssh", soak=("kubernetes", "far", "runpod", "skypilot", "sky_cloud")
)


def test_evictions_with_and_without_notice(gated):
    job = gated.queue(every=20)
    terminal.reaches(job, 30)
    terminal.preempt("evict", job.id)
    terminal.reaches(job, 30, attempt=2)
    terminal.preempt("evict", job.id, "--notice", "20")
    attempts = gated.assert_exact(job)
    assert len(attempts) == 3, attempts
    first, second, third = attempts
    assert [attempt["reason"] for attempt in (first, second, third)] == [
        "evicted",
        "evicted",
        "succeeded",
    ]
    assert second["first_step"] >= 20
    assert third["first_step"] == second["last_step"]


def test_a_notice_that_runs_out_ends_in_a_kill():
    job = queue(
        "import os, time\nfor i in range(3):\n"
        "    time.sleep(200 if i and os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1' else 0)"
    )
    terminal.reaches(job)
    until(lambda: job.status()["checkpoint"]["safe"])
    terminal.preempt("evict", job.id, "--notice", "1")
    assert [a["reason"] for a in terminal.succeeds(job, 60).status()["attempts"]] == [
        "evicted",
        "succeeded",
    ]


def test_a_cancel_is_not_an_eviction_and_resume_goes_on(gated):
    job = gated.queue(every="1h")
    terminal.reaches(job, 10)
    assert "cancelled" in terminal.preempt("cancel", job.id)
    terminal.preempt("wait", job.id, status=1)
    assert [attempt["reason"] for attempt in job.status()["attempts"]] == ["cancelled"]
    terminal.preempt("resume", job.id, "--every", "5")
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]


def test_an_exception_fails_the_job_with_its_place_and_is_not_retried():
    job = queue("def f(i):\n    return 1 / (3 - i)\nfor i in range(5):\n    f(i)")
    assert "ZeroDivisionError: division by zero (cell 1, line 2)" in terminal.preempt(
        "wait", job.id, status=1
    )
    assert (job.state, len(job.status()["attempts"])) == ("failed", 1)
    assert 'File "<cell 1>", line 4' in job.logs()
    assert "jupyter_preempt" not in job.logs()


@mostly_the_runners
def test_a_job_that_keeps_dying_at_one_step_stops_and_says_so():
    job = queue("import ctypes\nfor i in range(9):\n    if i == 6: ctypes.string_at(0)", every=2)
    assert job.wait(500) == "stopped"
    assert "keeps dying at the same step" in job.status()["message"]
    assert "after step 6, by signal 11" in job.status()["message"]
    assert 'File "<cell 1>", line 3' in job.logs()


@on_backends("local")
def test_a_job_that_crashes_while_it_resumes_stops_as_soon():
    job = queue(
        "import ctypes\nfrom fate import tick\n"
        "class Frail:\n    def __reduce__(self): return ctypes.string_at, (0,)\n"
        "frail = Frail()\nfor i in range(9): tick()",
        every=2,
        env=["FATE=6s"],
    )
    assert job.wait(200) == "stopped"
    assert "before its first step, by signal 11" in job.status()["message"]
    assert len(job.status()["attempts"]) == 6


@mostly_the_runners
def test_max_time_stops_a_job_that_can_be_resumed(gated):
    job = gated.queue(max_time=SHORT)
    assert job.wait(200) == "stopped"
    assert f"--max-time {SHORT}" in job.status()["message"]
    job.resume(max_time="1h")
    first, second = gated.assert_exact(job)
    assert (first["reason"], second["first_step"]) == ("max-time", first["last_step"])


def test_at_its_time_limit_a_job_goes_on_in_a_new_attempt(gated):
    job = gated.queue(time=SHORT)
    terminal.reaches(job, attempt=2, timeout=200)
    first, second, *_ = gated.assert_exact(job)
    assert (first["reason"], second["first_step"]) == ("time-limit", first["last_step"])


def test_a_killed_supervisor_neither_loses_nor_doubles_a_job(gated):
    job = gated.queue()
    terminal.reaches(job, 5)
    os.kill(Lease(Store()).holder(), signal.SIGKILL)
    terminal.preempt("evict", job.id)
    assert len(gated.assert_exact(job)) == 2


@on_backends("ssh", soak=("slurm", "kubernetes", "far", "runpod", "skypilot", "sky_cloud"))
def test_a_job_finds_the_notebooks_files_and_harms_none(backend, folder):
    make_tree(folder)
    (folder / "big/many").mkdir()
    for number in range(2001):  # Too many for the bundle.
        (folder / "big/many" / str(number)).touch()
    originals = tree_of(folder)
    code = """
import os, shutil
seen = open("llams"[::-1] + "/in/link.txt").readline(), len(os.listdir("big"))
shutil.rmtree("big/in"); os.system("echo job > big/a.txt")
"""
    job = terminal.succeeds(queue(code))
    assert tree_of(folder) == originals
    assert job.pull("seen")["seen"] == ("small/in/a.txt\n", 6)
    assert (folder / "big/a.txt").read_text() == "job\n" and not (folder / "big/in").exists()


def test_names_and_paths_stay_text(tmp_path, monkeypatch, folder):
    name = """Ada's "run" %j 100% é $(touch pwned); `id` | \\ {x}"""
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(tmp_path / 'a home\'s "%j" é $x'))
    job = queue("import os\nvalue = os.environ['V']", name=name, env=[f"V={name}"])
    assert terminal.succeeds(preempt.job(name)).pull() == {"os": os, "value": name}
    assert terminal.show(job.id)["name"] == name
    assert not list(tmp_path.rglob("pwned"))


def test_a_setup_line_that_fails_fails_the_job(laptop):
    configure('setup = ["export A=1", "no-such-module load"]')
    job = queue("x = 1")
    assert job.wait(200) == "failed"
    assert "no-such-module: command not found" in job.status()["message"]
