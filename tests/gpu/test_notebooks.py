"""Notebooks in the styles that people write, from a kernel with no GPU to a worker with one.

Each job is killed part way. It must report what the notebook does when all of it runs on the GPU.
"""

import re
from pathlib import Path

import pytest
from rigs import gpus
from rigs.terminal import succeeds

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu
NOTEBOOKS = {path.stem: path for path in sorted(Path(__file__).with_name("notebooks").glob("*.py"))}
SOAK = {"accelerator", "course_loop", "folds", "lightning_trainer", "parsed_arguments"}
SOAK |= {"agent_with_memory", "diffusion", "ensemble", "gan", "small_gpt", "unfreezing"}


def run_as_a_job(kernel, name):
    header, *cells, last = re.split(r"(?m)^# %%\n", NOTEBOOKS[name].read_text())
    cells = [re.sub(r"^# (%%\w+)", r"\1", cell) for cell in cells]
    kernel.run(gpus.START, *cells)
    kernel.submit(last, f"--every 3 {gpus.options(FATE='11')}")
    plain = gpus.plainly(*cells, last)
    job = succeeds(preempt.jobs()[0])
    assert re.search(r"Resuming from step [1-9]", job.logs())
    assert not job.status()["warnings"]
    assert "cuda" in plain[1]
    gpus.assert_same(gpus.reported(job.logs()), plain, exactly="trains in the kernel" not in header)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.soak] if n in SOAK else []) for n in NOTEBOOKS]
)
def test_from_a_cpu_kernel(name, new_kernel):
    run_as_a_job(new_kernel(env=gpus.NONE), name)
