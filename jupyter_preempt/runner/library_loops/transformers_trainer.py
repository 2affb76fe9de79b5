"""Resumes Hugging Face's `Trainer`. Its own resume is used only to make it count from the step."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from typing import Any

import transformers
from transformers.trainer import Trainer, TrainerState, get_last_checkpoint

from ...formats.run_variables import SCRATCH
from ..adapters import exactness
from ..adapters.patching import replaced
from ..cell.trainings import Training
from .tracking import training

_VERSION = exactness.version_of(transformers)
_STATE = "trainer_state.json"
_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_callback_state",
)


def _running_loss() -> Any:
    """The sum that is logged next. Version 4 keeps it in a local variable."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_inner_training_loop":
        frame = frame.f_back
    return frame.f_locals.get("tr_loss") if frame else None


class _Loop:
    """The hooks into one call of `train`."""

    def __init__(self, run: Training, trainer: Any) -> None:
        self._run = run
        self._trainer = trainer
        self._given: Any = None  # The iterator that the Trainer has made for this epoch.
        self._epoch = self._first = 0
        self._steps_in_epoch = 1
        self.kept: dict[str, Any] = {"batches": None, "place": 0}
        self._shift = 0  # Steps that are added to the count, as epochs have another length here.
        # Keeps the Trainer from loading. It ends with the set-up, so that the best model is loaded.
        self.no_loading = contextlib.ExitStack()

    def set_initial_training_values(self, real: Any, args: Any, *more: Any, **keywords: Any) -> Any:
        """On other hardware, a training of so many epochs goes on at the same share of its epoch."""
        values = real(args, *more, **keywords)
        if self._run._is_on_other_hardware and args.max_steps <= 0:
            place, _, old_length = self._run.place
            self._shift = (
                place // old_length * values[1]
                + place % old_length * values[1] // old_length
                - place
            )
        return values

    def count_from_the_checkpoint(self, real: Any, *arguments: Any) -> None:
        """Takes the place of the Trainer's check of the state that it has just loaded."""
        arguments[-1].global_step = self._run.place[0] + self._shift

    def _go_on_here(self, kept: dict[str, Any], fresh: Any) -> None:
        """Replace the restored counts, rank and batches, which are those of the other hardware."""
        trainer, state = self._trainer, self._trainer.state
        self.kept.update(kept)
        state.global_step += self._shift
        trainer._globalstep_last_logged += self._shift
        state.train_batch_size = trainer._train_batch_size
        state.compute_steps(trainer.args, fresh.max_steps)
        state.init_training_references(trainer, fresh.max_steps, fresh.num_train_epochs, None)

    def on_train_begin(self, real: Any, args: Any, state: Any, control: Any) -> Any:
        trainer = self._trainer
        self.no_loading.close()
        self._run.total = state.max_steps
        self._steps_in_epoch = self._count_steps(args, state)
        self._epoch = state.global_step // self._steps_in_epoch
        self._first = state.global_step % self._steps_in_epoch
        self.kept["began at"] = self._run.place[1] if self._run.place else state.global_step
        for name in {"_initial_global_step", "_globalstep_last_logged"} & vars(trainer).keys():
            setattr(trainer, name, self.kept["began at"])
        self._run.anchor(trainer.model, trainer, self.kept)
        return real(args, state, control)

    def _count_steps(self, args: Any, state: Any) -> int:
        try:
            batches = len(self._trainer.callback_handler.train_dataloader)
        except (TypeError, AttributeError):
            return int(state.max_steps)
        if batches % args.gradient_accumulation_steps and _VERSION < exactness.COUNTS_RIGHT:
            self._run.warn(exactness.ACCUMULATION)
        return int(max(-(-batches // args.gradient_accumulation_steps), 1))

    def get_batch_samples(self, real: Any, batches: Any, *args: Any, **keywords: Any) -> Any:
        if batches is not self._given:
            # An epoch can end early, so the Trainer's own count of steps does not tell the place.
            first = self._first if self._given is None else 0
            if self._given is not None:
                self._epoch += 1
            self._given = batches
            self.kept.update(batches=batches, place=self._epoch * self._steps_in_epoch + first)
        # Version 4 asks for a whole epoch's steps when it resumes in the middle of one.
        if self.kept["place"] < (self._epoch + 1) * self._steps_in_epoch:
            resumes = self._run.place is not None
            kept, state = dict(self.kept), self._trainer.state
            self._run.step([kept["place"], kept["began at"], self._steps_in_epoch], _running_loss)
            if resumes and self._run._is_on_other_hardware:
                self._go_on_here(kept, state)
            if resumes and self._run.carried is not None:
                _running_loss().copy_(self._run.carried)
        self.kept["place"] += 1
        return real(self.kept["batches"], *args, **keywords)

    def on_log(self, real: Any, args: Any, state: Any, control: Any, logs: Any) -> Any:
        self._run.log(logs)
        return real(args, state, control, logs)


def install() -> None:
    train = Trainer.train

    @functools.wraps(train)
    def tracked(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kw: Any) -> Any:
        with training("Trainer") as run, contextlib.ExitStack() as stack:
            if exactness.OLDEST["transformers"] > _VERSION:
                run.warn(exactness.OLD_TRANSFORMERS)
            elif run.tracked:
                loop, handler = _Loop(run, trainer), type(trainer.callback_handler)
                for owner, name, instance in (
                    (handler, "on_train_begin", trainer.callback_handler),
                    (handler, "on_log", trainer.callback_handler),
                    (type(trainer), "get_batch_samples", trainer),
                    (type(trainer), "set_initial_training_values", trainer),
                ):
                    stack.enter_context(replaced(owner, name, getattr(loop, name), only=instance))
                if run.place is not None:
                    resume_from_checkpoint = _pretend(trainer, resume_from_checkpoint, loop, stack)
            return train(trainer, resume_from_checkpoint, *args, **kw)

    Trainer.train = tracked


def _nothing(*args: Any, **keywords: Any) -> None:
    pass


def _pretend(trainer: Any, own: Any, loop: _Loop, stack: contextlib.ExitStack) -> str:
    """Make a checkpoint folder for the Trainer to resume from, and turn its loading off.

    The folder has a state file, and otherwise only what the user's `own` checkpoint has.
    """
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ[SCRATCH]))
    own = get_last_checkpoint(trainer.args.output_dir) if own is True else own
    for name in set(os.listdir(own)) - {_STATE} if own else ():
        os.symlink(os.path.abspath(os.path.join(own, name)), os.path.join(folder, name))
    state = TrainerState.load_from_json(os.path.join(own, _STATE)) if own else TrainerState()
    state.save_to_json(os.path.join(folder, _STATE))
    stack.enter_context(replaced(type(trainer), "_load_rng_state", _nothing, only=trainer))
    no_loading = stack.enter_context(loop.no_loading)
    for name in () if own else _LOADERS:  # The user's own checkpoint is loaded as usual.
        if hasattr(trainer, name):
            no_loading.enter_context(replaced(type(trainer), name, _nothing, only=trainer))
    if trainer.is_deepspeed_enabled and not own:
        module = sys.modules[Trainer.__module__]
        no_loading.enter_context(replaced(module, "deepspeed_load_checkpoint", _nothing))
    check = "compare_trainer_and_checkpoint_args"
    owner = Trainer if hasattr(Trainer, check) else sys.modules[Trainer.__module__]
    stack.enter_context(replaced(owner, check, loop.count_from_the_checkpoint))
    if trainer.args.ignore_data_skip:  # It would begin the epoch again.
        trainer.args.ignore_data_skip = False
        stack.callback(setattr, trainer.args, "ignore_data_skip", True)
    return folder
