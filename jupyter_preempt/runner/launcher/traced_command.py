"""python -m THIS COMMAND ...: starts the file tracer, and becomes the command."""

from __future__ import annotations

import os
import signal
import sys

from ...formats.checkpoint_details import EXPLICIT_LOOP
from ...formats.errors import PreemptError
from ...formats.run_variables import JOINS
from ..checkpointing import run_folders
from ..outside.outputs import Outputs
from ..system import proc, tracer_requests
from ..tracing.reports import Reports
from ..tracing.run import Run
from ..tracing.start import start_tracer
from ..workdir import real_copies


def _ready_the_files(run: Run, why_untraced: str) -> None:
    """A command keeps what it has written, unless it goes on from a checkpoint of `preempt.loop`."""
    reports = Reports(run.layout, run.attempt, run.secrets)

    def warn(text: str) -> None:
        reports.warn(text, text)

    if not run.manifest.tracked:  # A tracked script's process does this itself.
        checkpoints = run.bundle.checkpoints(run.layout)
        found = next(checkpoints.whole(lambda text: None, having=EXPLICIT_LOOP), None)
        outputs = Outputs(run.layout, run.attempt, run.settings, warn)
        if found:
            outputs.roll_back(found[1], checkpoints.pieces)
            run.workdir.take_over()
            run_folders.clear_away(found[1], run.workdir, run.layout, run.attempt)
        elif run.manifest.has_explicit_loop:
            outputs.keep_all()
        run.layout.begun(run.attempt).touch()
        tracer_requests.ask(
            tracer_requests.BEGIN, int(bool(found or run.manifest.has_explicit_loop))
        )
    if why_untraced and run.workdir.take_over():
        try:
            real_copies.do_without_a_tracer(run.workdir, why_untraced, warn)
        except PreemptError as error:
            reports.fail(str(error))


def main() -> None:
    """Run the command in the arguments."""
    run = Run()
    _ready_the_files(run, start_tracer(run))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set these to be ignored.
        signal.signal(number, signal.SIG_DFL)
    if "LC_CTYPE" not in (proc.environment(os.getpid()) or os.environ):
        os.environ.pop("LC_CTYPE", None)  # Python sets this in the C locale.
    if run.manifest.has_explicit_loop:
        os.environ[JOINS] = "1"
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        message = f"The job could not be started: {error.strerror}: {sys.argv[1]!r}."
        Reports(run.layout, run.attempt, run.secrets).fail(message)


if __name__ == "__main__":
    main()
