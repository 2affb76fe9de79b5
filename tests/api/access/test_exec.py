"""`preempt exec` runs a cell inside a job, and its change is saved or has never been."""

import math
import random
import signal
import subprocess
import sys

import pytest
from rigs import terminal
from rigs.jobs import command, folder_of, queue
from rigs.waiting import until

import jupyter_preempt as preempt

TRAINING = """
import random, time
random.seed(1)
lr, draws, is_over = 1.0, [], False
def train():
    scale = 1
    while not is_over:
        draws.append((random.random(), lr * scale)); time.sleep(0.02)
train()
"""


def finish(job):
    """End the job by a cell too. Returns the rates that its steps had, in order."""
    terminal.preempt("exec", job.id, "is_over = True")
    draws, generator = terminal.succeeds(job).pull("draws")["draws"], random.Random(1)
    assert [draw for draw, _ in draws] == [generator.random() for _ in draws]
    return [rate for _, rate in draws]


def test_a_change_outlives_a_kill_just_after_it_was_acknowledged(backend):
    job = queue(TRAINING, every="1h")
    terminal.reaches(job, 5)
    said = terminal.preempt("exec", job.id, "lr = 0.5; scale = 4; random.random(); len(draws)")
    terminal.preempt("evict", job.id)
    rates = finish(job)
    step = int(said)
    assert rates == [1.0] * step + [2.0] * (len(rates) - step) and rates[-1] == 2.0
    assert [steer["step"] for steer in job.status()["steered"]] == [step, len(rates)]


def test_a_job_that_a_cell_ends_waits_until_the_reply_is_fetched():
    job = queue(TRAINING, every="1h")
    terminal.reaches(job, 5)
    request = folder_of(job).layout.exec_requests(1) / "slow.request"
    request.parent.mkdir(exist_ok=True)
    request.write_text('{"code": "is_over = True", "summary": "", "loans": {}}')
    until(request.with_suffix(".reply").exists)
    terminal.succeeds(job)
    final = folder_of(job).layout.checkpoints / "final.json"
    assert final.stat().st_mtime - request.with_suffix(".reply").stat().st_mtime > 4


def test_a_cell_whose_attempt_dies_goes_to_the_next_once():
    job = queue(TRAINING, every="1h")
    code = "import os\nlr /= 2\nif os.environ['JUPYTER_PREEMPT_ATTEMPT'] in %r: os.kill(os.getpid(), 9)"
    terminal.preempt("exec", job.id, code % "1")
    assert "before it answered" in terminal.preempt("exec", job.id, code % "234", status=1)
    assert finish(job)[-1] == 0.5 and len(job.status()["attempts"]) == 4


def test_an_error_an_interrupt_and_what_cannot_be_saved_leave_the_job_whole():
    job = queue(TRAINING, every="1h")
    said = terminal.preempt("exec", job.id, "print('before'); import sys; sys.exit(3)", status=1)
    assert "before" in said and "SystemExit: 3" in said and "goes on" in said
    assert "SyntaxError" in terminal.preempt("exec", job.id, input="1 +", status=1)
    assert len(job.status()["attempts"]) == 1

    unsaveable = "lr = 7; import socket; draws.append(socket.socket())"
    assert "is undone" in terminal.preempt("exec", job.id, unsaveable, status=1)

    hanging = "import os; lr = 9; os.write(1, b'hanging\\n'); time.sleep(1000)"
    sender = subprocess.Popen([sys.executable, "-m", "jupyter_preempt", "exec", job.id, hanging])
    until(lambda: "hanging" in job.logs())
    sender.send_signal(signal.SIGINT)
    assert sender.wait() == 1
    terminal.reaches(job, attempt=3)
    assert set(finish(job)) == {1.0}
    assert [steer["code"][:5] for steer in job.status()["steered"]] == ["print", "is_ov"]
    assert "has ended" in terminal.preempt("exec", job.id, "1", status=1)


def test_a_cell_shows_plots_and_tables_and_no_secret(new_kernel, monkeypatch):
    monkeypatch.setenv("TOKEN", "very-secret-value")
    job = queue(TRAINING, secret="TOKEN")
    reply = new_kernel().run(
        "%%preempt_exec job\nimport os, pandas, matplotlib.pyplot as plt\n"
        "print(os.environ['TOKEN'])\nplt.plot([d for d, _ in draws])\npandas.DataFrame({'lr': [lr]})"
    )
    table, plot = reply.shown
    assert "<td>1.0</td>" in table["text/html"] and plot["image/png"].startswith("iVBOR")
    assert "<secret:TOKEN>" in reply.text and "safe checkpoint" in reply.text
    assert "exec" in terminal.preempt("show", job.id)
    finish(job)
    assert "plt" not in job.pull()


