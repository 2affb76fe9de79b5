"""`--rehearse`, inside the job: a few steps, a kill, and the same steps from the checkpoint.

If the two runs differ, the steps are resumed once more. Two resumes that agree with each other show
a faulty resume, and two that do not show that the steps are not deterministic.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any

from ...formats.attempt_report import events_of_run
from ...formats.checkpoints import Checkpoint
from ...formats.events import Rehearsed
from ...formats.run_layout import RunLayout
from ..cell.cell_attempt import CellAttempt
from ..state.definitions import is_code
from ..state.fingerprint import fingerprint
from ..state.variables import values_in
from ..system.usage import peak_memory

SWITCH = "JUPYTER_PREEMPT_REHEARSAL"
SAVE_AT, STEPS = 3, 8
# These hold clocks and paths beside the model, which is compared by itself.
_DRIVERS = ("Trainer", "Accelerator", "TrainingArguments", "Callback", "Logger", "Writer", "tqdm")


def runs_in(layout: RunLayout) -> list[Rehearsed]:
    """The reports of the rehearsal's runs so far, oldest first."""
    return events_of_run(layout, Rehearsed)


def differing(one: Rehearsed, other: Rehearsed) -> set[str]:
    """The names of the variables that two runs ended with different values of."""
    digests = one.digests, other.digests
    return {n for n in {*digests[0], *digests[1]} if digests[0].get(n) != digests[1].get(n)}


class Rehearsal:
    """Chooses the steps at which a rehearsal saves and stops, and reports each run's values."""

    def __init__(self, cell: CellAttempt) -> None:
        self._cell = cell
        cell.outputs.is_rehearsed = True
        self._since: tuple[int, float] | None = None

    def wants_a_checkpoint(self, is_a_base: bool) -> bool:
        """Whether to save here. Called after each step; after the last, rank 0 does not return."""
        cell = self._cell
        if cell.saved_step >= SAVE_AT:
            self._since = self._since or (cell.step, time.monotonic())
        if cell.step >= (STEPS if cell.saved_step >= SAVE_AT else 8 * STEPS):
            self.conclude()
        if cell.coordinator and cell.coordinator.wanted:
            return True
        return cell.saved_step < SAVE_AT and (is_a_base or cell.step >= SAVE_AT)

    def _values(self) -> dict[str, Any]:
        cell = self._cell
        found = cell.variables()
        for frame in cell.stack[1:]:
            for name, value in values_in(frame.cells).items():
                found[f"{name} in {frame.outline.source.name}()"] = value
        model = getattr(cell.trainings.current, "model", None)
        if model is not None and not any(value is model for value in found.values()):
            found["the model"] = model
        return {
            name: value
            for name, value in found.items()
            if not is_code(value)
            and not any(kind.__name__.endswith(_DRIVERS) for kind in type(value).__mro__)
        }

    def conclude(self) -> None:
        """On rank 0: report this run, then kill the process if another run is needed, or exit."""
        if self._cell.rank:
            return
        cell = self._cell
        now = time.monotonic()
        steps = cell.step - self._since[0] if self._since else 0
        cell.writer.wait()
        peak = peak_memory()
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        run = Rehearsed(
            digests={
                n: fingerprint(v, cell.packing, quick=True) for n, v in self._values().items()
            },
            step=cell.step,
            seconds=(now - self._since[1]) / steps if self._since and steps else None,
            memory=peak,
            gpu_memory=cuda.max_memory_allocated() if cuda and cuda.is_initialized() else None,
        )
        runs = [*runs_in(cell.layout), run]
        cell.events.emit(run)
        if len(runs) == 1 or (len(runs) == 2 and differing(*runs)):
            os.kill(os.getpid(), signal.SIGKILL)
        cell.outputs.undo_all()  # The real job is to find its files as if this had not run.
        cell.writer.finish(Checkpoint(cell.step), {}, give_up=lambda: cell.notice)
        os._exit(0)
