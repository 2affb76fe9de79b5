"""Copied to `sitecustomize.py`, it has every Python process of a test obey the plan beside it.

A point is a write, a rename or an outside call, named by the lines of ours that lead to it. Each one
that is reached is noted in `points/`. The plan's `point` gets a SIGKILL, once in all processes.
"""

import hashlib
import importlib.machinery
import json
import os
import signal
import sys
import threading
import zipimport

_HERE = os.path.dirname(__file__)
_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.link", "os.symlink", "os.truncate"}
_CALLS = {"subprocess.Popen", "os.killpg", "os.kill", "socket.connect"}
# What is taken out to show that the checks can fail, as text to replace in a module of `formats`.
_SAFEGUARDS = {
    "the atomic rename": (
        "atomic_files",
        {
            'path.with_name(f".{os.urandom(16).hex()}.tmp")': "path",
            "os.O_EXCL": "os.O_TRUNC",
        },
    ),
    "the attempt fence": (
        "run_layout",
        {"return number + 1 in self.attempt_numbers()": "return False"},
    ),
}
_busy = threading.local()


def _reach(what):
    if getattr(_busy, "now", False):
        return
    frame, lines = sys._getframe(2), []
    while frame and len(lines) < 3:
        name = frame.f_code.co_filename
        if "importlib._bootstrap" in name and not lines:
            return
        if "/jupyter_preempt/" in name:
            lines.append(f"{name.rpartition('/jupyter_preempt/')[2]}:{frame.f_lineno}")
        frame = frame.f_back
    point, _busy.now = " < ".join([what, *lines]), True
    try:
        # A link is made whole or not at all, and by one process only.
        if lines and _plan.get("point") == point:
            _plan["skip"] -= 1
            if _plan["skip"] < 0:
                os.symlink(point, f"{_HERE}/crashed")
                os.kill(os.getpid(), signal.SIGKILL)
        elif lines and "point" not in _plan:
            os.symlink(point, f"{_HERE}/points/{hashlib.sha256(point.encode()).hexdigest()}")
    except OSError:
        pass
    finally:
        _busy.now = False


def _audit(event, arguments):
    if event in _CHANGES or event in _CALLS:
        _reach(event)
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _reach("open")


def _watched(name):
    real = getattr(os, name)

    def call(*arguments):
        _reach(f"os.{name}")
        return real(*arguments)

    setattr(os, name, call)


def _take_out(module, replacements):
    """Both here and in a job, which imports the runner from its archive."""
    for kind in (importlib.machinery.SourceFileLoader, zipimport.zipimporter):

        def get_code(loader, name, real=kind.get_code):
            if name != f"jupyter_preempt.formats.{module}":
                return real(loader, name)
            source = loader.get_source(name)
            for old, new in replacements.items():
                assert source.count(old) == 1
                source = source.replace(old, new)
            return compile(source, loader.get_filename(name), "exec")

        kind.get_code = get_code


if __name__ == "sitecustomize":
    with open(f"{_HERE}/plan.json") as file:
        _plan = json.load(file)
    if _plan.get("without"):
        _take_out(*_SAFEGUARDS[_plan["without"]])
    _watched("write")
    _watched("fsync")
    sys.addaudithook(_audit)
