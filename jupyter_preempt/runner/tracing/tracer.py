"""The tracer's process: passes each call to its handler, and answers the job's requests."""

from __future__ import annotations

import collections
import contextlib
import os
import time
import traceback

from ...formats.event_log import read_events
from ...formats.json_files import read_json
from ...formats.run_variables import TRACE
from ..outside import reads, segments
from ..outside.journal import Journal
from ..outside.places import Places
from ..outside.reads import InputChangedError, Reads, Times
from ..system import tracer_requests as requests
from ..workdir import real_copies
from . import ptrace
from .changing import Changing
from .hiding import Hiding
from .looking import Looking
from .paths import Paths, Where
from .programs import Programs
from .ptrace import Afterwards, Call, ClosedError
from .reports import Reports
from .run import Run
from .two_names import TwoNames
from .witness import Witness

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class Tracer:
    """Serves one of the job's processes and all that it starts."""

    def __init__(self, run: Run, name: str, pid: int) -> None:
        self._run = run
        self._name = name
        self._pid = pid
        self._reports = Reports(run.layout, run.attempt, run.secrets)
        warn = self._reports.warn
        self._paths = Paths(run.workdir, run.lasting)
        places = Places([run.layout.root, run.bundle.folder, run.workdir.base])
        two_names = TwoNames(run.workdir, warn)
        self._looking = Looking(self._paths, places, two_names, run, warn)
        self._changing = Changing(self._paths, places, two_names, run.layout, warn)
        self.witness = self._changing.witness = Witness.of(run)
        self._programs = programs = Programs(self._paths, run.layout, self._copy_inputs, warn)
        self._handlers = {**self._looking.handlers, **self._changing.handlers, **programs.handlers}
        self._handlers.update(dict.fromkeys(("open", "creat", "openat"), self._open))
        self._looking_away: collections.Counter[int] = collections.Counter()

    def serve(self) -> None:
        """Return once all the traced processes have ended."""
        try:
            ptrace.follow(self._handle, self._ended, self._interrupted)
            if self._changing.journal:
                with contextlib.suppress(OSError):
                    self._changing.journal.close()
        except InputChangedError as error:
            self._reports.fail(str(error))
        except Exception as error:  # The job must not go on unguarded.
            traceback.print_exc()
            self._reports.fail(
                f"The job's file tracer has failed: {error!r}. Please report that. To go on without "
                f"it, resume the job with --env {TRACE}=0"
            )

    def _interrupted(self, thread: int, dies: bool) -> None:
        if self.witness:
            self.witness.interrupted(thread, dies)

    def _ended(self, thread: int) -> None:
        self._looking_away.pop(thread, None)
        if thread == self._pid:  # The attempt monitor waits for the job's output to be closed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def _handle(self, call: Call) -> Afterwards | None:
        if self._looking_away.get(call.thread) and call.name not in ("open", "openat"):
            return None
        try:
            return self._handlers[call.name](call)
        except ClosedError:
            self._programs.leaves_our_sight(call)
            return None
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            return call.refuse(error.errno or 0)
        except OSError as error:
            self._reports.warn(
                "refused",
                f"The job cannot be given its own copy of {error.filename or 'a file'}, which it is "
                f"about to change: {error.strerror}. The original is untouched. If the job only reads "
                f"the file, open it read-only. Or else make room in {self._run.workdir.base}.",
            )
            return call.refuse(error.errno or 0)

    def _open(self, call: Call) -> Afterwards | None:
        where = Where(0, 1) if call.name == "openat" else Where(None, 0)
        text = call.text(where.path)
        if text.startswith(requests.PREFIX):
            request, _, number = text[len(requests.PREFIX) :].partition("/")
            self._answer(call.thread, request, int(number) if number.isdecimal() else 0)
            return call.refuse(requests.DONE)
        if self._looking_away.get(call.thread):
            return None
        path = self._paths.named_in(call, where, text)
        flags = call.integer(where.path + 1)
        if call.name == "creat":
            flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        if flags & _WRITES or (flags & os.O_CREAT and not os.path.exists(path)):
            return self._open_to_write(call, self._paths.to_change(call, where, path), flags)
        return self._looking.open(call, path, where.path + 1)

    def _open_to_write(self, call: Call, path: str, flags: int) -> Afterwards | None:
        """SQLite and `numpy.memmap` open an input for writing too, and may only read it."""
        is_read_too = flags & os.O_RDWR and not flags & os.O_TRUNC
        if is_read_too and os.path.isfile(path):
            self._looking.about_to_read(call.thread, path)
        return self._changing.open(call, path, flags)

    def _answer(self, thread: int, request: str, number: int) -> None:
        if request == requests.LOOK_AWAY:
            self._looking_away[thread] += 1
        elif request == requests.LOOK_AGAIN:
            self._looking_away[thread] -= 1
        elif request == requests.BEGIN:
            self._begin(is_undone=bool(number))
        elif request == requests.HIDE:
            listed = read_json(self._run.layout.hidden(self._run.attempt)) if number else {}
            hiding = Hiding(listed.get("folders"), listed.get("ahead", ()))
            self._looking.hiding = self._changing.hiding = hiding
        elif request == requests.MARK:
            self._mark(number)

    def _begin(self, is_undone: bool) -> None:
        """The job's own code is about to run. `is_undone`: it goes by checkpoints that we take."""
        run = self._run
        first, _ = read_events(run.layout.events(min(run.layout.attempt_numbers())), about=1)
        now = time.time_ns()
        times = Times(
            run.workdir.plan["submitted"], int(first[0].time * 1e9) if first else now, now
        )
        has_copies = run.settings.away or run.workdir.root != run.lasting.root
        log = reads.log_of(run.layout, run.attempt, self._name)
        noted = Reads(log, times, has_copies, self._reports.warn)
        noted.stops = is_undone
        noted.data = tuple(f"{name}/" for name in run.settings.fingerprints)
        noted.look_for_the_missing()
        self._looking.reads = self._changing.reads = noted
        if is_undone:
            self._mark(0)

    def _mark(self, count: int) -> None:
        segment = segments.folder_of(self._run.layout, (self._run.attempt, count), self._name)
        if self._looking.reads:
            self._looking.reads.mark = count
        if self._changing.journal is None:
            self._changing.journal = Journal(segment, self._reports.warn)
            return
        try:
            self._changing.journal.mark(segment)
        except OSError as error:
            self._reports.warn(
                "not noted",
                "A resume may not undo the job's changes to files outside its folder, since they could "
                f"not be noted: {error.strerror}. Free some space in {self._run.layout.root}.",
            )

    def _copy_inputs(self, reason: str) -> None:
        try:
            real_copies.replace_links(self._run.workdir, reason, lambda t: self._reports.warn(t, t))
        except real_copies.NoRoomError as error:
            self._reports.fail(str(error))
