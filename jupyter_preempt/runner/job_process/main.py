"""The process in which a cell runs."""

from __future__ import annotations

import os
import sys
import time
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType

from ...formats.errors import PreemptError
from ...formats.events import Errored
from ..cell.cell_attempt import CellAttempt
from ..resume.stopped_calls import TO_RESTART
from ..rewrite.sources import where
from ..system.own_code import is_runner_code
from ..tracing import quick_lstat
from ..tracing.run import Run
from ..tracing.start import start_tracer
from . import user_api
from .rehearsal import SWITCH, Rehearsal
from .run_cell import start

_FOR_OTHER_RANKS = 2.0


def main() -> None:
    """Run the cell in a new `__main__`, save its results, and report an error if it raises one."""
    run = Run()
    if not (why_untraced := start_tracer(run)):
        quick_lstat.install(str(run.workdir.base))
    notebook = ModuleType("__main__")
    # A process that multiprocessing spawns runs this module to get the notebook's definitions.
    notebook.__spec__ = ModuleSpec("jupyter_preempt.runner.job_process.multiprocessing_main", None)
    sys.modules["__main__"] = notebook
    cell = CellAttempt(vars(notebook))
    if SWITCH in cell.settings.env:
        cell.rehearsal = Rehearsal(cell)
        cell.stops_at_each_step = True
        cell.verifier.is_on = False  # It compares more, and starts its own resumes.
    user_api.pass_through_tracked_loops()
    sys.argv = sys.argv[1:] if cell.manifest.command else ["job.py"]
    try:
        try:
            start(cell, why_untraced)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
        cell.finish()
    except BaseException as error:
        if os.getpid() != cell.pid:
            raise
        if cell.coordinator:
            # If the cause is another rank's death, the attempt monitor ends this one meanwhile.
            time.sleep(_FOR_OTHER_RANKS)
        else:
            cell.writer.wait()
        if isinstance(error, SystemExit) and cell.manifest.command:
            raise
        cell.report_progress()
        cell.displays.conclude()
        _report(error, cell)
        sys.stdout.flush()
        os._exit(1)


def _is_hidden(filename: str) -> bool:
    return is_runner_code(filename) or filename.startswith("<job>")


def _report(error: BaseException, cell: CellAttempt) -> None:
    """Print the traceback without the runner's frames, and report the error with its place."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [f for f in link.stack if not _is_hidden(f.filename)]
        link = link.__cause__ or link.__context__
    own = "<", str(cell.workdir.root)
    in_cells = [frame for frame in report.stack if frame.filename.startswith(own) and frame.line]
    place = where(in_cells[-1].filename, in_cells[-1].lineno or 0) if in_cells else None
    ours = isinstance(error, PreemptError)
    message = str(error) if ours else "".join(report.format_exception_only()).strip()
    if cell.has_resumed_in_a_call and not (ours or cell.saves):
        cell.warn(f"This error has come soon after a resume inside a long call. {TO_RESTART}")
    print(
        f"[preempt] {message}" if ours else "".join(report.format()).rstrip(), file=sys.__stderr__
    )
    line = (in_cells[-1].line or "")[:300] if in_cells else None
    cell.events.emit(Errored(message=message, place=place, line=line))
