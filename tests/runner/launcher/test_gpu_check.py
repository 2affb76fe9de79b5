"""The check before a job that asked for GPUs starts. torch is a stand-in."""

import json
import os
import subprocess

import pytest
from rigs.torches import add_models, add_torch
from rigs.wheels import add_wheel, install


@pytest.fixture
def attempt(cells, tmp_path, monkeypatch):
    """Runs one more attempt of a job that uses torch only through a library, and never finishes."""
    packages, wheels = tmp_path / "site-packages", tmp_path / "wheels"
    install(add_models(wheels), packages)
    install(add_wheel(wheels, "plain", "1.0", "", ['torch; extra == "torch"']), packages)
    monkeypatch.syspath_prepend(packages)
    jobs = {}

    def run(gpu, cuda="13.0", library="models", **env):
        if library not in jobs:
            install(add_torch(wheels, "2.13.0", cuda), packages)
            jobs[library] = cells.bundle(f"import {library}\nprint('BEGUN')\nresult = 1 / 0")
        folder = os.path.dirname(jobs[library].command[1])
        with open(f"{folder}/run.json", "w") as settings:
            json.dump({"format": 1, "gpus": 1}, settings)
        env.update(PYTHONPATH=f"{packages}:{os.environ['PYTHONPATH']}", STAND_IN_GPU=gpu)
        done = subprocess.run(
            jobs[library].command, env={**os.environ, **env}, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    ("gpu", "cuda", "cause", "fix"),
    [
        ("8.0 13.0", None, "is a CPU build", "Give the job a GPU build"),
        ("8.0 12.4", "13.0", "driver here is too old", "--torch-build cu126"),
        ("7.0 13.0", "13.0", "(sm_70) is too old for torch", "--torch-build cu126"),
        ("12.0 13.0", "12.6", "(sm_120) is too new for torch", "--torch-build cu130"),
        ("", "13.0", "No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_cause_gets_its_own_fix(attempt, gpu, cuda, cause, fix):
    said = attempt(gpu, cuda)
    assert cause in said and fix in said and "through another library" in said
    assert "BEGUN" not in said and "Traceback" not in said


def test_a_faulty_card_stops_the_job_and_a_full_one_does_not(attempt):
    said = attempt("8.0 13.0", STAND_IN_FAULT="CUDA error: uncorrectable ECC error encountered")
    assert "cannot compute on the Stand-in here: CUDA error: uncorrectable ECC" in said
    assert "BEGUN" in attempt("8.0 13.0", STAND_IN_FAULT="CUDA error: out of memory")


def test_a_job_that_does_not_compute_with_torch_is_let_through(attempt):
    assert "BEGUN" in attempt("", None, library="plain")
    assert "BEGUN" in attempt("", None, JUPYTER_PREEMPT_CHECK_GPU="0")


def test_a_pass_is_remembered_until_the_card_or_torch_changes(attempt, tmp_path):
    log = tmp_path / "imports"

    def imports_after(gpu, **env):
        attempt(gpu, STAND_IN_IMPORTS=str(log), **env)
        return len(log.read_text().split())

    assert [imports_after(gpu) for gpu in ("", "", "8.0 13.0", "8.0 13.0")] == [1, 2, 3, 3]
    assert imports_after("8.0 13.0", CUDA_VISIBLE_DEVICES="5") == 4
    install(add_torch(tmp_path / "wheels", "2.13.0", None), tmp_path / "site-packages")
    assert "is a CPU build" in attempt("8.0 13.0", PYTHONDONTWRITEBYTECODE="1")
