"""Makes an activity of each `multiprocessing.Process` that the job starts, and saves those objects.

Such a process is the job's if it runs the user's code, or if it is a library's worker that takes its
orders from a pipe, as those of vectorized environments do.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from typing import Any

from ..flow import frames
from ..state import temporary_state
from ..state.packing import Packer
from ..state.registry import REDUCERS, UnsaveableError, reduces, stored, type_name
from ..system.import_hooks import when_imported
from . import channels, child_main, ownership, pipes, tracked_code
from .activities import Activity, State, gate
from .child_main import ChildMain, Failure

_module: Any = importlib.import_module("multiprocessing.process")
_Process: Any = _module.BaseProcess
_start = _Process.start
_ACTIVITY = "_preempt_activity"
_WORK = {"_target", "_args", "_kwargs", "_name"}
_OF_THE_PROCESS = {*vars(_Process()), "_sentinel", "run", _ACTIVITY} - _WORK
_PATIENCE = 30.0  # Seconds for an answer. A spawned child has to import its libraries first.
channels.compare_by_type(_Process, *pipes.KINDS)


@stored("process.activity")
class _Child(Activity):
    """A child process. Its owner is the `Process`, and the objects that the two processes share."""

    def start_again(self) -> None:
        _reset(self.owner[0])
        self.start()

    def start(self) -> None:
        """Start the process."""
        process, shared = self.owner
        self._control, theirs = pipes.plain_pipe()
        self._unanswered = 0
        vars(process)["run"] = ChildMain(self.call, self.name, shared, theirs, self.saved)
        self.saved, self.state = None, State.WAITING
        try:
            _start(process)
        except BaseException:
            self.end()
            raise
        finally:
            theirs.close()
            del vars(process)["run"]
        vars(process)[_ACTIVITY] = self

    def _ask(self, request: str) -> Any:
        self._control.send(request)
        self._unanswered += 1
        while self._unanswered:
            if not self._control.poll(_PATIENCE):
                raise UnsaveableError(f"{self.name} does not answer", ready=lambda: True)
            answer = self._control.recv()
            self._unanswered -= 1
        if type(answer) is Failure:
            raise UnsaveableError(answer.reason, (lambda: True) if answer.passes else None)
        return answer

    def _has_ended(self) -> bool:
        process = self.owner[0]
        if process._closed or process.exitcode is not None:
            self.end()
        return self.state is State.DONE

    def halt_remotely(self, packs: bool) -> None:
        if self._has_ended():
            return
        try:
            answer = self._ask(child_main.PACK if packs else child_main.HALT)
        except (EOFError, OSError):
            raise UnsaveableError(f"{self.name} is ending", ready=self._has_ended) from None
        if packs:
            self.saved, unread = answer
            for number, data in unread.items():
                pipes.note_unread(self.owner[1][number], data)

    def release_remotely(self) -> None:
        self.saved = None
        for end in filter(pipes.is_an_end, self.owner[1]):
            pipes.note_unread(end, b"")
        with contextlib.suppress(OSError):
            self._control.send(child_main.RELEASE)

    def retire(self) -> None:
        super().retire()
        if not self._has_ended():
            self.owner[0].kill()
            self.owner[0].join()


def _work_of(process: Any) -> Any:
    if getattr(process.run, "__func__", None) is not _Process.run:
        return process.run
    return functools.partial(process._target or tuple, *process._args, **process._kwargs)


def _is_shared(value: Any) -> bool:
    """Whether a child that is given this object works on the same thing as its parent."""
    is_a_value = type(value).__module__ == "multiprocessing.sharedctypes"
    attributes = (
        temporary_state.children(value) if not isinstance(value, (list, tuple, dict)) else ()
    )
    is_in_the_heap = any(
        step == (True, "_wrapper") and type_name(part) == "multiprocessing.BufferWrapper"
        for step, part in attributes
    )
    return is_a_value or is_in_the_heap or isinstance(value, pipes.KINDS)


def _shared_with(call: Any) -> list[Any]:
    """The shared objects near a call's arguments, its closure, and the globals that it uses."""
    roots = [*(ownership.parts_of(call) or ())]
    roots += [part for root in roots for part in ownership.parts_of(root) or ()]
    roots += [part for root in roots for part in ownership.parts_of(root) or ()]
    roots += [home[name] for (_, name), home in ownership.globals_used_around(call).items()]
    found: dict[int, Any] = {}
    for root in roots:
        inside: list[Any] = []
        for path, value in temporary_state.reachable(root):
            if not any(path[: len(outer)] == outer for outer in inside) and _is_shared(value):
                inside.append(path)
                found[id(value)] = value
    return list(found.values())


def _start_watched(process: Any) -> None:
    """Takes the place of `Process.start`."""
    if os.getpid() != gate.pid or process._popen is not None or process._closed:
        return _start(process)
    call = _work_of(process)
    given = [*getattr(call, "args", ()), *getattr(call, "keywords", {}).values()]
    is_the_jobs = frames.unwrap(call) or (
        any(map(pipes.is_an_end, given)) and tracked_code.serves_a_pipe(call)
    )
    if not is_the_jobs or ownership.is_inside_a_tape():
        gate.given_to_others.update(
            {id(value): value for value in given if isinstance(value, pipes.KINDS)}
        )
        return _start(process)
    name = f"the process that runs `{ownership.name_of(call)}`"
    return _Child((process, _shared_with(call)), call, name).start()


class _Ended:
    """Stands for the `Popen` of a process that had ended at the checkpoint."""

    pid = sentinel = None

    def __init__(self, code: int) -> None:
        self.returncode = code

    def poll(self, *_: Any) -> int:
        return self.returncode

    wait = terminate = kill = close = poll


@reduces(_Process)
def _process(packer: Packer, process: Any) -> Any:
    activity = vars(process).get(_ACTIVITY)
    code = (
        0 if process._closed else process.exitcode if process._parent_pid == os.getpid() else None
    )
    is_running = process._popen is not None and code is None
    is_itself = process is _module.current_process()
    if not is_itself and (
        not gate.saves_processes or (is_running and (packer.packing.lenient or not activity))
    ):
        raise UnsaveableError(f"holds a {type_name(process)}, which does not outlive its process")
    attributes = {k: v for k, v in vars(process).items() if k not in _OF_THE_PROCESS}
    if is_itself:
        return _module.current_process, (), attributes
    return _blank, (type(process), process.daemon, code), attributes


@stored("process.blank")
def _blank(kind: type, is_a_daemon: bool, code: int | None) -> Any:
    process: Any = object.__new__(kind)
    _Process.__init__(process, daemon=is_a_daemon)
    if code is not None:
        process._popen = _Ended(code)
    return process


def _reset(process: Any) -> None:
    """Make a process startable, also if it is one that has been retired."""
    process._popen = None
    vars(process).pop(_ACTIVITY, None)
    vars(process).update(_target=None, _args=(), _kwargs={})


def _refuse_a_proxy(packer: Packer, proxy: Any) -> Any:
    raise UnsaveableError("holds an object of a `multiprocessing.Manager`, which ends with the job")


def _refuse_proxies() -> None:
    """Keep a manager's proxies from being saved as the address of a server that will be gone."""
    REDUCERS[importlib.import_module("multiprocessing.managers").BaseProxy] = _refuse_a_proxy


def install() -> None:
    """Watch the processes that are started from now on."""
    pipes.install()
    gate.saves_processes = True
    _Process.start = functools.wraps(_start)(lambda process: _start_watched(process))
    when_imported("multiprocessing.managers", _refuse_proxies)
