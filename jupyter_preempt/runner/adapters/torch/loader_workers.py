"""What runs in a DataLoader's workers, so that new ones can take over from persistent ones.

At the start of each epoch after its first, a worker writes a *report*: its random state, and all that
has changed in its copy of the data set since it was started. A new worker makes the same changes.
A bookmark in the middle of an epoch is a report too: see `worker_bookmarks`.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import mmap
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from ....formats.atomic_files import replacing
from ....formats.run_variables import SCRATCH
from ...background import ownership
from ...flow import frames
from ...state import loose_packs, rng, temporary_state
from ...state.caches import CACHED
from ...state.handles import Handles
from ...state.inplace_restore import KIND, Anchor
from ...state.memory import Span, view_of
from ...state.open_files import writes
from ...state.packing import Packer, Packing
from ...state.registry import CONTENTS, IN_PLACE, UnsaveableError, from_notebook, lookup
from ...state.sentinels import is_installed
from ...state.unpacking import Purpose, Unpacking
from ...system import forked_memory
from ...system.parent_signals import obey_only_parent
from .worker_bookmarks import Fetcher, Plan

_CONTENT = "content", None
_LARGE = 1 << 20  # Bytes. A larger array is read only if its pages may have been written to.
_PATIENCE = 2.0
_LOST = b"lost: "  # Begins a report whose first line names what it lacks.


class Reports:
    """The reports of one set of workers, as the job's process sees them."""

    def __init__(self, workers: int) -> None:
        self.prefix = os.path.join(os.environ[SCRATCH], uuid.uuid4().hex)
        self.workers = workers

    def of(self, epoch: int) -> list[bytes]:
        """Each worker's report from the start of its present epoch."""
        paths = [Path(f"{self.prefix}-{number}-{epoch}") for number in range(self.workers)]
        deadline = time.monotonic() + _PATIENCE
        while not all(map(Path.exists, paths)):
            if time.monotonic() > deadline:
                raise UnsaveableError(
                    "holds a DataLoader whose workers do not report their state",
                    ready=lambda: all(map(Path.exists, paths)),
                )
            time.sleep(0.002)
        return [path.read_bytes() for path in paths]


def warn_of_losses(packer: Packer, reports: list[bytes] | None) -> None:
    """Note a warning if these reports lack state."""
    for report in reports or ():
        if report.startswith(_LOST):
            what = report[len(_LOST) : report.index(b"\n")].decode()
            packer.note(
                "warning",
                f"A DataLoader's persistent worker keeps {what} from epoch to epoch, which cannot "
                "be saved, so the result may differ after an eviction. Set persistent_workers=False.",
            )


class _OwnCopy:
    """A worker's data set and collate function, with their code and the globals that it uses."""

    def __init__(self, dataset: Any, collate: Any, most_objects: float) -> None:
        began = time.monotonic()
        self._roots = dataset, collate
        self._namespace = frames.notebook()
        self._anchor: Anchor | None = None
        self._failure = ""
        try:
            if most_objects:
                self._record(most_objects)
        except Exception as error:  # A data set can hold anything.
            self._anchor, self._failure = None, f"its data set ({error!r})"
        self.seconds = time.monotonic() - began

    def _record(self, most_objects: float) -> None:
        self._homes, code = _used_by(self._roots)
        self._globals = {key: home[key[1]] for key, home in self._homes.items()}
        roots = {"loop": self._roots, "globals": self._globals, "code": code}
        self._anchor = Anchor(roots, lambda f: bool(frames.unwrap(f)), (), most_objects)
        self._is_shared = forked_memory.shared_test()
        arrays = filter(_is_memory, self._anchor.objects())
        self._digests = {id(array): self._digest(array) for array in arrays}

    def _spans(self, array: Any) -> list[Span]:
        return Packer(Packing(self._namespace, lenient=True, trial=True)).add(array).every_span()

    def _digest(self, array: Any) -> bytes:
        """A value that changes when the array is written to."""
        digest = hashlib.sha256()
        if not getattr(array, "is_cpu", True):
            return b""
        content = lookup(CONTENTS, type(array))
        has_objects = getattr(getattr(array, "dtype", None), "hasobject", False)
        is_read = has_objects or getattr(array, "nbytes", 0) <= _LARGE
        parts = content(array) if content and is_read else None
        for part in parts or ():
            if type(part) is list:
                part = pickle.dumps(list(map(id, part)))
            digest.update(part if type(part) in (memoryview, bytes) else repr(part).encode())
        for span in () if parts else self._spans(array):
            view = view_of(span.address, span.size, span.owner)
            start = -span.address % mmap.PAGESIZE
            end = span.size - (span.address + span.size) % mmap.PAGESIZE
            if end > start and forked_memory.is_still_inherited(span.address + start, end - start):
                digest.update(bytes(view[:start]) + bytes(view[end:]))
            elif not self._is_shared(span.address):
                digest.update(view)
        return digest.digest()

    def _has_changed(self, array: Any) -> bool:
        """Whether this worker has written to it. Shared memory is saved by the job's process."""
        if self._digests.get(id(array)) == self._digest(array):
            return False
        return not any(self._is_shared(span.address) for span in self._spans(array))

    def report(self) -> bytes:
        """The random state and the changes so far."""
        lost, pack = [self._failure], None
        try:
            pack = loose_packs.take(self._pack(lost)[0]) if self._anchor else None
        except Exception as error:
            lost.append(f"its data set ({error!r})")
        content = pickle.dumps((rng.capture(), {}, pack))
        named = ", ".join(filter(None, lost)).replace("\n", " ")
        return b"%s%s\n%s" % (_LOST, named.encode(), content) if named else content

    def bookmark(self, stream: Any, is_strict: bool, largest: int) -> bytes | None:
        """A report that has a `stream` too. None if it has over `largest` bytes, or lacks state.

        If it `is_strict`, even what is taken for a connection counts as state.
        """
        if not self._anchor:
            return None
        lost: list[str] = []
        try:
            packer, has_gaps = self._pack(lost)
            if packer.add(stream).size() > largest:
                return None
            pack = loose_packs.take(packer)
        except Exception:  # A data set can hold anything.
            return None
        is_writing = any(map(writes, packer.found.get("open file", ())))
        if lost or is_writing or "warning" in packer.found or (is_strict and has_gaps):
            return None
        return pickle.dumps((rng.capture(), {}, pack))

    def _pack(self, lost: list[str]) -> tuple[Packer, bool]:
        """The changes, and whether any is left out. Those that matter are named in `lost`."""
        anchor = self._anchor
        assert anchor
        packing = Packing(self._namespace, anchored=anchor.paths)

        def is_left_out(value: Any, name: str) -> bool:
            try:
                return any(map(writes, Packer(packing).add(value).found.get("open file", ())))
            except UnsaveableError:
                if hasattr(type(value), "__next__"):  # Anything else is taken for a connection.
                    lost.append(f"`{name}`")
                return True

        self._globals.update({k: home[k[1]] for k, home in self._homes.items() if k[1] in home})
        changes = anchor.changes(is_left_out)
        for path, changed, _ in changes:
            value = anchor.resolve(path)
            if _is_memory(value) and not self._has_changed(value):
                changed.pop(_CONTENT, None)
        real = [change for change in changes if change[2] or change[1].keys() - {KIND}]
        packer = Packer(packing).add(real)
        return packer, any(spared for _, _, spared in real)

    def take_over(self, report: bytes) -> Any:
        """Make the changes that an earlier worker has reported. Returns its stream, if it has one."""
        content = report.partition(b"\n")[2] if report.startswith(_LOST) else report
        streams, attributes, *packs = pickle.loads(content)
        pack, stream = packs[0] if packs else None, None
        temporary_state.apply_portable(self._roots, attributes)  # From an older checkpoint.
        if pack and self._anchor:
            handles = Handles(self._namespace)
            unpacking = Unpacking(self._namespace, Purpose.RESUME, handles=handles)
            unpacking.anchored = self._anchor.resolve
            reader = loose_packs.reader(unpacking, pack)
            changes = reader.load()
            with contextlib.suppress(EOFError):
                stream = reader.load()
            self._anchor.apply(changes)
            for path, changed, _ in changes:
                if _CONTENT in changed:  # It has to be in each later report too.
                    self._digests.pop(id(self._anchor.resolve(path)), None)
            for key, home in self._homes.items():
                home[key[1]] = self._globals[key]
            unpacking.finish()
        rng.restore({name: state for name, state in streams.items() if name != "cuda"})
        return stream


