"""Random programs of file operations, killed at random, against a plain run of each."""

import json
import os
import random
import subprocess
import sys

import pytest
from rigs import file_programs, terminal
from rigs.file_programs import make_tree, tree_of
from rigs.jobs import queue

STEPS = 90
CELL = """
import file_programs
from fate import tick
seen = []
for step in file_programs.steps_of({program!r}):
    seen.append([step, file_programs.perform(*step)])
    tick()
"""


def plain_run(root, code):
    make_tree(root / "notebooks", large=True)
    make_tree(root / "outside")
    done = subprocess.run(
        [sys.executable, "-c", f"{code}import json; print(json.dumps(seen))"],
        cwd=root / "notebooks",
        env={**os.environ, "OUTSIDE": str(root / "outside")},
        capture_output=True,
        check=True,
    )
    return json.loads(done.stdout), tree_of(root / "notebooks"), tree_of(root / "outside")


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 60))]
)
def test_a_job_ends_with_the_files_of_a_plain_run_and_harms_no_original(seed, folder, tmp_path):
    code = CELL.format(program=file_programs.program(seed, STEPS))
    seen, inside, outside = plain_run(tmp_path / "plain", code)
    make_tree(folder, large=True)
    make_tree(tmp_path / "outside")
    originals = tree_of(folder)
    generator = random.Random(seed)
    fate = [f"{generator.randint(2, 20)}{kind}" for kind in generator.sample([*"ttn", ""], 4)]
    env = {"OUTSIDE": str(tmp_path / "outside"), "FATE": " ".join(fate)}

    job = terminal.succeeds(queue(code, every=generator.randint(5, 12), env=env))

    assert len(job.status()["attempts"]) == 5
    assert job.status()["warnings"] == []
    assert tree_of(folder) == originals != inside
    for in_the_job, plainly in zip(job.pull("seen")["seen"], seen, strict=True):
        assert in_the_job == plainly
    assert tree_of(tmp_path / "outside") == outside
    pulled = {name: entry for name, entry in tree_of(folder).items() if ".old" not in name}
    assert pulled == inside
