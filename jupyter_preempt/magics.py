"""`%%preempt_submit` and the other magics. Loading them imports almost nothing."""

from __future__ import annotations

from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from .capture.kernel import recorder
from .formats.errors import PreemptError

_CELL_MAGICS = ("%%preempt_submit", "%%preempt_exec")
_WITH_A_CARD = [("jupyter_preempt.api.job", "Job"), ("jupyter_preempt.api.sweep", "Sweep")]


@magics_class
class PreemptMagics(Magics):
    """The IPython magics. They pass their lines to the same click commands as the terminal does."""

    def __init__(self, shell: Any, recording: recorder.Recorder) -> None:
        super().__init__(shell)
        self._recording = recording

    def _run(self, name: str, line: str, cell: str = "") -> Any:
        from .commands import line as magic_line
        from .commands import tree
        from .commands.options import Caller

        line, cell = magic_line.join_continued(line, cell)
        words = magic_line.split(line, self._recording.shell.user_ns)
        return tree.run(_command(name), words, name, Caller(self._recording, cell))

    @no_var_expand
    @cell_magic
    def preempt_submit(self, line: str, cell: str) -> Any:
        """Run this cell as a job that survives eviction. `--help` lists the options."""
        return self._run("%%preempt_submit", line, cell) or None

    @no_var_expand
    @cell_magic
    def preempt_exec(self, line: str, cell: str) -> None:
        """Run this cell inside a running job, between two of its steps."""
        self._run("%%preempt_exec", line, cell)

    @no_var_expand
    @cell_magic
    def preempt_setup(self, line: str, cell: str) -> None:
        """Record this cell to run on the worker before the job, without running it here."""
        from .capture.kernel import translate

        if line.strip() and not line.strip().startswith("#"):
            raise PreemptError(
                "%%preempt_setup takes no options. Put the code on the lines below it."
            )
        recording = self._recording
        text = translate.for_job(cell, f"<cell {recording.number}>", first_line=2)
        cell_id = recording.running[-1].id if recording.running else None
        recording.add(
            recorder.Cell(
                recording.number, text, cell_id, [recording.snapshot()], setup=True, first_line=2
            )
        )

    @no_var_expand
    @line_magic
    def preempt(self, line: str) -> None:
        """The `preempt` command. `%preempt --help` lists what it does."""
        if self._run("%preempt", line):
            # `wait` has said why. The cells after it expect the job to have succeeded.
            raise PreemptError("The job has not succeeded.")


def _command(name: str) -> Any:
    from .commands import steering, submitting, tree

    of_cells = {"%%preempt_submit": submitting.submit_cell, "%%preempt_exec": steering.exec_cell}
    return of_cells.get(name, tree.preempt)


def _allow_no_body(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic with an empty body, before the magic can answer `--help`."""
    is_bare = len(lines) == 1 and lines[0].startswith(_CELL_MAGICS)
    return [*lines, "\n"] if is_bare else lines


def go_on_from(cell_id: str, job_id: str) -> None:
    """Have the next run of a cell go on from a job's checkpoint. A failed job's card calls this."""
    if recorder.active:
        recorder.active.go_on_from = cell_id, job_id


def _show_card(job: Any) -> Any:
    from .widgets.view import card

    return card(job)


@context_matcher(priority=100, identifier="jupyter_preempt")
def _complete(context: Any) -> Any:
    line, typed = context.text_until_cursor.lstrip(), context.token
    found: list[str] = []
    name, space, rest = line.partition(" ")
    ours = bool(space) and name in ("%preempt", *_CELL_MAGICS)
    if ours:
        from .commands.completion import in_a_magic

        typed, found = in_a_magic(_command(name), rest)
    completions = [SimpleCompletion(text, type="keyword") for text in found]
    # With nothing of ours to offer, IPython's own paths and variables may fit.
    return {"completions": completions, "suppress": bool(found), "matched_fragment": typed}


def _learn_sources(recording: recorder.Recorder) -> None:
    from .capture.kernel.history import History  # Not at the top, to keep `%load_ext` quick.

    History.learn_sources(recording)


def load(shell: Any) -> None:
    """Register the magics, the completer and the job card, and start recording what the kernel runs."""
    if recorder.active is None or recorder.active.shell is not shell:
        recorder.active = recorder.Recorder(shell, _learn_sources)
    recorder.active.start()
    shell.register_magics(PreemptMagics(shell, recorder.active))
    if _complete not in shell.Completer.custom_matchers:
        shell.Completer.custom_matchers.append(_complete)
        shell.input_transformers_cleanup.append(_allow_no_body)
    for kind in _WITH_A_CARD if hasattr(shell, "kernel") else ():
        shell.display_formatter.mimebundle_formatter.for_type_by_name(*kind, _show_card)


def unload(shell: Any) -> None:
    """Stop recording and completing."""
    if _complete in shell.Completer.custom_matchers:
        shell.Completer.custom_matchers.remove(_complete)
        shell.input_transformers_cleanup.remove(_allow_no_body)
    if recorder.active:
        recorder.active.stop()
