"""A set-up that runs again after an eviction, and picks a name for its folder."""

import pytest
from rigs import terminal
from rigs.jobs import command

BY_THE_CLOCK = """
now = datetime.datetime.now()
run = f"{sys.argv[1]}/{now:%b%d-%H%M%S%f}/{now:%M-%S-%f}"
"""
BY_A_SEARCH = """
run = sys.argv[1] + "/detect/train"
while os.path.exists(run):
    run += "_new"
run += "_new" * len(glob.glob(sys.argv[1] + "/*/*"))
"""
SCRIPT = """
import datetime, glob, os, sys
import jupyter_preempt as preempt
from fate import tick
NAMING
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
@pytest.mark.parametrize("naming", [BY_THE_CLOCK, BY_A_SEARCH], ids=["clock", "search"])
def test_the_job_ends_with_one_folder(folder, tmp_path, is_inside, naming):
    (folder / "train.py").write_text(SCRIPT.replace("NAMING", naming))
    outputs = "outputs" if is_inside else str(tmp_path / "scratch")
    job = command("python", "train.py", outputs, every=3, env={"FATE": "5s 5n"})
    terminal.succeeds(job).pull()
    assert len(job.status()["attempts"]) == 3 and job.status()["warnings"] == []
    (day,) = (folder / outputs).iterdir()
    (run,) = day.iterdir()
    steps = "".join(f"{step}\n" for step in range(12))
    files = {path.name: path.read_text() for path in run.iterdir()}
    assert files == {"main.log": f"begun\n{steps}", "metrics.csv": steps}
