import pytest
from rigs import terminal
from rigs.jobs import configure, on_backends

import jupyter_preempt as preempt

WORKS = "A job ran, saved, was evicted, resumed and had its results downloaded"


@on_backends("local", "slurm")
def test_a_real_job_takes_the_whole_path_and_leaves_nothing(backend):
    assert WORKS in terminal.preempt("doctor", backend)
    assert not preempt.jobs()


def test_what_is_broken_is_named(laptop):
    configure("[profiles.local]", 'setup = ["modul load cuda"]')
    said = terminal.preempt("doctor", "local", status=1)
    assert "did not start" in said and "modul: command not found" in said
    assert not preempt.jobs()


@pytest.mark.confined
@pytest.mark.soak
def test_it_spends_only_when_told_to(cloud):
    assert "costs money" in terminal.preempt("doctor", "--spend", status=1)  # Slurm is not set up.
    assert "costs money" in terminal.preempt("doctor", "pod")
    assert not cloud.pods
    assert WORKS in terminal.preempt("doctor", "pod", "--spend")
    assert cloud.pods and set(cloud.released) == set(cloud.pods)
