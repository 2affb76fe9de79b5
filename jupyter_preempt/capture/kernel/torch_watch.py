"""Sees what each of the kernel's statements does with torch: asks about devices, places, trains.

That may happen in a class body, a module or a library, where no reading of the cell would find it.
Nothing here changes what torch does, and nothing keeps a value alive.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from ...runner.adapters.patching import wrap
from ...runner.devices import classes, outline
from ...runner.devices.outline import Outline
from ...runner.state import device_names, rng
from ...runner.system.collector import no_collections
from ...runner.system.import_hooks import when_imported
from . import module_code, quick_look
from .module_code import UsedCode
from .snapshots import Snapshot, Snapshots
from .stamps import Stamps, Surface, progress_of, surface_of, tensors_of

_QUESTIONS = {
    "cuda": ("is_available", "device_count", "is_bf16_supported", "get_device_properties"),
    "backends.mps": ("is_available",),
    "mps": ("is_available",),
    "accelerator": ("is_available", "device_count", "current_accelerator"),
}
# These ask at each step or epoch, and keep nothing of the answer.
_ASK_IN_PASSING = re.compile(
    r"torch\.(optim|utils|random|autograd|serialization|_dynamo|amp\.autocast)"
)
LONG_LOOP = 30.0  # Seconds. A longer loop that changes a model is taken for a training.


@dataclass
class TorchActivity:
    """What one statement did with torch."""

    was_watched: bool = False  # torch had been imported before it.
    asked: bool = False  # Which devices there are.
    backward_passes: int = 0
    stepped: bool = False  # An optimizer did.
    placed: set[str] = field(default_factory=set)  # Variables with a module that it moved.
    changed: set[str] = field(default_factory=set)  # Variables that it changed in place.
    touched: set[str] = field(default_factory=set)  # The same, if only in a cache or a flag.
    chose_a_device: bool = False  # It put a module on one that it did not spell out as the CPU.
    drew_in_a_step: bool = False  # torch drew random numbers outside of any DataLoader.
    module_code: UsedCode = field(default_factory=dict)  # What it ran of the user's modules.
    failed: bool = False
    snapshot: Snapshot | None = None  # Set if a rebuild may have to leave the statement out.

    @property
    def trained(self) -> bool:
        return self.stepped or self.backward_passes > 0


@dataclass
class _Before:
    """The kernel's variables before a statement, without a reference to any of their values."""

    identities: dict[str, int]
    used: set[str]
    stamps: dict[str, Any]
    outlines: dict[Any, Outline]
    progress: dict[str, int]  # Of the libraries' objects that it uses along with tensors.
    surfaces: dict[str, Surface]  # Of the other objects and containers that it uses.
    names_a_training: bool
    began: float = field(default_factory=time.monotonic)


