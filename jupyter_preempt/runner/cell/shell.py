"""As much of IPython's shell as `!command` and a few magics need, on a worker that has none."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...formats.errors import PreemptError

# These are about the notebook's display or its tools, and mean nothing in a job.
IGNORED = {
    "pinfo",
    "pinfo2",
    "matplotlib",
    "config",
    "load_ext",
    "reload_ext",
    "autoreload",
    "precision",
    "xmode",
}
SUPPORTED = {
    "time",
    "env",
    "set_env",
    "cd",
    "pwd",
    "sx",
    "pip",
    "ls",
    "mkdir",
    "rm",
    "cp",
    "mv",
    "cat",
}
_FIELD = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$([A-Za-z_][\w.]*)(?=(?:[^']*'[^']*')*[^']*$)")


def fields(command: str) -> list[str]:
    """The `{expression}` and `$name` parts of a command."""
    return [found[1] or found[2] for found in _FIELD.finditer(command) if found[1] or found[2]]


def _expand(command: str, frame: FrameType) -> str:
    def fill(found: re.Match[str]) -> str:
        if not (found[1] or found[2]):
            return found[0][0]
        return str(
            eval(f"f'''{{{found[1] or found[2]}}}'''", frame.f_globals, dict(frame.f_locals))
        )

    try:
        return _FIELD.sub(fill, command)
    except Exception:  # As in IPython: if any part is not Python's, all of it is the shell's.
        return command


class Lines(list):  # type: ignore[type-arg]
    """What `lines = !command` gives."""

    n = nlstr = property("\n".join)
    s = spstr = property(" ".join)

    def __reduce__(self) -> Any:
        return list, (list(self),)


class Shell:
    """What `get_ipython()` returns in a job. Its methods have IPython's names."""

    def __init__(self) -> None:
        self.on_kill: Callable[[], object] = lambda: None

    def get(self) -> Shell:
        return self

    def _run(self, command: str, frame: FrameType, **output: Any) -> str:
        sys.stdout.flush()
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        done = subprocess.run([shell, "-c", _expand(command, frame)], text=True, **output)
        if done.returncode not in range(128):
            self.on_kill()  # Its work is missing from this step, which must not be saved.
        frame.f_globals["_exit_code"] = done.returncode
        return done.stdout or ""

    def system(self, command: str) -> None:
        self._run(command, sys._getframe(1))

    def getoutput(self, command: str, frame: FrameType | None = None) -> Lines:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return Lines(self._run(command, frame or sys._getframe(1), **output).splitlines())

    def run_line_magic(self, name: str, line: str) -> Any:
        frame = sys._getframe(1)
        if name == "time":
            return _timed(line, frame)
        if name in ("env", "set_env"):
            key, value = [*re.split(r"=|\s+", _expand(line, frame).strip(), maxsplit=1), None][:2]
            if key and value is not None:
                os.environ[key.strip()] = value.strip()
            return os.environ.get(key or "") if value is None else None
        if name == "cd":
            folder = _expand(line, frame).removeprefix("-q").strip().strip("'\"")
            return os.chdir(os.path.expanduser(folder or "~"))
        if name == "pwd":
            return os.getcwd()
        if name == "sx":
            return self.getoutput(line, frame)
        if name in SUPPORTED:
            self._run(f"{f'{sys.executable!r} -m ' if name == 'pip' else ''}{name} {line}", frame)
        elif name not in IGNORED:
            raise PreemptError(f"%{name} cannot run in a job. Write it as plain Python.")
        return None


def _timed(line: str, frame: FrameType) -> Any:
    began = time.monotonic()
    try:
        code = compile(line, "<timed>", "eval")
    except SyntaxError:
        code = compile(line, "<timed>", "exec")
    result = eval(code, frame.f_globals, frame.f_locals)
    print(f"Wall time: {time.monotonic() - began:.3g} s")
    return result
