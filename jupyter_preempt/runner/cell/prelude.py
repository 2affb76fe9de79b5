"""Runs the sections of `job.py` that come before the cell. They reach this as `_job`."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib
import inspect
import os
import sys
import time
from collections.abc import Iterable
from types import CodeType
from typing import Any

from ...formats.bundle import Bundle, BundleManifest
from ...formats.errors import PreemptError
from ..background import activities
from ..devices.handover import PLACED
from ..devices.rebuild import Rebuild
from ..flow import runtime
from ..rewrite import compiler, instrument_calls, names, program, syntax
from ..rewrite.edits import only_shows
from ..rewrite.program import Role, Section
from ..rewrite.sources import SOURCES, Source, where
from ..state import rng, variables
from ..state.clocks import CLOCKS
from ..state.fingerprint import fingerprint, loose_fingerprint
from ..state.packing import Packing
from ..state.unpacking import Unpacker, Unpacking
from ..system import machine
from ..workdir.working_folder import Workdir
from . import capturing, display, process_settings, scripts
from .shell import Shell


class Prelude:
    """Brings a new process to the kernel's state, by running `job.py` up to the cell.

    The text of `job.py` calls the public methods as `_job.name`, so they cannot be renamed.
    """

    def __init__(
        self,
        bundle: Bundle,
        manifest: BundleManifest,
        workdir: Workdir,
        unpacking: Unpacking,
        swept: dict[str, str],
    ) -> None:
        self._bundle = bundle
        self._manifest = manifest
        self._workdir = workdir
        self._unpacking = unpacking
        self._namespace = unpacking.namespace
        self._swept = swept
        self._loaded: dict[str, Any] = {}
        self._sent: dict[str, int] = {}  # The id of each value that has come from the kernel.
        self._objects: list[Any] = []
        self._answers: dict[str, bool] = {}
        self.rebuild = Rebuild(manifest, unpacking, self._read_pack, self.differing)
        self._timers: list[float] = []
        self._loop: Any = None
        self.shell = Shell()
        self.trees: list[ast.AST] = []
        self.cell_source: Source
        self.cell: list[ast.stmt] = []

    def prepare(self) -> None:
        """Make the user's modules ready to be tracked. Call it before `run`."""
        setattr(builtins, syntax.RUNTIME, runtime)
        builtins._job = self  # type: ignore[attr-defined]
        SOURCES.prepare = instrument_calls.prepare
        self.trees += [
            node
            for name in self._manifest.modules
            for node in SOURCES.add_module(os.path.normpath(self._workdir.root / name))
        ]

    def run(self) -> None:
        """Run the sections before the cell, and parse the cell into `cell` and `cell_source`."""
        if self._manifest.script is not None:
            self._read_script(sys.argv[self._manifest.script :])
            return
        self._namespace["get_ipython"] = self.shell.get
        self._extend_path()
        os.chdir(self._workdir.cwd)
        text = self._unpacking.secrets.reveal(self._bundle.program.read_text(encoding="utf-8"))
        for section in program.read(text):
            if not self._runs(section):
                continue
            source, body = self._parse(section)
            if section.role is Role.CELL:
                self.cell_source, self.cell = source, _keeping_last_values(body, section)
                continue
            execute = functools.partial(self.execute, compiler.compile_top_level(body, source))
            if section.role is Role.REBUILD and section.label != "<job>":
                self.rebuild.run(where(section.label, section.line), names.bindings(body), execute)
            else:
                execute()
        self._loaded.clear()

    def _runs(self, section: Section) -> bool:
        if section.role is Role.REBUILD:
            return self.rebuild.is_under_way
        return section.role is Role.CELL or not self.rebuild.is_done

    def _read_script(self, words: list[str]) -> None:
        path, text = scripts.enter(self._namespace, words)
        self._manifest.flags = scripts.without_futures(ast.parse(text).body)[1]
        self.cell_source, body = self._parse(Section(Role.CELL, text, path))
        self.cell = scripts.without_futures(body)[0]

    def _extend_path(self) -> None:
        def entries(place: str) -> list[str]:
            paths = [p for at, p in self._manifest.sys_path if at == place]
            return [os.path.normpath(self._workdir.root / path) for path in paths]

        packages = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
        middle = min(packages, default=len(sys.path))
        sys.path[middle:middle] = entries("before packages")
        sys.path[:] = [*entries("first"), *sys.path, *entries("last")]

    def _parse(self, section: Section) -> tuple[Source, list[ast.stmt]]:
        label = section.label
        if label != "<job>":
            label = SOURCES.show(label, section.line, section.text)
        source = Source(label, section.line, section.text, "", "", self._manifest.flags)
        self.trees += SOURCES.add(label, section.line, section.text, source.flags)
        body = [
            instrument_calls.prepare(n, source) for n in syntax.parse_at(section.text, section.line)
        ]
        if section.role is not Role.CELL:
            for node in body:
                if isinstance(node, ast.Assign):
                    node.value = instrument_calls.watched(
                        node.value, source, instrument_calls.Use.ITERATED
                    )
        return source, body

    def execute(self, code: CodeType) -> None:
        """Run code in the job's namespace, with an event loop if it has a top-level `await`."""
        result = eval(code, self._namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            import asyncio

            self._loop = self._loop or asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
            self._loop.run_until_complete(result)

    def _pack(self, key: str) -> Any:
        if key not in self._loaded:
            with self.rebuild.values.sparing_classes():
                self._loaded[key] = self._read_pack(key, self._unpacking)
        return self._loaded[key]

    def _read_pack(self, key: str, unpacking: Unpacking) -> Any:
        unpacker = Unpacker(unpacking, self._bundle.pieces, self._manifest.packs[key])
        loaded = unpacker.load()
        if CLOCKS in self._manifest.packs and type(loaded) is dict and PLACED in loaded:
            self._objects += unpacker.objects()
            self._sent.update({name: id(value) for name, value in loaded.items()})
        return loaded

    def is_as_sent(self, name: str, value: Any) -> bool:
        """Whether a variable has the kernel's value, and not one that was made here."""
        return self._sent.get(name) == id(value)

    def take_objects(self) -> list[Any]:
        """All the objects that have come from the kernel, if it reads a clock. Works once."""
        objects, self._objects = self._objects, []
        return objects

    def load(self, *wanted: str) -> None:
        """Bind variables to the values that the kernel had."""
        for name in wanted:
            variables.bind(self._namespace, name, self._pack(self._manifest.pack_of[name])[name])
            self.rebuild.note_loaded(name)
        self._unpacking.finish()

    def modules(self, *wanted: str) -> None:
        """Import modules that the kernel had. One that this worker lacks fails only if it is used."""
        for name in wanted:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

    def swept(self, name: str) -> Any:
        """The value that a swept name has in this member of the sweep."""
        return ast.literal_eval(self._swept[name])

    def check_if_as_in_the_kernel(self, *replayed: str) -> None:
        """`check` variables that come from swept names, if this member has the kernel's values."""
        if self._manifest.swept.items() <= self._swept.items():
            self.check(*replayed)

    def random(self, key: str) -> None:
        """Set the random generators to a state that was recorded in the kernel."""
        rng.restore(self._pack(f"random {key}"))

    def settings(self) -> None:
        """Apply the kernel's process settings: see `process_settings`."""
        process_settings.restore(self._pack("settings"))

    def cd(self, folder: str) -> None:
        """Change to a folder that is given relative to the working folder's root."""
        os.chdir(self._workdir.root / folder)

    def check(self, *replayed: str) -> None:
        """Raise if a rebuilt variable differs from the kernel's, unless the machine explains that."""
        activities.let_run_ahead()
        packing = Packing(self._namespace, self._unpacking.secrets)
        for name in replayed:
            if (
                fingerprint(self._namespace[name], packing, quick=True)
                == self._manifest.checksums[name]
            ):
                continue
            loosely = loose_fingerprint(self._namespace[name], packing)
            if loosely == self._manifest.loose_checksums.get(name):
                continue
            probes = self.differing(self._manifest.depends_on.get(name, ()))
            if not probes:
                can_be_sent = name not in self._manifest.unsendable
                other = (
                    f"pass --send {name}" if can_be_sent else "make it inside the submitted cell"
                )
                raise PreemptError(
                    f"`{name}` was rebuilt on the worker, but is not what it is in the kernel. "
                    "The statements that made it depend on something else too: a file that has "
                    "changed, the clock, or a random state from before the extension was loaded. "
                    f"Run its cells again and resubmit, or {other}."
                )
            if others := [probe for probe in probes if not machine.is_about_devices(probe)]:
                self._unpacking.warn(
                    f"`{name}` differs from the kernel's, because {others[0]} does."
                )

    def differing(self, probes: Iterable[str]) -> list[str]:
        """Those of the probes, such as `os.cpu_count()`, that give other values than in the kernel."""
        probes = list(probes)
        for probe in set(probes) - self._answers.keys():
            self._answers[probe] = answer(probe, self._namespace) != self._manifest.probes[probe]
        return [probe for probe in probes if self._answers[probe]]

    def capture(self, **streams: bool) -> capturing.CapturedOutput:
        """Begin a `%%capture`."""
        return capturing.begin(**streams)

    def end_capture(self) -> None:
        """End it, after the figures that the cell has left open."""
        display.show_figures()
        capturing.end()

    def show_last_value(self) -> None:
        """Show the value of the last line of the cell that has just run, if it has one."""
        if (value := self._namespace.pop(syntax.RESULT, None)) is not None:
            display.display(value)

    def end_cell(self) -> None:
        """Between two cells of a notebook file."""
        self.show_last_value()
        display.show_figures()

    def tic(self) -> None:
        """Start the clock of a `%%time`."""
        self._timers.append(time.monotonic())

    def toc(self) -> None:
        """Print the time since the matching `tic`."""
        if self._timers:  # Not when the job has resumed in between.
            print(f"Wall time: {time.monotonic() - self._timers.pop():.3g} s")


def _keeping_last_values(body: list[ast.stmt], section: Section) -> list[ast.stmt]:
    """Assign the value of the last line to `RESULT`, also in each cell of a notebook file."""
    rows, changed = section.text.split("\n"), list(body)
    for index, node in enumerate(body):
        if not isinstance(node, ast.Expr):
            continue
        if index + 1 < len(body):
            is_last = ast.unparse(body[index + 1]) == "_job.end_cell()" and not only_shows(node)
            row = rows[(node.end_lineno or node.lineno) - section.line].encode()
            is_shown = is_last and not row[node.end_col_offset :].lstrip().startswith(b";")
        else:
            is_shown = not section.text.endswith(";")
        if is_shown:
            (changed[index],) = syntax.statements(
                f"{syntax.RESULT} = value", node, value=node.value
            )
    return changed


def answer(probe: str, namespace: dict[str, Any]) -> str:
    """A digest of what an expression such as `os.cpu_count()` gives here."""
    try:
        ask = {machine.DEVICES: machine.devices, machine.CARD: machine.card}.get(probe)
        value = ask() if ask else repr(eval(probe, namespace))
    except Exception as error:  # `os.environ["X"]` may be missing, which is an answer too.
        value = type(error).__name__
    return fingerprint(value, Packing(namespace))
