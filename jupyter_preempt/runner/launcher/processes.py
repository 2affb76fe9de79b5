"""Starts the job's process, in its container if it has one, signals it, and counts OOM kills."""

from __future__ import annotations

import ast
import contextlib
import csv
import ctypes
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...formats.bundle import Bundle
from ...formats.errors import PreemptError
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import ATTEMPT, BUNDLE, RUN, SCRATCH, STAGE, TRACER
from ...formats.secrets import Secrets
from ..remote.programs import module_arguments, source_of
from ..system import proc
from ..workdir.working_folder import Workdir

# The script is sourced, so that its modules and its venv hold. It may end with `exit 0`.
_AFTER_SCRIPT = """job=("$@"); set --; folder=$PWD
trap '[ $? = 0 ] && cd "$folder" && exec "${job[@]}"' EXIT
source "$0"
"""
_LEFTOVERS_GRACE = 2.0
_SHELLS = ("bash", "sh", "dash", "zsh")
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class ProcessStarter:
    """Starts programs the way that the job's own is: in its image, after its project's script."""

    def __init__(
        self,
        bundle: Bundle,
        layout: RunLayout,
        settings: RunSettings,
        number: int,
        workdir: Workdir,
        stage: Path | None,
    ) -> None:
        manifest = self._manifest = bundle.manifest()
        self._bundle = bundle
        self._layout = layout
        self._settings = settings
        self._number = number
        self._secrets = Secrets.from_environment(settings.secrets)
        self._workdir = Workdir.of(layout, manifest, settings, None)
        self._cwd = workdir.cwd if manifest.command else layout.root
        swept = settings.swept if manifest.command else {}
        self._swept = {name: str(ast.literal_eval(text)) for name, text in swept.items()}
        self.env = self._environment(workdir, stage)
        self.tracked = manifest.tracked
        visible = [layout.root, bundle.folder, stage or "", *workdir.inputs.values()]
        visible += [] if settings.away else [manifest.workdir["origin"]]
        self._prefix = _container(settings, self._cwd, visible) if settings.image else []
        self._python = (settings.image_python or "python3") if settings.image else sys.executable
        self.why_untraced = ""  # If that is known before the job's process starts.
        self._tracer = self._tracer_command() if manifest.command else []
        self._script = ["bash", "-c", _AFTER_SCRIPT, manifest.prepare] if manifest.prepare else []

    def _tracer_command(self) -> list[str]:
        """What puts a command under the file tracer. A cell's process does that itself."""
        if self.tracked and not self._manifest.prepare:
            return []
        if self._prefix:
            ask = [self._python, "-c", "import sys; sys.exit(sys.version_info < (3, 9))"]
            if subprocess.run([*self._prefix, *ask], capture_output=True, env=self.env).returncode:
                self.why_untraced = "its image has no Python 3.9 or newer"
                return []
        runtime = str(self._bundle.runtime)
        return [self._python, "-I", *module_arguments(runtime, "runner.launcher.traced_command")]

    def _environment(self, workdir: Workdir, stage: Path | None) -> dict[str, str]:
        scratch = self._layout.attempt(self._number) / "scratch"
        scratch.mkdir(exist_ok=True)
        given = {
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # The order of sets of text.
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "MPLBACKEND": "module://jupyter_preempt.runner.cell.matplotlib_backend",
            **self._manifest.env,
            **self._settings.env,
            **self._swept,
            "ARTIFACTS_DIR": str(workdir.artifacts),
            "PERSISTENT_ARTIFACTS_DIR": str(self._workdir.artifacts),
            BUNDLE: str(self._bundle.folder),
            RUN: str(self._layout.root),
            ATTEMPT: str(self._number),
            SCRATCH: str(scratch),
            STAGE: str(stage) if stage else None,
            TRACER: None,
        }
        env = {
            name: self._secrets.reveal(value) for name, value in given.items() if value is not None
        }
        if self._settings.isolated and "PYTHONPATH" not in {
            **self._manifest.env,
            **self._settings.env,
        }:
            env.pop("PYTHONPATH", None)
        if self._settings.bin:
            env["PATH"] = os.pathsep.join([self._settings.bin, env.get("PATH", os.defpath)])
        if self._manifest.command:
            paths = [env.get("PYTHONPATH"), str(self._bundle.runtime)]
            env.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PWD=str(workdir.cwd))
        return env

    def start_job(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        command = [
            re.sub(r"\{(\w+)\}", lambda field: self._swept.get(field[1], field[0]), word)
            if not is_script_of_a_shell(self._manifest.command or [], place)
            else word
            for place, word in enumerate(map(self._secrets.reveal, self._manifest.command or ()))
        ]
        if self.tracked:
            python = command[: self._manifest.script] or [self._python]
            start = source_of("runner.launcher.start_job")
            command = [*python, "-c", start, str(self._bundle.runtime), *command]
        return self._start([*self._tracer, *self._script, *command], variables)

    def _start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*self._prefix, *command],
            cwd=self._cwd,
            env={**self.env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=_die_with_parent,
        )

    @property
    def interpreter(self) -> list[str]:
        """The job's Python. For a command that names none, it is the one on the PATH."""
        if not (command := self._manifest.command):
            return [self._python]
        is_python = re.fullmatch(r"python[\d.]*", os.path.basename(command[0]))
        return command[:1] if is_python else ["env", "python3"]

    def run_module(self, module: str, arguments: list[str]) -> str:
        """Run a module of the runner in the job's Python. Returns all that it prints."""
        command = [
            *(self._tracer if self._script else ()),
            *self._script,
            *self.interpreter,
            *module_arguments(str(self._bundle.runtime), module),
            *arguments,
        ]
        return self._start(command, {}).communicate()[0].decode(errors="replace")


