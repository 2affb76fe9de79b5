"""Saves Accelerate's shared state, its wrappers, and its loaders in the middle of an epoch."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from accelerate import data_loader, optimizer, state
from accelerate.utils import operations

from ..flow import iterators
from ..state.packing import UNPACKING, Packer
from ..state.reducers import by_attributes
from ..state.registry import UnsaveableError, content_of, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from ..system import machine
from .patching import wrap

_SHARED = (state.PartialState, state.AcceleratorState, state.GradientState)
_PLUGINS = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


@reduces(
    optimizer.AcceleratedOptimizer, data_loader.DataLoaderAdapter, operations.ConvertOutputsToFp32
)
def _wrapper(packer: Packer, value: Any) -> Any:
    return by_attributes(value)


@content_of(optimizer.AcceleratedOptimizer)
def _inner(wrapper: Any) -> Any:
    return (wrapper.optimizer,)


@reduces(*_SHARED)
def _shared(packer: Packer, value: Any) -> Any:
    saved = UNPACKING, dict(vars(value)), machine.devices()
    return object.__new__, (type(value),), saved, None, None, _share_again


@content_of(*_SHARED)
def _no_content(value: Any) -> Any:
    return (type(value).__name__,)


@stored("accelerate.shared")
def _share_again(value: Any, saved: tuple[Unpacking, dict[str, Any], str]) -> None:
    """Restore the dict that all instances of the class share, but for what describes the process."""
    unpacking, attributes, devices = saved
    made_again = unpacking.purpose is Purpose.START and devices != machine.devices()
    if unpacking.purpose is Purpose.PULL or made_again or unpacking.on_host:
        vars(value).update(attributes)
        if unpacking.purpose is not Purpose.PULL:
            unpacking.later(functools.partial(_share_this_process, value))
        return
    value.__dict__ = type(value)._shared_state
    own = {}
    if attributes and not isinstance(value, state.GradientState):
        own = dict(vars(state.PartialState(cpu=attributes.get("_cpu", False))))
        # A plugin writes its type into `PartialState` too, which each new `AcceleratorState` copies.
        is_a_plugins = attributes.get("distributed_type") in _PLUGINS
        if is_a_plugins or isinstance(value, state.AcceleratorState):
            own.pop("distributed_type")
    vars(value).update({**attributes, **own})


def _share_this_process(value: Any) -> None:
    """Make an object from other hardware use the shared state that has been set up here."""
    if type(value)._shared_state:
        value.__dict__ = type(value)._shared_state


@stored("accelerate.batches")
class _Batches(Iterator[Any]):
    """A saveable form of a loader's generator, which reads one batch ahead of its iterator."""

    blank: Any = None  # Stands for the batches that a resume skips.

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.source: Any = None
        self.ahead: list[Any] = []
        self.given = 0
        self.done = False
        self.generator: Any = None

    def __getstate__(self) -> dict[str, Any]:
        if self.given and self.source is None:
            raise UnsaveableError("holds a loader of an Accelerate version that is not known")
        return {**vars(self), "generator": None}

    def _watch(self) -> Iterator[Any]:
        self.source = iterators.iterate(self.loader.base_dataloader)
        return self._read_ahead()

    def _read_ahead(self) -> Iterator[Any]:
        while True:
            self.ahead = []
            try:
                self.ahead = [next(self.source)]
            except StopIteration:
                return
            if self.blank is None and self._dispatches:  # It looks into each batch.
                self.blank = self.ahead[0]
            yield self.ahead[0]

    @property
    def _dispatches(self) -> bool:
        return issubclass(type(self.loader), data_loader.DataLoaderDispatcher)

    def _start(self) -> Any:
        """Start the generator and return its first batch, which on a resume is a blank."""
        loader, resumes = self.loader, self.source is not None
        blanks = [self.blank] * (loader.skip_batches + 1)
        again = lambda: itertools.chain(blanks, self.ahead, self._read_ahead())  # noqa: E731
        vars(loader.base_dataloader)["__iter__"] = again if resumes else self._watch
        # What the start of an epoch does has been done, and is in the checkpoint.
        name, nothing = ("set_epoch", lambda _: None) if self._dispatches else ("rng_types", None)
        own = {key: value for key, value in vars(loader).items() if key == name}
        if resumes:
            vars(loader)[name] = nothing
            with contextlib.suppress(ValueError):
                loader.end()
        try:
            self.generator = (_dispatch if self._dispatches else _generator)(loader)
            return next(self.generator)
        finally:
            vars(loader).pop(name, None)
            vars(loader).update(own)
            del vars(loader.base_dataloader)["__iter__"]

    def __next__(self) -> Any:
        if self.done:
            raise StopIteration
        try:
            if self.generator is None and self.given:
                self._start()
            batch = next(self.generator) if self.generator else self._start()
        except StopIteration:
            self.done = True
            self.source = iter(())
            raise
        self.given += 1
        return batch


_generator = data_loader.DataLoaderShard.__iter__


def _dispatched(real: Any, loader: Any) -> Any:
    if loader.state.num_processes == 1:  # Then it only passes each batch on.
        return _Batches(loader)
    tape = iterators.Tape(functools.partial(_dispatch, loader))
    return tape.play(real(loader))


@stored("accelerate.dispatch")
def _dispatch(loader: Any) -> Any:
    return data_loader.DataLoaderDispatcher.__iter__.__wrapped__(loader)


def install() -> None:
    wrap(data_loader.DataLoaderShard, "__iter__", lambda real, loader: _Batches(loader))
    wrap(data_loader.DataLoaderDispatcher, "__iter__", _dispatched)
