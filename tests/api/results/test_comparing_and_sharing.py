"""`diff`, `recipe`, `list`, `export --results`, `import` and `clean`."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from rigs import terminal
from rigs.jobs import folder_of, queue, record_of, reports_of
from rigs.sweeps import queue_sweep

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.views.charts import Charts

LOOP = "for step in range(epochs):\n    preempt.log(loss=rate(step) * data[0])"
TOKEN = "hf_" + "a" * 34


def curve(job):
    (series,) = Charts.of(Store(), job.id, reports_of(job)).news()["metrics"]
    return series["x"], series["y"]


def test_two_runs_are_compared_traced_and_continued(new_kernel, folder):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    kernel = new_kernel()
    kernel.run("import jupyter_preempt as preempt\nunrelated = 5", f"raw = [len('{TOKEN}')]")
    kernel.run("data = [n // 37 for n in raw]\nepochs = 3", "def rate(n): return n")
    kernel.submit(LOOP, "--name a")
    first = terminal.succeeds(preempt.job("a"))
    kernel.run("def rate(n): return 10 * n", "epochs = 5")
    kernel.submit(f"# Longer.\n{LOOP}", "--name b --from a --cpus 2")
    second = terminal.succeeds(preempt.job("b"))

    found = {
        d["name"]: d["texts"] for d in json.loads(terminal.preempt("diff", "a", "b", "--json"))
    }
    assert "-def rate(n): return n\n+def rate(n): return 10 * n" in found.pop("`rate`")[1]
    assert found == {
        "`epochs`": ["3", "5"],
        "the job that it starts from": [None, first.id],
        "--cpus": [None, "2"],
        "loss": ["2", "40"],
    }
    assert "--cpus" in kernel.run("%preempt diff a b").shown[0]["text/plain"]
    said = terminal.preempt("recipe", "a")
    assert "raw = [len('<secret:" in said and "data = [n // 37" in said and "unrelated" not in said
    assert commit in said and f"pytest=={pytest.__version__}" in said and TOKEN not in said

    assert curve(second) == ([0, 1, 2, 3, 4], [0, 1, 2, 30, 40])
    kernel.submit("for n in range(2): preempt.log(loss=-n)", "--name c --after b")
    assert curve(terminal.succeeds(preempt.job("c"))) == ([*range(7)], [0, 1, 2, 30, 40, 0, -1])
    assert terminal.preempt("list").splitlines()[2].endswith("B  loss 40")


def test_a_difference_at_the_end_of_a_long_value_is_shown(new_kernel):
    kernel = new_kernel()
    for name, rate in ("a", 0.1), ("b", 0.5):
        kernel.run(f"config = {{'about': 'x' * 100, 'lr': {rate}}}")
        kernel.submit("print(config)", f"--name {name}")
    said = terminal.preempt("diff", "a", "b")
    assert "'lr': 0.1}" in said and "'lr': 0.5}" in said


def test_the_best_of_a_sweep_goes_by_a_value_that_was_logged_long_before_the_end():
    code = "import jupyter_preempt as preempt\npreempt.log(val_accuracy=score, trial=trial)\n"
    code += "for n in range(20000 if score > 0.9 else 1): preempt.log(loss=1 / (n + 1))"
    sweep = queue_sweep(code, "score=0.8,0.95", "trial=1")
    assert sweep.wait(100) == ["succeeded"] * 2
    for _ in range(2):  # The second time, from the cache.
        assert sweep.best("val_accuracy", highest=True).name == "sweep-1"
    assert "`trial` is only logged" in " ".join(record_of(sweep.jobs[0]).notes)


def test_a_variable_and_what_is_logged_of_it_have_one_step():
    code = "import time, jupyter_preempt as preempt\nfor n in range(4):\n"
    job = terminal.succeeds(
        queue(f"{code}    p = n / 2; preempt.log(precision=p); time.sleep(0.1)")
    )
    rows = terminal.preempt("metrics", job.id).splitlines()
    assert rows == ['"step","precision","p"', *(f"{n},{n / 2},{n / 2}" for n in range(4))]


def test_an_imported_job_gives_its_data_and_runs_nothing(folder, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (folder / "theirs.py").write_text(f"open({str(mark)!r}, 'w')\nclass Net: pass")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("KEY", "very-secret-value")
    code = "import os, theirs, jupyter_preempt as preempt\nnet, scores = theirs.Net(), [1, 2]\n"
    code += "key = os.environ['KEY']; print('done', key); preempt.log(loss=0.5)\n"
    code += "open('out.txt', 'w').write('kept'); open('sitecustomize.py', 'w').close()"
    job = terminal.succeeds(queue(code, secret="KEY"))
    shared = tmp_path / "run.zip"
    terminal.preempt("export", job.id, shared, "--results")
    assert b"very-secret" not in shared.read_bytes()
    assert "Imported job job-imported (" in terminal.preempt("import", shared)

    mark.unlink()
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(tmp_path / "colleague"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    terminal.preempt("import", shared)
    copy = preempt.job("job")
    assert (copy.state, copy.metrics(), copy.logs()) == ("succeeded", job.metrics(), job.logs())
    assert "scores" in terminal.preempt("pull", "job") and Path("out.txt").read_text() == "kept"
    assert "--trust" in terminal.preempt("pull", "job", "net", status=1)
    assert "was imported" in terminal.preempt("resume", "job", status=1)
    assert not mark.exists() and not Path("sitecustomize.py").exists()
    terminal.preempt("pull", "job", "net", "--trust")
    assert mark.exists()

    with zipfile.ZipFile(shared) as whole, zipfile.ZipFile(tmp_path / "part.zip", "w") as part:
        for name in (name for name in whole.namelist() if "pieces" not in name):
            part.writestr(name, whole.read(name))
    assert "are damaged" in terminal.preempt("import", tmp_path / "part.zip", status=1)
    assert "is not a job's results" in terminal.preempt("import", "out.txt", status=1)
    assert preempt.jobs() == [copy]


def test_clean_frees_only_what_no_unfinished_job_uses(folder):
    (folder / "none.txt").write_text("")
    jobs = [queue(code, requirements="none.txt") for code in ("x = 1", "1 / 0")]
    assert [job.wait(100) for job in jobs] == ["succeeded", "failed"]
    needed = Path(record_of(jobs[0]).python)
    data = Store().root / "data"
    for key in ("a" * 16, "b" * 16):
        (data / key).mkdir(parents=True)
    foreign = folder_of(jobs[0]).path.with_name("0000")  # Only its own files name what it uses.
    foreign.mkdir()
    (foreign / "run.json").write_text(json.dumps({"inputs": {"x": f"{data}/{'b' * 16}/x"}}))
    assert "nothing is freed" in terminal.preempt("clean", status=1)
    record = json.loads(Store().record_file(jobs[0].id).read_text())
    (foreign / "job.json").write_text(
        json.dumps({**record, "id": "0000", "python": "", "worker": {}})
    )
    assert "Freed 0 B" in terminal.preempt("clean")
    assert "Would remove" in terminal.preempt("clean", "--older-than", 0, "--dry-run")
    terminal.preempt("clean", "--older-than", 0)
    assert needed.exists() and [path.name for path in data.iterdir()] == ["b" * 16]
    terminal.preempt("rm", jobs[1].id)
    terminal.preempt("clean", "--older-than", 0)
    assert list((Store().root / "environments").iterdir()) == []


def test_crashes_are_not_counted_as_evictions():
    job = queue("import ctypes\nfor i in range(9): i == 6 and ctypes.string_at(0)", max_restarts=1)
    assert job.wait(100) == "stopped"
    assert [attempt["reason"] for attempt in job.status()["attempts"]] == ["crashed"] * 2
