"""`preempt.loop`, `log`, `checkpoint` and `artifacts_dir`."""

import subprocess
import sys

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import command

import jupyter_preempt as preempt

SCRIPT = """
import random
import numpy as np
import jupyter_preempt as preempt
from fate import tick

random.seed(0)
weights, seen = np.zeros(3), []
for phase in ("warm", "train"):
    with open(preempt.artifacts_dir() / "log.txt", "a") as log:
        for i in preempt.loop(range(5), weights=weights, seen=seen):
            tick()
            weights += random.random()
            seen.append((phase, i))
            print(phase, i, file=log)
            preempt.log(i=i)
print("RESULT", weights.tolist(), seen, random.random(), repr(open("artifacts/log.txt").read()))
"""


@pytest.mark.parametrize("fate", ["1n ...", "3 2n 4"])
def test_a_script_resumes_its_loops(folder, tmp_path, fate):
    (folder / "train.py").write_text(SCRIPT)
    (tmp_path / "plain").mkdir()
    plain = subprocess.check_output(
        [sys.executable, folder / "train.py"], cwd=tmp_path / "plain", text=True
    )
    terminal.preempt("submit", "--every", 1, "--env", f"FATE={fate}", "--", "python", "train.py")
    job = terminal.succeeds(preempt.job("train"))
    assert result_in(job.logs()) == result_in(plain)
    assert job.logs().count("Resuming from") >= 2
    assert [row["i"] for row in job.metrics()] == [*range(5)] * 2
    job.pull()
    assert (folder / "artifacts/log.txt").read_text() == (
        tmp_path / "plain/artifacts/log.txt"
    ).read_text()


def test_a_module_that_a_cell_calls_resumes_its_loop(kernel, folder):
    (folder / "library.py").write_text(
        "import jupyter_preempt as preempt\nfrom fate import tick\n"
        "def fit(seen):\n    for i in preempt.loop(range(6), seen=seen):\n        tick(); seen.append(i)\n    return seen"
    )
    kernel.run("import library")
    kernel.assert_same("result = library.fit([])", fate="2n 3")


def test_loop_inside_a_cell_is_harmless(cells):
    cells.assert_exact("""
        import jupyter_preempt as preempt
        result = []
        for i in preempt.loop(range(4), result=result):
            tick(); result.append(i)
    """)


def test_checkpoint_asks_for_one_at_the_end_of_the_step(cells):
    job = cells.bundle(
        """
        import jupyter_preempt as preempt
        for result in range(9):
            if result == 4: preempt.checkpoint()
        """,
        every="1h",
    )
    job.finish()
    assert 5 in [event["step"] for event in job.events("checkpoint")]


def test_outside_a_job_they_do_nothing(folder):
    assert list(preempt.loop(range(3), seen=[])) == [0, 1, 2]
    assert (preempt.log(loss=1), preempt.checkpoint()) == (None, None)
    assert preempt.artifacts_dir().resolve() == folder / "artifacts"
    with pytest.raises(TypeError, match="Keep it in a dict"):
        preempt.loop([], best=1.0)
    with pytest.raises(TypeError, match="reserved"):
        preempt.log(_step=1)


def test_several_ranks_never_resume_from_one_another_s_checkpoint(folder):
    (folder / "train.py").write_text(
        "import os, jupyter_preempt as preempt\nfrom fate import tick\nstate = {'sum': 0}\n"
        "for i in preempt.loop(range(6), state=state):\n"
        "    state['sum'] += 1 + int(os.environ['RANK']); tick()\nprint('sum', state['sum'])\n"
    )
    job = command("python", "train.py", ranks=2, every=1, env=["FATE=4"])
    assert "takes no checkpoints in a job of several" in " ".join(job.status()["notes"])
    assert "sum 6" in terminal.succeeds(job).logs() and "Resuming" not in job.logs()
    assert "sum 12" in terminal.preempt("logs", job.id, "--rank", "1")
    assert "takes no checkpoints" in job.status()["warnings"][0]