def _is_memory(value: Any) -> bool:
    """Whether it is an array or the like, whose content is left out of a report until it changes."""
    return bool(lookup(IN_PLACE, type(value))) and type(value) not in (CACHED, ContextVar)


def _used_by(roots: Any) -> tuple[dict[tuple[str, str], dict[str, Any]], dict[str, Any]]:
    """The homes of the globals that `roots` lead to, also through each other, and the user's code."""
    homes: dict[tuple[str, str], dict[str, Any]] = {}
    code: dict[str, Any] = {}
    waiting = [roots]
    while waiting:
        found, met = ownership.used_around(waiting.pop())
        waiting += [home[key[1]] for key, home in found.items() if key not in homes]
        homes.update(found)
        for value in met:
            if type(value) is ModuleType:
                if not is_installed(vars(value).get("__file__")):
                    code[value.__name__] = vars(value)
            elif from_notebook(value) or not is_installed(_file_of(value)):
                code.setdefault(f"{value.__module__}:{value.__qualname__}", value)
    return homes, code


def _file_of(definition: Any) -> Any:
    return getattr(sys.modules.get(getattr(definition, "__module__", "")), "__file__", None)


def worker_main(
    loop: Callable[..., None],
    prefix: str,
    is_persistent: bool,
    epoch: int,
    taken_over: tuple[int, list[bytes] | None],
    plan: Plan | None,
    *arguments: Any,
) -> None:
    """Run a worker's `loop`, whose first epoch has the number `epoch`.

    `taken_over` is an epoch, and the reports of earlier workers from its start. With a `plan`,
    the worker sends a `Delivery` for each batch.
    """
    obey_only_parent()
    create_fetcher = dataloader._DatasetKind.create_fetcher
    own: _OwnCopy | None = None

    def at_epoch_start(kind: Any, dataset: Any, collates: bool, collate: Any, drop: bool) -> Any:
        nonlocal epoch, own
        number = data.get_worker_info().id
        is_first = own is None
        most_objects = math.inf if is_persistent else plan.most_objects if plan else 0
        own = own or _OwnCopy(dataset, collate, most_objects)
        start = plan.starts[number] if plan and plan.starts and is_first else None
        if not is_first:
            Path(f"{prefix}-{number}-{epoch}").unlink(missing_ok=True)
            epoch += 1
        reports = taken_over[1] if epoch == taken_over[0] else None
        if reports and not (start and start.bookmark):
            own.take_over(reports[number])
        if not is_first:
            try:
                with replacing(Path(f"{prefix}-{number}-{epoch}")) as file:
                    file.write(reports[number] if reports else own.report())
            except OSError:
                pass  # A full disk puts checkpoints off; it must not end the job.
        fetcher = create_fetcher(kind, dataset, collates, collate, drop)
        return Fetcher(fetcher, own, number, start) if plan else fetcher

    dataloader._DatasetKind.create_fetcher = staticmethod(at_epoch_start)
    loop(*arguments)