class TorchWatch:
    """Wraps a few functions of torch, to fill a `TorchActivity` for each statement."""

    def __init__(self) -> None:
        self.is_on = False
        self._seen = TorchActivity()
        self._has_asked = self._is_installed = False
        self._placed_now: set[int] = set()
        self._places: dict[int, tuple[weakref.ref[Any], str, TorchActivity]] = {}
        self._random_state: Any = None  # torch's, until the statement draws outside of a loader.
        self._stamps = Stamps()
        self._snapshots = Snapshots(self._placed_in_training)

    def start(self, before_a_snapshot: Callable[[], None]) -> None:
        """Start watching, as soon as torch is imported."""
        self._snapshots.prepare = before_a_snapshot
        self.is_on = True
        if not self._is_installed:
            self._is_installed = True
            when_imported("torch", self._install)

    def _install(self) -> None:
        torch = sys.modules["torch"]
        with contextlib.suppress(AttributeError, ImportError):  # Something else of that name.
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self._stepped)
            wrap(torch.autograd, "backward", self._backward)
            wrap(torch.nn.Module, "to", self._to)
            wrap(torch.nn.Module, "cpu", self._cpu)
            wrap(torch.utils.data.DataLoader, "__iter__", self._load_data)
            wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._load_data)
        for path, questions in _QUESTIONS.items():
            for name in questions:
                if hasattr(module := sys.modules.get(f"torch.{path}"), name):
                    wrap(module, name, self._ask)

    def _is_watching(self) -> bool:
        return self.is_on and not sys.modules["torch"].compiler.is_compiling()

    def _ask(self, real: Any, *args: Any, **keywords: Any) -> Any:
        if self._is_watching() and not self._seen.asked and _keeps_the_answer(sys._getframe(2)):
            self._seen.asked = self._has_asked = True
        return real(*args, **keywords)

    def _stepped(self, *_: Any) -> None:
        if self._is_watching():
            self._seen.stepped = True

    def _backward(self, real: Any, *args: Any, **keywords: Any) -> Any:
        if self._is_watching():
            self._seen.backward_passes += 1
        return real(*args, **keywords)

    def _load_data(self, real: Any, owner: Any) -> Any:
        """A loader draws on the CPU on any machine, so its draws are told from the others."""
        if not (self._is_watching() and self._random_state):
            return real(owner)
        self._note_draws()
        try:
            return real(owner)
        finally:
            self._random_state = self._random_state and rng.global_streams()["torch"].get()

    def _note_draws(self) -> None:
        if self._random_state and rng.global_streams()["torch"].get() != self._random_state:
            self._seen.drew_in_a_step, self._random_state = True, None

    def _to(self, real: Any, module: Any, *args: Any, **keywords: Any) -> Any:
        result = real(module, *args, **keywords)
        if self._is_watching() and any(map(device_names.is_device, (*args, *keywords.values()))):
            is_spelled_out = _is_given_the_cpu(sys._getframe(2))
            self._note_place(module, device_names.HOST if is_spelled_out else device_names.CHOSEN)
        return result

    def _cpu(self, real: Any, module: Any) -> Any:
        if self._is_watching():
            self._note_place(module, device_names.HOST)
        return real(module)

    def _note_place(self, module: Any, where: str) -> None:
        self._seen.chose_a_device |= where == device_names.CHOSEN
        self._has_asked |= where == device_names.CHOSEN
        for part in (*module.parameters(), *module.buffers()):
            self._placed_now.add(id(part))
            forget = functools.partial(self._places.pop, id(part))
            self._places[id(part)] = weakref.ref(part, forget), where, self._seen

    def place_of(self, tensor: Any) -> tuple[str, TorchActivity] | None:
        """Where a tensor was last moved to, and the activity of the statement that moved it."""
        return self._places[id(tensor)][1:] if id(tensor) in self._places else None

    def _placed_in_training(self, tensor: Any) -> str | None:
        where, seen = self.place_of(tensor) or (None, None)
        return (
            where if seen and (where == device_names.HOST or seen.trained or seen.failed) else None
        )

    @contextlib.contextmanager
    def statement(
        self, code: CodeType, variables: dict[str, Any], seen: TorchActivity
    ) -> Iterator[None]:
        """Record in `seen` what the statement in the block does.

        `variables` is the live namespace.
        """
        outer = self._seen
        self._seen = seen
        self._placed_now = set()
        before = None
        if hasattr(sys.modules.get("torch"), "optim"):
            seen.was_watched = True
            before = self._look_before(code, variables)
            self._random_state = rng.global_streams()["torch"].get()
        try:
            yield
        finally:
            self._note_draws()
            self._seen, self._random_state = outer, None
            if before:
                self._compare(before, variables, seen)
                self._take_a_snapshot(before, variables, seen)

    def _look_before(self, code: CodeType, variables: Mapping[str, Any]) -> _Before:
        mentioned = quick_look.names_in(code)
        own = quick_look.user_variables(variables)
        runs_own_code = any(quick_look.is_the_users(own[name]) for name in mentioned & own.keys())
        if mentioned & quick_look.GIVE_THE_NAMESPACE:
            mentioned |= {text for text in quick_look.texts_in(code) if text in own}
        reached = quick_look.reached_from(mentioned, own)
        used = reached & own.keys()
        if runs_own_code:
            self._seen.module_code = module_code.used_by(map(own.get, used), reached)
        watched = self._stamps.holders(own, used)
        may_change = runs_own_code or mentioned & watched.keys()
        # The user's code may change a record or an object of its own in any way.
        records = {name for name in used if runs_own_code and quick_look.is_a_record(own[name])}
        watched.update({name: [] for name in records - watched.keys()})
        stamps = self._stamps.take(own, watched, used) if may_change else {}
        outlines = {}
        if (
            self._has_asked
            and stamps
            and quick_look.may_train(code, mentioned, {n: own[n] for n in used})
        ):
            outlines = self._outline(own)
        unwatched = used - watched.keys() if self._has_asked else ()
        others = {n: own[n] for n in unwatched if quick_look.is_a_librarys_object(own[n])}
        plain = {name: own[name] for name in unwatched if quick_look.is_a_record(own[name])}
        return _Before(
            identities={name: id(value) for name, value in own.items()},
            used=used,
            stamps=stamps,
            outlines=outlines,
            progress={name: progress_of(value) for name, value in others.items() if stamps},
            surfaces={name: surface_of(value) for name, value in (others | plain).items()},
            names_a_training=quick_look.names_a_training(reached, own),
        )

    def _compare(self, before: _Before, variables: Mapping[str, Any], seen: TorchActivity) -> None:
        """Note which variables the statement has changed in place, or moved to a device."""
        own = quick_look.user_variables(variables)
        same = {name: own[name] for name in own if before.identities.get(name) == id(own[name])}
        stamps = before.stamps
        watched = self._stamps.holders(same, before.used) if stamps or self._placed_now else {}
        watched.update({name: [] for name in stamps.keys() & same.keys() - watched.keys()})
        after = self._stamps.take(same, watched, before.used) if stamps else {}
        seen.changed = {
            name for name in after.keys() & stamps.keys() if after[name] != stamps[name]
        }
        still = before.progress.keys() & same.keys()
        seen.changed |= {name for name in still if progress_of(same[name]) != before.progress[name]}
        for name in before.surfaces.keys() & same.keys():
            then, now = before.surfaces[name], surface_of(same[name])
            if now != then:
                (seen.touched if now.functions == then.functions else seen.changed).add(name)
        if self._placed_now:
            seen.placed = {
                name
                for name, holders in watched.items()
                if any(id(t) in self._placed_now for h in holders for t in tensors_of(h))
            }
        if seen.trained:
            # A hook may have filled a list that the statement does not name.
            seen.changed |= {
                name
                for name in same.keys() & before.outlines.keys()
                if type(same[name]) in (list, dict)
                if not outline.matches(before.outlines[name], same[name])
            }

    def _take_a_snapshot(
        self, before: _Before, namespace: dict[str, Any], seen: TorchActivity
    ) -> None:
        is_long = time.monotonic() - before.began > LONG_LOOP
        may_be_left_out = seen.failed or before.names_a_training or is_long
        if not (seen.trained or (may_be_left_out and self._has_asked)):
            return
        own = quick_look.user_variables(namespace)
        same = {name for name in own if before.identities.get(name) == id(own[name])}
        changed = seen.changed | seen.placed | (own.keys() - same)
        seen.snapshot = self._snapshots.take(namespace, own, changed, before.used)
        outlines = before.outlines
        if seen.failed and not outlines:  # What it has not changed is still as it was before.
            outlines = self._outline({n: own[n] for n in before.stamps.keys() & same - changed})
        seen.snapshot.note_outlines(
            {key: one for key, one in outlines.items() if classes.variable_of(key) in same}
        )

    def pulled(self, namespace: dict[str, Any], pulled: Collection[str]) -> TorchActivity:
        """What a pull of these variables has done, which is like a training elsewhere."""
        seen = TorchActivity()
        if "torch" in sys.modules:
            seen.snapshot = self._snapshots.take(
                namespace, quick_look.user_variables(namespace), pulled
            )
        return seen

    @staticmethod
    @no_collections()
    def _outline(variables: Mapping[str, Any]) -> dict[Any, Outline]:
        parts = outline.outline_of({**variables, **classes.attributes_in(variables)}).get(
            "parts", {}
        )
        return {step[1]: part for step, part in parts.items()}


def _keeps_the_answer(caller: FrameType) -> bool:
    """Whether a question about devices may shape a variable. One in a library's import does not."""
    frame: FrameType | None = caller
    while frame and frame.f_globals.get("__name__") != "__main__":
        module = frame.f_globals.get("__name__", "")
        is_a_librarys_import = (
            frame.f_code.co_name == "<module>" and "-packages" in frame.f_code.co_filename
        )
        if is_a_librarys_import or _ASK_IN_PASSING.match(module):
            return False
        frame = frame.f_back
    return True


def _is_given_the_cpu(caller: FrameType) -> bool:
    """Whether its call is `to("cpu")` or `to(torch.device("cpu"))`, and not `to(device)`."""
    if "cpu" not in caller.f_code.co_consts:
        return False
    earlier = [
        step for step in dis.get_instructions(caller.f_code) if step.offset <= caller.f_lasti
    ]
    for step in reversed(earlier):
        if step.is_jump_target or not re.search("CALL|KW_NAMES", step.opname):
            return not step.is_jump_target and step.opname == "LOAD_CONST" and step.argval == "cpu"
    return False