def test_a_cell_borrows_what_only_the_notebook_has_and_no_credential(new_kernel):
    job, kernel = queue(TRAINING), new_kernel()
    kernel.run(
        "from math import floor\nsizes, lr = [10], 99\napi_key = 'opaque-0123456789abcdef'",
        "class Box:\n    size = sizes[0]\ndef sample(): return floor(lr * Box.size)",
    )
    said = kernel.run("%%preempt_exec job\nprint('gives', sample(), lr)").text
    assert "gives 10 1.0" in said and "the job lacks it: sample\n" in said
    assert "Only the notebook has `api_key`" in kernel.refuses("%%preempt_exec job\napi_key")
    kernel.run("sizes.append(1)")
    assert "NameError" in kernel.refuses("%%preempt_exec job\nsizes")
    finish(job)
    assert "sample" not in job.pull()


def test_every_rank_runs_it():
    code = "import os, time\nmine = None\nwhile mine is None: time.sleep(0.02)\nprint('mine', mine)"
    job = queue(code, ranks=2)
    terminal.reaches(job, 3)
    said = terminal.preempt("exec", job.id, "assert os.environ['RANK'] == '0'", status=1)
    assert "On rank 1" in said and "AssertionError" in said
    terminal.preempt("exec", job.id, "mine = os.environ['RANK']")
    terminal.succeeds(job)
    assert "mine 0" in job.logs() and "mine 1" in terminal.preempt("logs", job.id, "--rank", 1)


@pytest.mark.parametrize(
    "code",
    [
        "import tinylib\ntinylib.Model().fit(10**6, lambda *_: step())",
        "import sched\nplan = sched.scheduler()\n"
        "def turn(): step(); plan.enter(0, 0, turn)\nturn(); plan.run()",
    ],
    ids=["adapter", "long call"],
)
def test_inside_a_librarys_loop(tinylib, code):
    start = (
        "import sys, time\nlr, seen = 1, []\ndef step():\n    seen.append(lr); time.sleep(0.02)\n"
    )
    job = queue(start + code, every="1h")
    terminal.preempt("exec", job.id, "lr = 2")
    terminal.preempt("evict", job.id)
    terminal.reaches(job, 0, attempt=2)
    assert terminal.preempt("exec", job.id, "lr, seen[0], seen[-1]") == "(2, 1, 2)\n"


def test_a_command_with_no_steps_is_refused():
    command("sleep", "100")
    assert "no steps to stop between" in terminal.preempt("exec", "job", "1", status=1)
    assert preempt.job("job").state != "failed"


def test_a_patch_that_no_checkpoint_holds_is_undone_and_a_loops_name_is_its_own(
    folder, monkeypatch
):
    (folder / "util.py").write_text("K = 1\ndef u(): return 1\n")
    monkeypatch.syspath_prepend(folder)
    job = queue(
        "import math, time, util\nclass M:\n    k = 1\n    def f(self): return 1\n"
        "m, i, is_over = M(), 1, False\n"
        "while not is_over:\n    seen = util.u(), m.f(), math.pi, i, util.K, M.k; time.sleep(0.02)",
        every="1h",
    )
    terminal.reaches(job, 2)
    patches = ["util.u = lambda: 2", "type(m).f = lambda self: 2", "math.pi = 3"]
    for attempt, patch in enumerate([*patches, "import importlib; importlib.reload(util)"], 2):
        assert "is undone" in terminal.preempt("exec", job.id, patch, status=1)
        terminal.reaches(job, attempt=attempt)
    terminal.preempt("exec", job.id, "for i in [7]: print(i)\nutil.K = M.k = 2")
    terminal.preempt("evict", job.id)
    terminal.reaches(job, attempt=6)
    terminal.preempt("exec", job.id, "1")
    terminal.preempt("exec", job.id, "is_over = True")
    assert terminal.succeeds(job).pull("seen")["seen"] == (1, 1, math.pi, 1, 2, 2)
