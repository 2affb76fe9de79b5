"""A set-up that runs again after an eviction, and picks a name for its folder."""

import os
import textwrap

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


def run_twice_evicted(folder, script, *arguments):
    start = "import os, sys, tempfile, jupyter_preempt as preempt\nfrom fate import tick\n"
    (folder / "train.py").write_text(start + textwrap.dedent(script))
    job = terminal.succeeds(
        command("python", "train.py", *arguments, every=2, env={"FATE": "3s 3n"})
    )
    job.pull()
    return job.status()["warnings"]


@pytest.mark.parametrize("is_inside", [True, False])
def test_the_set_up_finds_the_files_that_it_first_found_or_the_job_says_so(
    folder, tmp_path, is_inside
):
    out = folder if is_inside else tmp_path
    (out / "best").write_text("1")
    script = """
        baseline = int(open(sys.argv[1]).read())
        for step in preempt.loop(range(8)):
            print(baseline + step, file=open(sys.argv[1], "w"), flush=True)
            tick()
    """
    warnings = run_twice_evicted(folder, script, "best" if is_inside else str(out / "best"))
    if is_inside:
        assert (out / "best").read_text() == "8\n" and not warnings
    else:
        assert f"finds {out}/best as the loop has left it" in warnings[0]


def test_a_temporary_folder_keeps_its_files_and_can_be_renamed(folder, tmp_path):
    script = """
        parts = tempfile.mkdtemp(dir=sys.argv[1], prefix="parts")
        for step in preempt.loop(range(8)):
            open(f"{parts}/{step}", "w").close()
            tick()
        os.rename(parts, sys.argv[1] + "/final")
    """
    (tmp_path / "scratch").mkdir()
    assert run_twice_evicted(folder, script, str(tmp_path / "scratch")) == []
    assert (
        os.listdir(tmp_path / "scratch") == ["final"]
        and not (tmp_path / "scratch/final").is_symlink()
    )
    assert sorted(os.listdir(tmp_path / "scratch/final")) == list("01234567")
