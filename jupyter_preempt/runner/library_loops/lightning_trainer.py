"""Resumes Lightning's `Trainer`, whose loops keep their position in attributes that are saved."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ..adapters import exactness
from ..adapters.patching import replaced, wrap
from ..cell.trainings import Training
from ..state.reducers import by_attributes
from ..state.registry import reduces
from .tracking import training


class _Loop:
    """The hooks into one call of `fit`."""

    def __init__(self, run: Training, trainer: Any) -> None:
        self._run = run
        self._trainer = trainer

    def on_run_start(self, real: Any) -> None:
        trainer = self._trainer
        total = trainer.num_training_batches * (trainer.max_epochs or -1)
        limit = trainer.max_steps * trainer.accumulate_grad_batches
        self._run.total = min(
            (int(n) for n in (total, limit) if 0 < n < float("inf")), default=None
        )
        self._run.anchor(trainer.lightning_module, trainer)
        real()

    def advance(self, real: Any, fetcher: Any) -> None:
        trainer, resumes = self._trainer, self._run.place is not None
        old_length = self._run.place
        self._run.step(fetcher.length or 0)
        if resumes and self._run._is_on_other_hardware and old_length and fetcher.length:
            self._go_on_at_the_same_share(fetcher.length, old_length)
        if resumes and trainer.progress_bar_callback:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self.on_advance_end(real, fetcher)

    def _go_on_at_the_same_share(self, length: int, old_length: int) -> None:
        """Scale the counts of batches, for an epoch that has another length on this hardware."""
        loop = self._trainer.fit_loop
        fetcher, counts = loop._data_fetcher, vars(loop.epoch_loop.batch_progress.current)
        fetcher.fetched, fetcher.length = fetcher.fetched * length // old_length, length
        counts.update({name: count * length // old_length for name, count in counts.items()})

    def on_advance_end(self, real: Any, fetcher: Any) -> None:
        # That is another fetcher, if the loaders have been reloaded.
        real(self._trainer.fit_loop._data_fetcher)

    def log_metrics(self, real: Any, metrics: Any, *args: Any, **keywords: Any) -> None:
        self._run.log(metrics)
        real(metrics, *args, **keywords)


def _fit(real: Any, trainer: Any, *args: Any, **keywords: Any) -> Any:
    with training("Lightning") as run, contextlib.ExitStack() as stack:
        if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
            run.warn(exactness.OWN_PROCESSES)
        elif run.tracked:
            loop = _Loop(run, trainer)
            for owner, name in (
                (trainer.fit_loop, "on_run_start"),
                (trainer.fit_loop.epoch_loop, "advance"),
                (trainer.fit_loop.epoch_loop, "on_advance_end"),
                (trainer._logger_connector, "log_metrics"),
            ):
                stack.enter_context(replaced(type(owner), name, getattr(loop, name), only=owner))
        return real(trainer, *args, **keywords)


def _run(real: Any, trainer: Any, model: Any, *args: Any, **keywords: Any) -> Any:
    model._metric_attributes = None  # A table by `id()`, which may be from another process.
    return real(trainer, model, *args, **keywords)


def install(package: str) -> None:
    # Its own pickling leaves the loaders' iterators out.
    iterator = sys.modules[f"{package}.utilities.combined_loader"]._ModeIterator
    reduces(iterator)(lambda packer, value: by_attributes(value))
    wrap(sys.modules[package].Trainer, "_run", _run)
    wrap(sys.modules[package].Trainer, "fit", _fit)
    # Its handler would end `fit` on a notice as if the training were done, or requeue the job.
    signals = sys.modules[f"{package}.trainer.connectors.signal_connector"]._SignalConnector
    wrap(signals, "register_signal_handlers", lambda *_: None)
