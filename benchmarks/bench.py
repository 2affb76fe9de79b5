"""What the benchmarks share: a place of their own, and how a figure is printed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jupyter_preempt import Job
from jupyter_preempt.store.jobs import Store

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS))  # For the real kernel and cluster.


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        root = Path(name)
        for variable in ("JUPYTER_PREEMPT_HOME", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
            os.environ[variable] = str(root / variable.lower())
        (root / "notebooks").mkdir()
        os.chdir(root / "notebooks")
        try:
            yield root
        finally:
            shutil.rmtree(root / "jupyter_preempt_home" / "active", ignore_errors=True)


def events(job: Job, kind: str, attempt: int = 1) -> list[dict[str, Any]]:
    lines = Store().folder(job.id).layout.events(attempt).read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def report(what: str, ours: str, baseline: str, goal: str, met: bool) -> None:
    print(f"{what}: {ours}; baseline: {baseline}; goal: {goal}, {'met' if met else 'MISSED'}")
