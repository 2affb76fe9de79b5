"""The machines that a job on pods has had: `machines.json` in its folder."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

from ..formats.errors import DamagedFileError
from ..formats.json_files import checking, read_json, write_json
from .records import Worker, changed
from .spare_copies import spare_of, write_spare
from .spec import Stored

ASKED = "asked"  # Written before it is rented, so that it can be found after a crash.
READY = "ready"
KEPT = "kept"  # Out of use, but it may hold the only copy of something.
RELEASED = "released"
_SAVING = threading.Lock()


class Machine(Stored):
    """One rented or listed machine of a job's."""

    name: str
    number: int
    state: str = ASKED
    address: str | None = None
    id: str | None = None  # The provider's.
    kind: str | None = None
    boot: str = ""  # The provider's mark of its last start. Each start has a host key of its own.
    unanswered: float | None = None  # When a request to create it was sent and got no answer.
    price: float = 0.0  # Dollars an hour.
    on_demand: float | None = None  # What it would cost if it could not be taken away.
    since: float = 0.0
    until: float | None = None
    contacted: bool = False
    worker: Worker | None = None  # Set once it has been made ready for the job.
    python: str = ""
    volume: str | None = None  # The id of a network volume that was made for it alone.
    is_trusted: bool = False
    is_watched: bool = False  # Its watchdog has proved that it can end its bill.
    is_unread: bool = False  # It was lost, and what it left in the bucket is yet to be fetched.
    only_deliver: bool = False  # It was started again only so that its files can be downloaded.
    doomed: bool = False
    step: int = 0  # How far the job had come when this was last heard from.
    note: str = ""  # Why it is kept.

    def cost(self, now: float) -> float:
        """The dollars that it has cost until now, or until it was released."""
        return self.price * max(0.0, (self.until or now) - self.since) / 3600


class Machines:
    """Reads and writes a job's `machines.json`.

    While the job is active, only its supervisor writes.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "machines.json"
        self.all = _read_either(self._path)
        self.in_memory = False  # Set by a process that is to change nothing on the disk.

    def in_use(self) -> list[Machine]:
        """The job's current machine, and then the one that may replace it."""
        return [machine for machine in self.all if machine.state in (ASKED, READY)]

    def kept(self) -> list[Machine]:
        """The unused machines that are still held, since one may have the only copy of a file."""
        return [machine for machine in self.all if machine.state == KEPT]

    def spent(self) -> float:
        """The dollars that all of the job's machines have cost."""
        return sum(machine.cost(time.time()) for machine in self.all)

    def save(self, machine: Machine, **fields: object) -> Machine:
        """Change these fields in the machine's stored entry, or add one. Returns the entry."""
        with _SAVING:
            return self._save(machine, fields)

    def _save(self, machine: Machine, fields: dict[str, object]) -> Machine:
        known = next((m for m in self.all if m.number == machine.number), None)
        machine = changed(known or machine, **fields)
        every = [machine if m is known else m for m in self.all] + ([] if known else [machine])
        if every != self.all:
            if not self.in_memory:
                content = {"machines": [m.model_dump(mode="json") for m in every]}
                write_json(self._path, content)
                write_spare(self._path, content)
            self.all = every
        return machine


def _read_either(path: Path) -> list[Machine]:
    """Read the file, or its spare copy if it is damaged or has gone."""
    try:
        return _read(path)
    except (FileNotFoundError, DamagedFileError) as error:
        with contextlib.suppress(FileNotFoundError, DamagedFileError):
            return _read(spare_of(path))
        if isinstance(error, FileNotFoundError):
            return []
        raise


def _read(path: Path) -> list[Machine]:
    with checking(path):
        return [Machine.model_validate(entry) for entry in read_json(path)["machines"]]
