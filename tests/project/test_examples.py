import pytest
from rigs.notebooks import output_of


def test_the_quickstart(folder):
    output = output_of("01_quickstart.ipynb", folder)
    assert "evicted on" in output
    assert "The same weights and losses: True" in output


@pytest.mark.confined
def test_the_slurm_notebook(cluster, folder):
    output = output_of("02_slurm.ipynb", folder)
    assert "#SBATCH --partition=scavenger" in output and "evicted on" in output
    assert "The same weights: True" in output


@pytest.mark.confined
def test_the_pod_notebook(cloud, folder):
    output = output_of("03_pod.ipynb", folder)
    assert "Accuracy: 100%" in output and "The newest is out/step-" in output
    assert (folder / "out/step-8").read_text() == "8\n"
