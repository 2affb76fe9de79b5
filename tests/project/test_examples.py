import shutil
import subprocess
from pathlib import Path

import pytest
from rigs import parts, terminal
from rigs.jobs import command, folder_of
from rigs.notebooks import EXAMPLES, output_of
from rigs.waiting import until


def test_the_quickstart(folder):
    output = output_of("01_quickstart.ipynb", folder)
    assert "evicted on" in output
    assert "The same weights and losses: True" in output


@pytest.mark.confined
@pytest.mark.soak
def test_the_slurm_notebook(cluster, folder):
    output = output_of("02_slurm.ipynb", folder)
    assert "#SBATCH --partition=scavenger" in output and "evicted on" in output
    assert "The same weights: True" in output


@pytest.mark.confined
@pytest.mark.soak
def test_the_pod_notebook(cloud, folder):
    output = output_of("03_pod.ipynb", folder)
    assert "Accuracy: 100%" in output and "The newest is out/step-" in output
    assert (folder / "out/step-8").read_text() == "8\n"


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_fine_tune(folder):
    output = output_of("04_finetune.ipynb", folder)
    assert "The resume was exact, at step 8" in output and "evicted on" in output
    assert "The same weights: True" in output


@pytest.mark.soak
def test_the_mpi_program(folder, tmp_path):
    words = [
        parts.tool("mpiexec"),
        "-n",
        "2",
        str(Path(parts.tool("mpiexec")).with_name("python")),
        "train.py",
    ]
    (tmp_path / "plain").mkdir()
    for place in (folder, tmp_path / "plain"):
        shutil.copy(EXAMPLES.parent / "mpi/train.py", place)
    job = command(*words, watch=["step-*"])
    for attempt, notice in ((1, 10), (2, 0)):
        until(lambda n=attempt: len(job.status()["attempts"]) == n and "running" in job.state)
        until(lambda n=attempt: (folder_of(job).layout.work / f"step-{60 * n}").exists())
        terminal.preempt("evict", job.id, "--notice", notice)
    plain = subprocess.check_output(words, cwd=tmp_path / "plain", text=True)
    assert plain in terminal.succeeds(job).logs()
    assert job.logs().count("Rank 1 goes on from step") == 2


@pytest.mark.confined
@pytest.mark.soak
def test_the_kubernetes_notebook(kube, folder):
    output = output_of("05_kubernetes.ipynb", folder)
    assert "podFailurePolicy" in output and "A pod was deleted" in output
    assert "The resume was exact" in output and "The same weights: True" in output


@pytest.mark.confined
@pytest.mark.soak
def test_the_cloud_notebook(sky_cloud, folder):
    output = output_of("07_cloud.ipynb", folder)
    assert "recover_on_exit_codes" in output and "evicted on" in output
    assert "The same weights: True" in output and not sky_cloud.machines()


@pytest.mark.soak
def test_the_sweep_notebook(folder):
    output = output_of("06_sweep.ipynb", folder)
    assert "6 succeeded" in output and "very same numbers" not in output
    assert "The same weights: True" in output
