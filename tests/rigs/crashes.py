"""A job's whole life, from submit to `rm`, in which one process of ours is killed at a chosen point."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from rigs.jobs import folder_of, record_of, shut_the_laptop
from rigs.lab import write_notebook
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.api.lifecycle import removal
from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.pieces import DamagedError
from jupyter_preempt.store.jobs import Store

# It is evicted with notice and then without, so that leaving and resuming have their points too.
_CELL = """
import fcntl, os, random, signal, sys, time
random.seed(1); draws = []
for step in range(9):
    if not hasattr(sys, "alone"):
        sys.alone = os.open("{shared}/alone", os.O_RDWR | os.O_CREAT)
        try: fcntl.flock(sys.alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError: os.mkdir("{shared}/twice")
    draws.append(random.random()); print(step, file=open("steps.txt", "a"), flush=True); time.sleep(0.03)
    if (os.environ["JUPYTER_PREEMPT_ATTEMPT"], step) in (("1", 3), ("2", 7)):
        os.kill(os.getpid(), signal.SIGTERM if step == 3 else signal.SIGKILL)
"""


class Crashes:
    def __init__(self, tmp_path, monkeypatch):
        self._folder = tmp_path / "site-packages"
        (self._folder / "points").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("crashing.py"), self._folder / "sitecustomize.py")
        shutil.copy(Path(__file__).with_name("fate.py"), self._folder)
        monkeypatch.setenv("PYTHONPATH", str(self._folder))
        write_notebook("job.ipynb", _CELL.format(shared=self._folder))
        self.plan()

    def plan(self, **plan):
        (self._folder / "crashed").unlink(missing_ok=True)
        (self._folder / "plan.json").write_text(json.dumps({"skip": 0, **plan}))

    @property
    def has_crashed(self):
        return (self._folder / "crashed").is_symlink()

    def points(self):
        """Those of a life in which nothing crashes."""
        self.live()
        return sorted(map(os.readlink, (self._folder / "points").iterdir()))

    def live(self, **plan):
        self.plan(**plan)
        try:
            self._live()
        except Exception as error:
            raise AssertionError(f"{plan}: {error}") from error
        finally:
            shut_the_laptop()

    def clear(self):
        """After a life that went wrong."""
        self.plan(point=None)
        for job_id in Store().ids():
            removal.remove(Store(), job_id, force=True)
        shutil.rmtree(self._folder / "twice", ignore_errors=True)
        Path("steps.txt").unlink(missing_ok=True)

    def _live(self):
        store = Store()
        self._command("submit", "--every", "2", "job.ipynb", unless=store.ids)
        assert len(store.ids()) == 1, "the job is lost or doubled"
        job = preempt.job(store.ids()[0])
        self._follow(job)
        assert job.state == "succeeded", f"{job.status()}\n{job.logs()}"
        assert not (self._folder / "twice").exists(), "it ran twice at once"
        self._command("pull", job.id, "draws")
        generator = random.Random(1)
        assert job.pull("draws")["draws"] == [generator.random() for _ in range(9)]
        assert Path("steps.txt").read_text().split() == list("012345678")
        Path("steps.txt").unlink()
        self._command("rm", job.id, unless=lambda: not store.ids())

    def _command(self, *words, unless=lambda: False):
        """A user whose command was killed gives it again, unless it has done its work."""
        for _ in range(2):
            command = [sys.executable, "-m", "jupyter_preempt", *words]
            done = subprocess.run(command, capture_output=True, text=True, timeout=200)
            if done.returncode != -signal.SIGKILL or unless():
                break
        assert done.returncode in (0, -signal.SIGKILL), done.stderr

    def _follow(self, job):
        """Once a checkpoint has been safe, no attempt that starts later may start before it."""
        safe_since, checkpoints = {}, folder_of(job).checkpoints

        def ended():
            for name in checkpoints.names():
                with contextlib.suppress(DamagedError):
                    safe_since.setdefault(checkpoints.verified(name).step, time.time())
            return not record_of(job).active

        until(ended, 120, lambda: f"{job.status()}\n{job.logs()}")
        for attempt in filter(lambda a: a.running_since, read_attempts(folder_of(job).layout)):
            safe = [step for step, since in safe_since.items() if since < attempt.started]
            assert (attempt.resumed_at or 0) >= max(safe, default=0), "a safe checkpoint is lost"
