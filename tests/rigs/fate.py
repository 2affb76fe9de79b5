"""Lets a test choose the instant at which a job gets a real signal. Jobs import this as `fate`.

`FATE` has one entry for each attempt: `7` is SIGKILL at the attempt's seventh `tick()`, `7s` is the
same once the checkpoint in flight is saved, and `7n` is SIGTERM there. `7t` kills the job's file
tracer a moment later, and the job with it, as a scheduler does. A last entry of `...` repeats the one
before it. Outside a job, nothing happens.
"""

import hashlib
import os
import signal
import sys

_ticks_seen = 0  # No checkpoint has a library's global of such a name.


def _plan():
    entries = os.environ.get("FATE", "").split()
    attempt = int(os.environ.get("JUPYTER_PREEMPT_ATTEMPT", 0))
    if entries[-1:] == ["..."]:
        return entries[min(attempt, len(entries) - 1) - 1] if attempt else ""
    return entries[attempt - 1] if 0 < attempt <= len(entries) else ""


def tick():
    global _ticks_seen
    _ticks_seen += 1
    entry = _plan()
    if not entry or _ticks_seen != int(entry.rstrip("nst")):
        return
    if entry.endswith("s"):
        sys.modules["jupyter_preempt.runner.checkpointing.attempt"].current().writer.wait()
    if entry.endswith("t"):
        with open("/proc/self/status") as status:
            tracer = int(status.read().split("TracerPid:")[1].split()[0])
        assert tracer
        os.posix_spawnp(
            "sh", ["sh", "-c", f"sleep 0.00{_ticks_seen}; kill -9 {tracer}"], os.environ
        )
    else:
        os.kill(os.getpid(), signal.SIGTERM if entry.endswith("n") else signal.SIGKILL)


def digest(value):
    """Of nested containers of numbers, arrays and tensors."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        value = [digest(item) for item in value]
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def report(*values):
    """One line by which two runs are compared: bit for bit, and roughly."""

    def sums(value):
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, (list, tuple)):
            return [number for item in value for number in sums(item)]
        if hasattr(value, "abs"):
            return [float(value.detach().double().abs().sum())]
        return [value if isinstance(value, (int, float)) else str(value)]

    print("\nRESULT", repr((digest(values), sums(values))), flush=True)
