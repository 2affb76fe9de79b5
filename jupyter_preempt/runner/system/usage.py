"""Reports how much CPU, memory and GPU the job's processes use."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from ...formats.event_log import EventLog
from ...formats.events import GpuIdle, PeakUsage, Usage
from . import proc

_QUERY = ["--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
_IDLE_LOAD, _IDLE_FOR = 5, 60.0  # Percent, and seconds.


class Peaks:
    """Reports new peaks of usage and an idle GPU as events, so that a status reads no samples."""

    def __init__(self, events: EventLog, wants_gpu: bool) -> None:
        self._events = events
        self._wants_gpu = wants_gpu
        self._peaks: dict[str, float] = {}
        self._told: dict[str, float] = {}
        self._busy_at = 0.0
        self._idle = False
        self.gpu_load = 0.0  # In the latest sample, if the job has asked for a GPU.

    def add(self, values: dict[str, float], age: float) -> None:
        """Take one sample, made when the attempt was `age` seconds old."""
        self.gpu_load = values.get("gpu", 0.0) if self._wants_gpu else 0.0
        for name, value in values.items():
            self._peaks[name] = max(value, self._peaks.get(name, 0))
        if any(peak > 1.05 * self._told.get(name, -1) for name, peak in self._peaks.items()):
            self._tell()
        if not self._wants_gpu or values.get("gpu", _IDLE_LOAD) >= _IDLE_LOAD:
            self._busy_at = age
        if (idle := age - self._busy_at >= _IDLE_FOR) != self._idle:
            self._idle = idle
            self._events.emit(GpuIdle(idle=idle, seconds=age - self._busy_at, values=values))

    def conclude(self) -> None:
        """Report the final peaks, with the largest process's memory as the system recorded it."""
        largest = peak_memory(resource.RUSAGE_CHILDREN)
        self._peaks["memory"] = max(largest, self._peaks.get("memory", 0))
        self._tell()

    def _tell(self) -> None:
        self._told = dict(self._peaks)
        self._events.emit(PeakUsage(values=self._told))


def peak_memory(of: int = resource.RUSAGE_SELF) -> int:
    """The most bytes that this process, or with `RUSAGE_CHILDREN` its largest child, has held."""
    return resource.getrusage(of).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Load:
    """Measures the share of its cores that a job keeps busy, if each rank is as busy as this one."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._last = time.monotonic(), self._used()

    @staticmethod
    def _used() -> float:
        return max(time.process_time(), _cpu_seconds(os.getpid()))

    def since_last(self) -> float:
        """The mean share since the last call."""
        then, used_then = self._last
        now, used = self._last = time.monotonic(), self._used()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        return (used - used_then) * self._ranks / cores / max(now - then, 1e-3)


def follow(child: subprocess.Popen[bytes], path: Path, peaks: Peaks) -> None:
    """Sample the usage of `child` into `path`, in a thread: a sick GPU makes `nvidia-smi` hang."""
    if proc.stat(os.getpid()):
        threading.Thread(target=_report, args=(child, EventLog(path), peaks), daemon=True).start()


def _report(child: subprocess.Popen[bytes], events: EventLog, peaks: Peaks) -> None:
    began = before = time.monotonic()
    used = 0.0
    while True:
        time.sleep(min(30.0, max(1.0, (before - began) / 60)))
        if child.returncode is not None:
            return
        now = time.monotonic()
        total = _cpu_seconds(child.pid)
        values = {
            "cpu": round(max(0.0, total - used) / (now - before), 3),
            "memory": memory_of_family(child.pid),
            **gpus(),
        }
        events.emit(Usage(values=values))
        peaks.add(values, now - began)
        before, used = now, total


def _cpu_seconds(pid: int) -> float:
    """Of a process and its descendants."""
    return sum(stat.cpu_seconds for stat in map(proc.stat, proc.family(pid)) if stat)


def memory_of_family(pid: int) -> int:
    """The bytes that a process and its descendants hold. Pages that they share count once."""
    pids = list(proc.family(pid))
    if len(pids) == 1:
        return proc.resident_memory(pid)
    return sum(proc.proportional_memory(one) or proc.resident_memory(one) for one in pids)


def gpus() -> dict[str, float]:
    """The mean load in percent, and the memory in use, of the GPUs that the job may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not shutil.which("nvidia-smi"):
        return {}
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        said = subprocess.check_output(
            ["nvidia-smi", *_QUERY], text=True, timeout=20, stderr=subprocess.DEVNULL
        )
        rows = [line.split(", ") for line in said.splitlines()]
        # Where a control group hides the others, the numbers need not match.
        rows = [row for row in rows if set(row[:2]) & set((visible or "").split(","))] or rows
        if rows:
            return {
                "gpu": sum(float(row[2]) for row in rows) / len(rows),
                "gpu memory": sum(int(row[3]) for row in rows) << 20,
            }
    return {}
