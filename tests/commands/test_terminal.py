import json
import pickle
import subprocess
import sys

import nbformat
import pytest
from rigs import terminal
from rigs.jobs import folder_of, queue
from rigs.terminal import preempt, show

COUNT = """
from fate import tick
total = 0
for i in range(6):
    tick(); total += i; print("line", i)
open("best.txt", "w").write(str(total))
"""


def test_a_job_from_submit_to_rm(folder, tmp_path):
    assert "No jobs yet" in preempt("list")
    job = queue(COUNT, name="my run", every=1, env=["FATE=3n"])
    assert "succeeded" in preempt("wait", "my run")

    status = show(job.id[:4])
    assert json.loads(preempt("list", "--json")) == [status]
    assert (status["id"], status["name"], status["backend"]) == (job.id, "my run", "local")
    assert [(a["number"], a["reason"]) for a in status["attempts"]] == [
        (1, "evicted"),
        (2, "succeeded"),
    ]
    assert status["progress"] == {"step": 6, "total": 6}
    assert status["checkpoint"]["latest"] == status["checkpoint"]["safe"]
    assert status["checkpoint"]["safe"]["step"] == 6 and status["checkpoint"]["safe"]["bytes"] > 0
    assert preempt("list").splitlines()[1].split()[:7] == [
        job.id,
        "my",
        "run",
        "succeeded",
        "local",
        "6/6",
        "1",
    ]
    assert "steps 3 to 6" in preempt("show", job.id)

    assert [line for line in preempt("logs", job.id).splitlines() if line.startswith("line")] == [
        f"line {i}" for i in range(6)
    ]
    assert "line 2" not in preempt("logs", job.id, "--attempt", 2)
    assert "Its attempts are 1 to 2" in preempt("logs", job.id, "--attempt", 3, status=1)

    preempt("pull", job.id, "total")
    assert pickle.loads((folder / f"preempt-{job.id}" / "total.pkl").read_bytes()) == 15
    assert (folder / "best.txt").read_text() == "15"
    assert "Did you mean `total`?" in preempt("pull", job.id, "totl", status=1)
    assert "has finished" in preempt("resume", job.id, status=1)

    preempt("export", job.id, tmp_path / "exported")
    assert "not an empty folder" in preempt("export", job.id, tmp_path / "exported", status=1)
    preempt("rm", job.id)
    assert preempt("list", "--json").strip() == "[]"
    assert not list(tmp_path.rglob(f"{job.id}*"))


def test_wait_times_out_logs_follow_and_an_active_job_is_not_removed(gated):
    job = gated.queue()
    terminal.reaches(job)
    assert "running" in preempt("wait", job.id, "--timeout", "0.1", status=124)
    assert "Cancel it first" in preempt("rm", job.id, status=1)
    command = [sys.executable, "-m", "jupyter_preempt", "logs", "-f", job.id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
        preempt("evict", job.id, "--notice", 20)
        gated.assert_exact(job)
        assert following.communicate(timeout=60)[0] == job.logs()
    assert "Resuming from" in job.logs()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["shwo", "x"], 2, "Did you mean `show`?"),
        (["show", "finetnue"], 1, "Did you mean `finetune`?"),
        (["submit", "--gpu", "1", "--", "true"], 2, "--gpus"),
        (["submit", "--mem", "16", "--", "true"], 1, "16G, 16GB, 16Gi"),
        (["submit", "--on", "locl", "--", "true"], 1, "Did you mean `local`?"),
        (["submit", "--partition", "a", "--", "true"], 1, "means nothing to profile `local`"),
        (["submit", "--python", "/no/python", "--", "true"], 1, "no such program"),
        (["submit", "--", "no-such-program"], 1, "not on the PATH"),
        (["submit", "missing.ipynb"], 1, "missing.ipynb"),
        (["wait", "finetune", "--timeout", "soon"], 2, "neither a number"),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(words, status, said):
    queue("x = 1", name="finetune")
    assert said in preempt(*words, status=status)
    assert len(json.loads(preempt("list", "--json"))) == 1


def test_a_notebook_runs_from_top_to_bottom(folder):
    cells = [
        "%load_ext jupyter_preempt\nfrom beside import base",
        "%%preempt_submit --name x\nfor i in range(3):\n    base += i",
        "print('is', base)",
    ]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_markdown_cell("Text"), *map(nbformat.v4.new_code_cell, cells)]
    )
    (folder / "in").mkdir()
    (folder / "in/beside.py").write_text("base = 4")
    nbformat.write(notebook, folder / "in/é 100%.ipynb")
    assert "is 7" in preempt("submit", "--wait", "in/é 100%.ipynb")
    assert show("é 100%")["state"] == "succeeded"


def test_a_command_keeps_its_words_and_its_files_come_home(folder):
    (folder / "train.py").write_text("import sys; open('out.txt', 'w').write(sys.argv[1])")
    text = """a 'b' "c" $HOME %j; *"""
    preempt("submit", "--wait", "--", "python", "train.py", text)
    assert (folder / "out.txt").read_text() == text
    said = preempt("submit", "--wait", "--shell", "echo one | tr o O; exit 3", status=1)
    assert "One" in said and "exited with status 3" in said


def test_a_damaged_record_hides_no_other_job():
    damaged, whole = (terminal.succeeds(queue("x = 1", name=name)) for name in "ab")
    (folder_of(damaged).path / "job.json").write_text("{")
    assert [job["id"] for job in json.loads(preempt("list", "--json"))] == [whole.id]
    assert "is damaged" in preempt("show", damaged.id, status=1)
