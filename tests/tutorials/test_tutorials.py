"""Twenty notebooks in the styles of public tutorials, with the magic added and nothing else.

Each is killed at three random steps, and compared with a run of its last cell in its own kernel.
"""

import re
from pathlib import Path

import pytest
from rigs.bundles import result_in
from rigs.jobs import record_of
from rigs.killing import kill_thrice
from rigs.terminal import succeeds

import jupyter_preempt as preempt

NOTEBOOKS = sorted(Path(__file__).with_name("notebooks").glob("*.py"))
IN_CI = {"lightning_classifier", "keras_sequential", "xgboost_folds"}
SHOW = (
    "\nimport fate; print('\\nRESULT', {name: fate.digest(part) for name, part in result.items()})"
)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(p, id=p.stem, marks=[pytest.mark.soak] * (p.stem not in IN_CI))
        for p in NOTEBOOKS
    ],
)
@pytest.mark.timeout(900)
def test_a_notebook_resumes_exactly_or_is_told_why_not(path, kernel):
    header, *cells, training = re.split(r"(?m)^# %%\n", path.read_text())
    steps = int(re.search(r"(\d+) steps", header)[1])
    kernel.run(*(re.sub(r"(?m)^# %%write", "%%write", cell) for cell in cells))
    said = kernel.submit(training + SHOW, "--every 3").text
    job = preempt.jobs()[0]
    kill_thrice(job, steps, seed=path.stem)
    succeeds(job)
    resumes = [int(step) for step in re.findall(r"Resuming from step (\d+)", job.logs())]
    assert len(resumes) == 3 and resumes[-1] > 3, job.logs()
    if warning := re.search(r"Is told: (.*)", header):
        assert warning[1] in said and warning[1] in job.status()["warnings"][0]
        return
    assert result_in(job.logs()) == result_in(kernel.run(training + SHOW).text)
    assert not job.status()["warnings"] and not record_of(job).notes, said
    pulled = kernel.run(f"%preempt pull {job.id}").text
    assert "could not" not in pulled
