"""A set-up that runs again after an eviction, and names its folder after the clock."""

import pytest
from rigs import terminal
from rigs.jobs import command

SCRIPT = """
import datetime, os, sys
import jupyter_preempt as preempt
from fate import tick
now = datetime.datetime.now()
run = f"{sys.argv[1]}/{now:%b%d-%H%M%S%f}/{now:%M-%S-%f}"
os.makedirs(run)
log = open(run + "/main.log", "a")
log.write("begun\\n")
for step in preempt.loop(range(12)):
    log.write(f"{step}\\n")
    with open(f"{run}/metrics.csv", "a") as file:
        file.write(f"{step}\\n")
    tick()
"""


@pytest.mark.parametrize("is_inside", [True, False])
def test_the_job_ends_with_one_folder(folder, tmp_path, is_inside):
    (folder / "train.py").write_text(SCRIPT)
    outputs = "outputs" if is_inside else str(tmp_path / "scratch")
    job = command("python", "train.py", outputs, every=3, env={"FATE": "5s 5n"})
    terminal.succeeds(job).pull()
    assert len(job.status()["attempts"]) == 3 and job.status()["warnings"] == []
    (day,) = (folder / outputs).iterdir()
    (run,) = day.iterdir()
    steps = "".join(f"{step}\n" for step in range(12))
    files = {path.name: path.read_text() for path in run.iterdir()}
    assert files == {"main.log": f"begun\n{steps}", "metrics.csv": steps}
