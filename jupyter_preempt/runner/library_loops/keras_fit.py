"""Resumes Keras 3's `fit`: starts it at the checkpoint's epoch, and skips that epoch's done steps."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from ..adapters import exactness, keras_state
from ..adapters.patching import replaced, wrap
from ..cell.trainings import Training
from ..flow import iterators
from ..state import rng
from ..state.registry import stored
from .tracking import training

_MADE_AGAIN = ("_epoch_iterator", "_eval_epoch_iterator", *keras_state.COMPILED)


@stored("keras-fit.passing")
class _Passing(Iterator[Any]):
    """Keras's iterator over the user's generator. Only the generator is saved, and is wrapped again."""

    def __init__(self, epochs: Any) -> None:
        self._epochs = epochs
        self._iterator = _real_batches(epochs)
        self._given = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _wrap_again(self) -> Any:
        """Make Keras's iterator again, without the first batches that it would put in front."""
        data, states = self._epochs.data_adapter, rng.capture()
        each = self._epochs.steps_per_execution if keras.backend.backend() == "jax" else 1
        past = min(self._given * each, len(data._first_batches))
        with replaced(data, "generator", lambda real: itertools.islice(real(), past, None)):
            iterator = _real_batches(self._epochs)
        rng.restore(states)
        return iterator

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self._wrap_again()
        self._given += 1
        return next(self._iterator)


@stored("keras-fit.batches")
def _real_batches(epochs: Any) -> Any:
    return iter(inspect.unwrap(type(epochs)._get_iterator)(epochs))


@stored("keras-fit.call")
def _call(function: Any, *state: Any) -> Any:
    return function()


class _Loop:
    """The hooks into one call of `fit`."""

    def __init__(self, run: Training, model: Any, epochs: int, stack: contextlib.ExitStack) -> None:
        self._run = run
        self._model = model
        self._epochs = epochs
        self._stack = stack
        self._iterator: Any = None
        self._callbacks: Any = None
        self._epoch = 0
        self._whole_epochs = False

    def found_iterator(self, real: Any, iterator: Any, *args: Any, **keywords: Any) -> None:
        real(iterator, *args, **keywords)
        if self._iterator is None:
            self._iterator = iterator

    def on_train_begin(self, real: Any, callbacks: Any, *args: Any, **keywords: Any) -> None:
        if self._callbacks is None:
            self._callbacks = callbacks
            self._take_over(self._iterator)
        real(callbacks, *args, **keywords)

    def _take_over(self, iterator: Any) -> None:
        """Hook into the epoch iterator, count the steps, and anchor the loop's objects."""
        adapter = type(iterator.data_adapter).__name__
        has_threads = getattr(iterator.data_adapter, "enqueuer", None) is not None
        is_foreign = keras.backend.backend() == "tensorflow" or adapter.startswith(("TF", "Grain"))
        can_save_data = not (has_threads or is_foreign)
        hooks: dict[str, Any] = {"_enumerate_iterator": self._steps}
        data = []
        if can_save_data:
            hooks["_get_iterator"] = self._batches
            data.append(iterator)
            if adapter.startswith("Generator"):
                data += iterator.data_adapter.generator.__closure__
        else:
            self._run.warn(exactness.KERAS_DATA)
        if adapter.startswith("Generator") and hasattr(iterator, "_one_batch_ahead_iterator"):
            hooks["_one_batch_ahead_iterator"] = lambda real, batches: batches
        # With no length, a step may turn out not to exist, and the epoch would have no logs.
        self._whole_epochs = not (can_save_data and iterator.num_batches)
        for name, hook in hooks.items():
            self._stack.enter_context(replaced(type(iterator), name, hook, only=iterator))
        self._run.total = self._epochs
        if not self._whole_epochs:
            self._run.total *= math.ceil(iterator.num_batches / iterator.steps_per_execution)
        self._run.anchor(self._model, self._callbacks, *data, leave=_MADE_AGAIN)

    def on_epoch_begin(self, real: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if callbacks is self._callbacks:
            self._epoch = epoch
        real(callbacks, epoch, logs)

    def on_epoch_end(self, real: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        real(callbacks, epoch, logs)
        if callbacks is self._callbacks:
            self._run.log(logs or {})

    def _batches(self, real: Any) -> Any:
        iterator = self._iterator
        if type(iterator.data_adapter).__name__.startswith("Generator"):
            return _Passing(iterator)
        if (
            type(iterator.data_adapter).__name__.startswith("TorchDataLoader")
            and keras.backend.backend() == "torch"
        ):
            return real()
        # A tape remembers the state of its call's arguments: here the data, but not the loop.
        call = functools.partial(
            _call, functools.partial(_real_batches, iterator), iterator.data_adapter
        )
        tape = iterators.Tape(call)
        return tape.play(call())

    def _steps(self, real: Any) -> Iterator[Any]:
        iterator, run = self._iterator, self._run
        if self._whole_epochs:
            self._step(0)
            yield from real()
            return
        done = run.place[1] if run.place else 0
        # Keras's generator only counts: the batches are taken from the iterator that it gives.
        for number, (*counts, _) in enumerate(real()):
            if number >= done:
                self._step(number)
                yield (*counts, iterator._current_iterator)

    def _step(self, number: int) -> None:
        resumes = self._run.place is not None
        self._run.step([self._epoch, number], self._settle)
        for part in vars(self._model).values() if resumes else ():
            if isinstance(part, keras.optimizers.Optimizer):
                keras_state.index_again(part)

    def _settle(self) -> None:
        if hasattr(self._callbacks, "_flush_futures"):
            self._callbacks._flush_futures()
        if hasattr(self._model, "jax_state_sync"):  # JAX's loop holds the weights apart from it.
            self._model.jax_state_sync()


def _fit(real: Any, model: Any, *args: Any, **keywords: Any) -> Any:
    with training("Keras") as run, contextlib.ExitStack() as stack:
        if not run.tracked:
            return real(model, *args, **keywords)
        call = inspect.signature(real).bind(model, *args, **keywords)
        epochs = call.arguments.get("epochs", 1) - call.arguments.get("initial_epoch", 0)
        loop = _Loop(run, model, epochs, stack)
        stack.enter_context(replaced(EpochIterator, "__init__", loop.found_iterator))
        for name in ("on_train_begin", "on_epoch_begin", "on_epoch_end"):
            stack.enter_context(replaced(keras.callbacks.CallbackList, name, getattr(loop, name)))
        if run.place:
            call.arguments["initial_epoch"] = run.place[0]
        return real(*call.args, **call.kwargs)


def install() -> None:
    wrap(next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind)), "fit", _fit)
