"""A state that is too much for the notice or the disk is named at the start."""

import json
import shutil
from types import SimpleNamespace

import pytest
from rigs import terminal
from rigs.jobs import queue

from jupyter_preempt.runner.checkpointing.forecast import Forecast

SLOW_DISK = """
import os, time
real = os.fsync
def fsync(file):
    time.sleep(1.5 * (os.fstat(file).st_size > 1 << 20)); real(file)
os.fsync = fsync
"""
CELL = """
import numpy, time
state = numpy.random.default_rng(0).random({size} << 17)
for step in range(60):
    state[: {changing}] += 1; time.sleep(0.05)
del state
result = step
"""


@pytest.mark.parametrize(("changing", "is_told"), [(None, True), (0, False)])
def test_only_what_changes_counts_against_the_notice(cells, site_packages, changing, is_told):
    (site_packages / "slow_pieces.py").write_text(SLOW_DISK)
    job = cells.bundle("import slow_pieces" + CELL.format(size=4, changing=changing), every="1h")
    settings = job.run.parent / "run.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "notice": 1.2}))
    job.finish()
    assert ["an eviction here gives 1 s of notice" in text for text in job.warnings] == [
        True
    ] * is_told


def test_a_small_state_before_the_training_says_nothing_about_it(tmp_path, monkeypatch):
    megabyte, warnings = 1 << 20, []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=80 * megabyte))
    settings = SimpleNamespace(ranks=1, nodes=1, keep=3, notice=5)
    forecast = Forecast(settings, tmp_path, warnings.append)
    for _ in range(3):
        forecast.after_a_write(20_000, 0.02)
    forecast.before_a_write(36 * megabyte, lambda: 3)
    assert forecast.after_a_write(36 * megabyte, 0.3) and not warnings
    forecast.before_a_write(36 * megabyte, lambda: 3)
    (warning,) = warnings
    assert "Each checkpoint adds 36.0 MB" in warning and "Only 2 can be kept" in warning


@pytest.mark.confined
def test_a_disk_that_cannot_hold_them_all(small_disk, monkeypatch):
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(small_disk / "home"))
    job = terminal.succeeds(queue(CELL.format(size=13, changing=None), every="1h"))
    (warning,) = job.status()["warnings"]
    assert "Each checkpoint adds 13.0 MB" in warning and "Only 2 can be kept" in warning
