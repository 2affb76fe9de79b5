"""Starts a tracer for this process, where the machine allows one."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable

from ...formats.run_variables import TRACE, TRACER
from ..system import tracer_requests
from . import ptrace, syscalls
from .ptrace import Afterwards, Call, UnseenError
from .run import Run

_PR_SET_NAME, _PR_SET_PTRACER = 15, 0x59616D61
_REFUSED = "this machine does not allow ptrace and seccomp"


def start_tracer(run: Run) -> str:
    """Put this process, which must have one thread, under a tracer. Returns why not, if it is not."""
    if os.environ.get(TRACE) == "0":
        return f"{TRACE} is 0"
    if run.layout.untraced.exists():
        return run.layout.untraced.read_text()
    if sys.platform != "linux" or syscalls.ARCHITECTURE is None:
        return "it needs Linux on x86-64 or ARM64"
    if tracer_requests.ask(tracer_requests.PING):
        return "" if TRACER in os.environ else "it was started from inside another job"
    name, pid = os.urandom(4).hex(), os.getpid()
    answers, answer = os.pipe()
    permits, permit = os.pipe()
    # It is not this process's child, since a program may wait until all its children have ended.
    parent = _fork(lambda: _fork(lambda: _be_the_tracer(run, name, pid, answer, permits)))
    os.waitpid(parent, 0)
    os.close(answer)
    os.close(permits)
    with open(answers, "rb") as lines, open(permit, "wb", buffering=0) as to_the_tracer:
        if tracer := lines.readline():
            _prctl(_PR_SET_PTRACER, ctypes.c_long(int(tracer)))  # Or Yama allows only an ancestor.
            to_the_tracer.write(b"\n")
        if not lines.readline():
            return _REFUSED
    plan = run.workdir.plan
    # Only then can a name be missing, or lead through a link and out of it again by `..`.
    syscalls.install_filter(every_look_up=bool(plan["partial"] or run.workdir.inputs))
    os.environ[TRACER] = name
    return ""


def _fork(work: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _prctl(option: int, value: object) -> None:
    ctypes.CDLL(None).prctl(option, value, *[ctypes.c_long(0)] * 3)


def _be_the_tracer(run: Run, name: str, pid: int, answer: int, permits: int) -> None:
    from .tracer import Tracer

    # A scheduler sends its notices to all of a job's processes, and the job needs this one to save.
    for number in signal.valid_signals() - {signal.SIGCHLD, signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN)
    _prctl(_PR_SET_NAME, b"preempt-tracer")
    os.chdir("/")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if not _works_here():
        return
    tracer = Tracer(run, name, pid)
    os.write(answer, b"%d\n" % os.getpid())
    os.read(permits, 1)
    ptrace.seize(pid, with_exits=bool(tracer.witness))
    os.write(answer, b"\n")
    tracer.serve()


def _works_here() -> bool:
    """Try all that a tracer does on a child, since a filter cannot be taken off the job again."""
    permits, permit = os.pipe()
    reports, report = os.pipe()

    def be_traced() -> None:
        os.close(permit)
        if os.read(permits, 1):
            syscalls.install_filter(every_look_up=False)
            os.close(os.open("/proc/to be rewritten", os.O_RDONLY))
            if tracer_requests.ask(tracer_requests.PING):
                os.write(report, b"\n")

    def handle(call: Call) -> Afterwards | None:
        index = int(call.name == "openat")
        text = call.text(index) if call.name.startswith("open") else ""
        if text.endswith("rewritten") and os.readlink(f"/proc/{call.thread}/cwd"):
            call.set_text(index, "/")
        return call.refuse(errno.EALREADY) if text.startswith(tracer_requests.PREFIX) else None

    child = _fork(be_traced)
    os.close(report)
    with open(permit, "wb", buffering=0) as to_the_child, contextlib.suppress(UnseenError):
        ptrace.seize(child)
        to_the_child.write(b"\n")
    ptrace.follow(handle, lambda thread: None)
    return bool(os.read(reports, 1))
