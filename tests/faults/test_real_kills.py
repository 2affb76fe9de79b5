"""Jobs under real signals, mixed with what else can go wrong on their backend."""

import contextlib
import math
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest
from rigs import terminal
from rigs.jobs import folder_of, on_backends, queue, record_of, shut_the_laptop
from rigs.seed import SEED
from rigs.waiting import until

from jupyter_preempt.formats.attempt_report import AttemptReport
from jupyter_preempt.formats.bundle import checkpoints_in
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.formats.run_variables import RUN

AT_ONCE, KILLS_EACH = 3, 28
CELL = """
import hashlib, os, random, time
random.seed(3); state, count = b"", 0
while count < 20 or count % 5 or not os.path.exists(os.environ["JUPYTER_PREEMPT_RUN"] + "/gate"):
    state = hashlib.sha256(state[:32] + random.randbytes(8)).digest() * 4000; count += 1
    print(count, file=open("steps.txt", "a"), flush=True); time.sleep(0.1)
"""


def uninterrupted(count):
    plain = CELL.replace("time.sleep(0.1)", "").replace("print(count,", "(count,) #")
    exec(plain.replace(plain.splitlines()[3], f"while count < {count}:"), space := {})
    return space["state"]


def attempt_of(job):
    """The attempt monitor and the job's process, in whatever namespace."""
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error, AttributeError):
            run = process.info["name"].startswith("python") and process.environ().get(RUN)
            if run and run.endswith(job.id) and "job.py" in " ".join(process.parent().cmdline()):
                return process.parent(), process
    return None


class Storm:
    def __init__(self, backend, rig, disk):
        self.chance, self.counts = random.Random(f"{SEED} {backend}"), Counter()
        self._backend, self._rig, self._disk = backend, rig, disk
        self._struck, self._was_full = set(), -math.inf

    def folder_of(self, job):
        if self._backend == "ssh":
            folders = [pod.job_folder(job) for pod in self._rig.pods if pod.running]
            return next((f for f in reversed(folders) if f.exists()), folder_of(job).path)
        return self._rig.job_folder(job) if self._backend == "kubernetes" else folder_of(job).path

    def kill(self, job):
        """As its attempt starts, or after some steps. False if it is not time yet."""
        layout = RunLayout(self.folder_of(job))
        number = max(layout.attempt_numbers(), default=0)
        if (layout, number) in self._struck or not number:
            return False
        attempt = AttemptReport(number).update(layout)
        steps = random.Random(f"{SEED} {job.name} {number}").randint(-2, 8)
        if (attempt.step or 0) - (attempt.resumed_at or 0) < steps or not (
            found := attempt_of(job)
        ):
            return False
        monitor, process = found
        self._struck.add((layout, number))
        self.counts["resumes"] += bool(attempt.resumed_at)
        how = self.chance.choices(["job", "both", "notice", "machine"], [8, 5, 5, 1])[0]
        with contextlib.suppress(psutil.NoSuchProcess):
            if how == "machine" and self._backend != "local":
                self._take_the_machine(job)
            elif how == "notice":
                monitor.terminate()
            else:
                for victim in [process] if how == "job" else [monitor, process]:
                    victim.suspend()
                for victim in [process] if how == "job" else [process, monitor]:
                    victim.send_signal(signal.SIGKILL)
            self.counts["kills"] += 1
            self.counts[how] += 1
        return True

    def _take_the_machine(self, job):
        if self._backend == "slurm":
            self._rig.take_all_nodes(1)
        elif self._backend == "ssh":
            for pod in [
                pod for pod in self._rig.pods if pod.running and pod.job_folder(job).exists()
            ]:
                pod.destroy()
        else:
            for pod in self._rig.pods(job):
                self._rig.evict(pod)

    def mishap(self, job):
        kinds = [
            "supervisor",
            "flipped byte",
            "cut link" if self._backend == "ssh" else "flipped byte",
        ]
        kind = self.chance.choice(kinds + ["full disk"] * bool(self._disk))
        if kind == "supervisor":
            shut_the_laptop()
        elif kind == "cut link":
            for pod in self._rig.pods:
                pod.proxy.cut()
        elif kind == "full disk":
            with contextlib.suppress(OSError), open(self._disk / "filler", "wb", 0) as filler:
                while filler.write(bytes(1 << 16)):
                    pass
            time.sleep(self.chance.uniform(0.2, 1.5))
            (self._disk / "filler").unlink()
            self._was_full = time.monotonic()
        elif not self._flip(self.chance.choice([self.folder_of(job), folder_of(job).path])):
            return
        self.counts[kind] += 1

    def _flip(self, folder):
        """In one of the newest files of the checkpoints, unless that would leave none whole."""
        with contextlib.suppress(OSError, ValueError):
            files = [p for p in (folder / "checkpoints").rglob("[0-9a-f]*") if p.is_file()]
            path = self.chance.choice(sorted(files, key=os.path.getmtime)[-3:] or [folder])
            whole = checkpoints_in(folder).whole(warn=lambda text: None)
            if all(path.name in {f"{name}.json", *found.digests()} for name, found in whole):
                return False
            with open(path, "r+b") as file:
                file.seek(place := self.chance.randrange(path.stat().st_size))
                byte = file.read(1)[0]
                file.seek(place)
                return file.write(bytes([byte ^ 1]))
        return False

    def finish(self, job):
        found = terminal.succeeds(job).pull("state", "count")
        assert found["state"] == uninterrupted(found["count"])
        with open("steps.txt") as steps:
            assert list(map(int, steps)) == list(range(1, found["count"] + 1))
        os.remove("steps.txt")
        terminal.preempt("rm", job.id)
        self.counts["jobs"] += 1

    def run(self, kills, at_once):
        left, options = {}, {"partition": "scavenger"} if self._backend == "slurm" else {}
        deadline = time.monotonic() + 200
        while left or self.counts["kills"] < kills:
            if len(left) < at_once and self.counts["kills"] + sum(left.values()) < kills:
                job = queue(CELL, name=f"job {self.chance.random()}", every=4, **options)
                left[job] = min(KILLS_EACH, kills)
            for job in list(left):
                if job.state == "failed" and time.monotonic() - self._was_full < 30:
                    job.resume()  # It could not start, or its own code could not write.
                    self.counts["resumed by hand"] += 1
                active = record_of(job).active
                assert (active or not left[job]) and time.monotonic() < deadline, (
                    f"{job.status()}\n{job.logs()[-2000:]}"
                )
                if not active:
                    self.finish(job)
                    del left[job]
                elif not left[job]:
                    with contextlib.suppress(OSError):
                        (self.folder_of(job) / "gate").touch()
                elif self.kill(job):
                    left[job], deadline = left[job] - 1, time.monotonic() + 200
                    if self.chance.random() < 0.3:
                        self.mishap(job)
            time.sleep(0.3)
        print(self._backend, dict(self.counts))
        assert self.counts["resumes"] >= kills // 5


def test_a_few():
    Storm("local", None, None).run(kills=4, at_once=1)


@pytest.mark.soak
@pytest.mark.confined
@pytest.mark.timeout(3000)
@on_backends("local", "slurm", "ssh", "kubernetes")
def test_280_on_each_backend(backend, request, monkeypatch):
    name = {"local": "small_disk", "slurm": "cluster", "ssh": "cloud", "kubernetes": "kube"}[
        backend
    ]
    rig = request.getfixturevalue(name)
    if backend == "local":
        monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(rig / "home"))
    Storm(backend, rig, rig if backend == "local" else None).run(280, AT_ONCE)
    if backend == "ssh":
        until(lambda: set(rig.released) == set(rig.pods))
