"""`shell` and `forward`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import sys
import termios
import tty
from collections.abc import Iterator

import click

from ..api.access import loopback, remote_exec, tunnels
from ..api.job import job as find_job
from ..api.lifecycle.refresh import read_supervised
from ..api.status.status_text import tell
from ..api.sweep import store_of
from ..backends.base import RemoteProcess, no_worker
from ..formats.errors import PreemptError
from ..transport.base import EXIT, OUT
from .options import Caller, job_argument, pass_caller
from .output import say


@contextlib.contextmanager
def _as_its_terminal(process: RemoteProcess) -> Iterator[None]:
    """Put this terminal in raw mode, and pass its size on to the remote process."""

    def resize(*_: object) -> None:
        process.resize(*shutil.get_terminal_size())

    before = termios.tcgetattr(0)
    handler = signal.signal(signal.SIGWINCH, resize)
    resize()
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
        signal.signal(signal.SIGWINCH, handler)


@click.command()
@job_argument
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@pass_caller
def shell(caller: Caller, job: str, words: tuple[str, ...]) -> None:
    """Open a shell on a job's worker, or among its files if it has none."""
    found = find_job(job)
    if caller.recorder and not words:
        raise PreemptError(
            f"A notebook has no terminal. Run `preempt shell {found.id}` in one, or give a command, "
            f"as in `%preempt shell {found.id} -- nvidia-smi`."
        )
    is_terminal = not caller.recorder and os.isatty(0) and os.isatty(1)
    term = os.environ.get("TERM", "xterm") if is_terminal else None
    typed = () if caller.recorder else iter(lambda: os.read(0, 1 << 16), b"")
    with remote_exec.shell(store_of(found), found.id, words, term) as (place, process):
        if not words:
            tell(f"You are in {place}.")
        with _as_its_terminal(process) if is_terminal else contextlib.nullcontext():
            for kind, data in process.frames(typed, None):
                if kind == EXIT:
                    raise click.exceptions.Exit(int(data))
                if caller.recorder:
                    say(data.decode(errors="replace"), end="")
                else:
                    stream = (sys.stdout if kind == OUT else sys.stderr).buffer
                    stream.write(data)
                    stream.flush()


@click.command()
@job_argument
@click.argument("ports", metavar="[LOCAL:]PORT")
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@pass_caller
def forward(caller: Caller, job: str, ports: str, words: tuple[str, ...]) -> None:
    """Reach a port of a job's worker. COMMAND is started there unless the job listens on it."""
    given = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", ports.strip())
    local, port = (int(given[1] or given[2]), int(given[2])) if given else (0, 0)
    if not (given and port and max(local, port) < 1 << 16):
        raise PreemptError(
            f"`{ports}` is not a port. Write 6006, or 16006:6006 for another one here."
        )
    found = find_job(job)
    if caller.has_a_front_end and not given[1]:
        from ..widgets.view import show_link

        show_link(found, port, tunnels.allow(store_of(found), found.id, port, words))
        return
    if not (record := read_supervised(store_of(found), found.id)).active:
        raise no_worker(record)
    tunnel = tunnels.Tunnel(store_of(found), found.id, port, words, tell)
    with loopback.listen(local) as server:
        say(f"http://127.0.0.1:{server.getsockname()[1]} leads to port {port} of job {found.name}.")
        try:
            tunnel.serve(server)
        except KeyboardInterrupt:
            return
    say(f"Job {found.name} has ended.")