def is_script_of_a_shell(command: list[str], place: int) -> bool:
    """Whether this word of a command is the text after a shell's `-c`.

    A swept value is not written into one, where it would become code. It has `$NAME`.
    """
    option = command[place - 1] if place else ""
    return os.path.basename(command[0]) in _SHELLS and bool(re.fullmatch(r"-\w*c", option))


def _container(settings: RunSettings, cwd: Path, visible: Iterable[object]) -> list[str]:
    program = shutil.which("apptainer") or shutil.which("singularity")
    if not program:
        raise PreemptError(
            "--image needs `apptainer`, which this node does not have on its PATH. Load its module "
            "in the profile's `setup`"
        )
    words = [program, "--quiet", "exec", *(["--nv"] if settings.gpus else []), "--pwd", str(cwd)]
    for path in sorted({str(path) for path in visible if os.path.exists(str(path))}):
        mount = io.StringIO()
        csv.writer(mount, lineterminator="").writerow(["type=bind", f"src={path}", f"dst={path}"])
        words += ["--mount", mount.getvalue()]
    return [*words, str(settings.image)]


def _die_with_parent() -> None:
    if _prctl:
        _prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def give_notice(pid: int) -> None:
    """Send SIGTERM to a process. A shell does not pass it on, so its children get it too."""
    for target in list(_through_shells(pid)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(target, signal.SIGTERM)


def _through_shells(pid: int) -> Iterator[int]:
    yield pid
    if os.path.basename(proc.executable(pid)) in _SHELLS:
        for child in proc.children(pid):
            yield from _through_shells(child)


def end_leftovers() -> None:
    """End the rest of this process's group, which would hold memory and GPUs from the next attempt.

    SIGTERM alone misses one that ignores it, or that hangs in a lock which it was forked with.
    """
    os.killpg(0, signal.SIGTERM)
    deadline = time.monotonic() + _LEFTOVERS_GRACE
    while list(_rest_of_group()) and time.monotonic() < deadline:
        time.sleep(0.02)
    kill_leftovers()


def kill_leftovers() -> None:
    """The same at once, and with no signal to this process."""
    for pid in _rest_of_group():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def _rest_of_group() -> Iterator[int]:
    own = os.getpid()
    for process in proc.all_processes():
        if process.group == own and process.pid != own and not process.is_zombie:
            yield process.pid


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of this control group the kernel has killed for lack of memory."""
    for group in proc.memory_control_groups(root):
        for name in ("memory.events", "memory.oom_control"):  # Version 2, and version 1.
            with contextlib.suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)", (group / name).read_text(), re.M):
                    return int(found[1])
    return 0
