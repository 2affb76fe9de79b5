"""A worker's GPU: the simulated one, or under `scripts/test-gpu` the machine's own."""

import ast
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rigs.bundles import result_in

IS_REAL = bool(os.environ.get("REAL_GPU"))
NONE = {"CUDA_VISIBLE_DEVICES": "", "SIMULATED_GPUS": "0"}
simulated_only = pytest.mark.simulated
START = "import time\nfrom fate import digest, report, tick"


def environment(count=1):
    offline = {"USE_HUB_KERNELS": "0"}  # On a GPU, transformers would download compiled kernels.
    if IS_REAL:
        return {"CUDA_VISIBLE_DEVICES": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **offline}
    return {"SIMULATED_GPUS": str(count), **offline}


def options(count=1, **more):
    """For a submit. The check of the GPU before each job, which imports torch, has its own tests."""
    variables = {**environment(count), "JUPYTER_PREEMPT_CHECK_GPU": "0", **more}
    return f"--gpus {count} " + " ".join(f"--env '{n}={value}'" for n, value in variables.items())


def reported(output):
    """What `fate.report` printed last: a digest, and a rough number for each value."""
    return ast.literal_eval(result_in(output))


def plainly(*cells, env=None):
    """What these cells report when they run from top to bottom on the GPU, with nothing of ours."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [START]
        for cell in cells:
            if written := re.match(r"%%writefile (\S+)\n", cell):
                Path(folder, written[1]).write_text(cell[written.end() :])
            else:
                lines.append(cell.removeprefix("%%preempt_setup\n"))
        Path(folder, "plain.py").write_text("\n".join(lines))
        done = subprocess.run(
            [sys.executable, "plain.py"],
            cwd=folder,
            env={**os.environ, **(env or environment())},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    return reported(done.stdout)


def assert_same(got, plain, exactly=True):
    """A real GPU rounds otherwise than the kernel's CPU, so what has trained there is only close."""
    roughly = [pytest.approx(v, rel=2e-2, abs=1e-3) if type(v) is float else v for v in plain[1]]
    assert got[1] == roughly
    assert got[0] == plain[0] or (IS_REAL and not exactly), (got, plain)
