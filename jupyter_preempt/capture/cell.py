"""Captures a cell: plans its bundle from the kernel's variables and history."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ..model.records import CellFacts
from ..model.spec import Spec
from ..model.suggest import did_you_mean
from ..runner import machine
from ..runner.bundle import Manifest
from ..runner.code import names
from ..runner.code.program import Role, Section
from ..runner.code.reach import Reach
from ..runner.code.rewrite import rewrite
from ..runner.code.sources import Source, Sources
from ..runner.code.syntax import parse_at
from ..runner.code.watching import prepare
from ..runner.formats import PreemptError
from ..runner.prelude import answer
from ..runner.secrets import Secrets
from ..runner.state import ambient, groups, rng, variables
from ..runner.state.fingerprint import Fingerprint, fingerprint
from ..runner.state.memory import size_of
from ..runner.state.packing import Packer, Packing
from ..runner.state.registry import type_name
from . import checks, lineage, translate
from .credentials import Credentials
from .draft import Draft, Item, file_items, refuse_if_too_large
from .effects import Analysis, is_trainable
from .files import Files, named_in
from .history import History, Statement, star_names
from .lineage import EarlierJob
from .listing import Listing
from .modules import LocalModules, imported_by
from .recorder import Run
from .travel import LARGE, Planner, Travel
from .values import Values, is_plain


@dataclass
class Kernel:
    """What a cell is captured from. A notebook file is submitted from an empty one."""

    namespace: dict[str, Any] = field(default_factory=lambda: {"__name__": "__main__"})
    hidden: dict[str, Any] = field(default_factory=dict)  # IPython's own names in the namespace.
    history: History = field(default_factory=History)
    now: Run = field(default_factory=lambda: Run({}, os.getcwd()))
    live: bool = False


@dataclass
class Request:
    text: str
    label: str
    first_line: int
    spec: Spec
    store: Path
    name: str | None = None
    unpulled: Sequence[EarlierJob] = ()  # Newest first.
    after: EarlierJob | None = None
    edit_of: EarlierJob | None = None
    inherited_secrets: dict[str, str] = field(default_factory=dict)  # The parent's state has them.


@dataclass
class Captured:
    draft: Draft
    facts: CellFacts
    checkpoint: str | None = None  # The one that `--from` goes on from.


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """A user's `__getstate__`, or an import that capture makes, may draw random numbers."""
    states = rng.capture()
    try:
        yield
    finally:
        rng.restore(states)


def capture_cell(kernel: Kernel, request: Request) -> Captured:
    with _leaving_no_trace():
        return _Capture(kernel, request).run()


class _Capture:
    def __init__(self, kernel: Kernel, request: Request) -> None:
        self._kernel = kernel
        self._request = request
        self._spec = request.spec
        self._history = kernel.history
        self._parent = request.after or request.edit_of
        self._text = translate.for_job(request.text, request.label, request.first_line)
        self._body = parse_at(self._text, request.first_line)
        self._source = Source(
            request.label, request.first_line, self._text, "", "", kernel.history.flags
        )
        self._variables = {
            name: value
            for name, value in variables.globals_of(kernel.namespace).items()
            if kernel.hidden.get(name, self) is not value or re.fullmatch(r"_\d*", name)
        }
        self._values = Values(self._variables, Packing(kernel.namespace))
        self._analysis = Analysis(self._history, self._variables)
        self._setups = _current_setups(self._history)
        self._notes: list[str] = []

    def run(self) -> Captured:
        spec, request = self._spec, self._request
        for name in (*spec.send, *spec.replay):
            if name not in self._variables:
                raise PreemptError(
                    f"There is no variable `{name}` to send or "
                    f"replay.{did_you_mean(name, self._variables)}"
                )
        if both := set(spec.send) & set(spec.replay):
            raise PreemptError(f"`{min(both)}` is given to both --send and --replay. Choose one.")
        needs = self._needs()
        planner = Planner(
            self._history,
            self._analysis,
            self._values,
            spec.send,
            spec.replay,
            min(LARGE, spec.max_bundle),
        )
        travel = planner.plan(needs, self._setups)
        modules = LocalModules(self._imports(travel))
        if state := self._module_state(travel, modules):
            travel = planner.plan({**needs, **dict.fromkeys(state, False)}, self._setups)
            modules = LocalModules(self._imports(travel))
        modules.refuse_if_edited()
        self._check(travel, needs)
        captured = self._assemble(travel, modules)
        self._relate(captured, travel)
        if not request.edit_of:
            self._notes += self._resume_notes(travel)
        captured.draft.notes = list(dict.fromkeys(map(captured.draft.secrets.hide, self._notes)))
        return captured

    def _needs(self) -> dict[str, bool]:
        needs: dict[str, bool] = {}
        for read in names.reads(self._body):
            needs[read.name] = needs.get(read.name, False) or read.certain
        possible = names.read_names(translate.hidden_code(self._body))
        if needs.keys() & {"globals", "locals", "vars"}:
            possible |= named_in(self._body)
        return {**dict.fromkeys(sorted(possible & self._variables.keys()), False), **needs}

    def _statements(self, travel: Travel) -> list[Statement]:
        chosen = travel.main.statements | (travel.rebuild.statements if travel.rebuild else set())
        return sorted(chosen, key=lambda statement: statement.index)

    def _inspections(self, travel: Travel) -> list[Any]:
        needed = sorted((travel.main.from_kernel | travel.main.made) & self._variables.keys())
        return [self._values.inspect(name, travel.replayed) for name in needed]

    def _sources(self, travel: Travel) -> list[Source]:
        return list(dict.fromkeys(s for found in self._inspections(travel) for s in found.sources))

    def _trees(self, travel: Travel) -> list[ast.AST]:
        """All the notebook code that the job has."""
        replayed = [node for statement in self._statements(travel) for node in statement.nodes]
        return [*self._body, *replayed, *(source.node() for source in self._sources(travel))]

    def _imports(self, travel: Travel) -> set[str]:
        found = imported_by(self._trees(travel))
        for inspection in self._inspections(travel):
            found.update(inspection.noted("module"))
            found.update(kind.__module__ for kind in inspection.noted("type"))
        for name in travel.main.from_kernel:
            binder = self._history.binder(name)
            found |= imported_by(binder.nodes) if binder and binder.is_import else set()
        return {name for name in found if isinstance(name, str)}

    def _module_state(self, travel: Travel, modules: LocalModules) -> list[str]:
        """Adds, as variables, what the notebook has set on the modules that the job uses."""
        used = {name.partition(".")[0] for name in self._imports(travel)} | set(modules.locations)
        state = variables.module_state(self._variables, self._history.assigned, modules.loaded())
        self._variables.update({n: v for n, v in state.items() if re.split(r"[.:]", n)[0] in used})
        return [name for name in state if name in self._variables]

    def _check(self, travel: Travel, needs: dict[str, bool]) -> None:
        request = self._request
        defined = set(self._parent.variables if self._parent else ())
        defined.update(name for statement in self._setups for name in statement.binds)
        code = [(request.label, self._body), *((s.label, s.nodes) for s in self._setups)]
        code += [(s.label, [s.node()]) for s in self._sources(travel) if "." not in s.path]
        reads = {name for name, certain in needs.items() if certain}
        reads |= {r.name for i in self._inspections(travel) for _, r in i.reads} - {
            *names.bindings(self._body)
        }
        reads -= {*self._spec.send, *(self._parent.variables if self._parent else ())}
        others = [
            job for job in request.unpulled if job.record.cell.code != lineage.digest(self._body)
        ]
        self._notes += lineage.refuse_stale(
            reads, others, self._history, self._values, request.name
        )
        stars = [
            star_names(n)
            for _, tree in code
            for n in names.in_scope(tree)
            if isinstance(n, ast.ImportFrom)
        ]
        if None not in stars:
            defined.update(name for star in stars for name in star or ())
            self._notes += checks.refuse_undefined(code, self._variables, defined)
        if not (self._spec.python or self._spec.setup or self._setups):
            checks.refuse_missing_modules(request.label, self._body)

    def _assemble(self, travel: Travel, modules: LocalModules) -> Captured:
        listing = Listing(self._history, self._analysis, self._values, travel)
        files = self._files(travel, modules)
        listing.write(files.root, self._kernel.now)
        credentials, env = self._credentials(travel)
        secrets = Secrets(credentials.values)
        packing = Packing(
            self._kernel.namespace, secrets, named=self._values.named(travel.replayed)
        )
        manifest = Manifest(files.plan(), env=env, flags=self._history.flags)
        cell = Section(Role.CELL, self._text, self._request.label, self._request.first_line)
        draft = Draft(manifest, files, secrets, [*listing.sections, cell])
        draft.items = self._items(travel, listing) + file_items(files)

        memory = self._values.memory(sorted(listing.loaded), travel.replayed)
        for number, group in enumerate(groups.groups_of(memory)):
            packer = Packer(packing).add({name: self._variables[name] for name in group})
            draft.packs[f"group {number}"] = packer.parts()
            manifest.pack_of.update(dict.fromkeys(group, f"group {number}"))
            self._notes += packer.found.get("warning", [])
        total = sum(map(size_of, draft.packs.values())) + sum(
            i.bytes or 0 for i in file_items(files)
        )
        refuse_if_too_large(total, self._spec.max_bundle, draft.items)
        settings = ambient.capture(self._history.called) if self._kernel.live else {}
        draft.packs["settings"] = Packer(packing).add(settings).parts()
        for key, states in listing.random.items():
            draft.packs[f"random {key}"] = Packer(packing).add(states).parts()
        draft.seeded = any("seed" in name.lower() for name in self._history.called)
        self._describe(manifest, travel, packing)
        manifest.sys_path = [
            [
                place,
                os.path.relpath(path, files.root) if path.is_relative_to(files.root) else str(path),
            ]
            for place, path in modules.search_path(files.cwd)
            if self._kernel.live or path == files.cwd
        ]
        self._notes += credentials.note()
        self._notes += [
            f"{item.name} is too large to copy, so the job reads it where it is. Leave it as it is "
            "until the job has ended."
            for item in draft.items
            if item.bytes is None and item.kind in ("file", "folder")
        ]
        return Captured(draft, self._facts(travel))

    def _describe(self, manifest: Manifest, travel: Travel, packing: Packing) -> None:
        for name in sorted(travel.main.from_kernel | set(travel.replayed)):
            found = Fingerprint(self._variables[name], packing)
            manifest.fingerprints[name] = found.digest
            if found.partial and name in travel.replayed:
                self._notes.append(
                    f"`{name}` is made again on the worker, because {travel.replayed[name]}. That "
                    "part of it cannot be compared with the kernel's."
                )
        manifest.plain = [name for name in manifest.fingerprints if is_plain(self._variables[name])]
        manifest.rebuilt = sorted(travel.main.made | {n for s in self._setups for n in s.binds})
        manifest.of_the_machine = sorted(
            set(travel.of_the_machine) - set(self._facts(travel).changes)
        )
        manifest.depends_on = travel.depends_on
        for probe in sorted({probe for probes in travel.depends_on.values() for probe in probes}):
            manifest.probes[probe] = answer(probe, self._kernel.namespace)
        manifest.random = {n: fingerprint(s, packing) for n, s in self._kernel.now.random.items()}
        manifest.assigned, manifest.called = (
            sorted(self._history.assigned),
            ambient.setters_among(self._history.called),
        )
        manifest.machine = machine.describe() if self._kernel.live else {}

    def _facts(self, travel: Travel) -> CellFacts:
        effects = self._analysis.of_code(self._body)
        needed = travel.main.from_kernel | travel.main.made
        changes = {*names.bindings(self._body), *effects.rebinds, *effects.mutates}
        if effects.trains:
            for group in groups.groups_of(self._values.memory(needed, travel.replayed)):
                if changes.intersection(group):
                    changes.update(name for name in group if is_trainable(self._variables[name]))
        changes -= set(
            names.bindings(
                n for n in ast.walk(ast.Module(self._body, [])) if isinstance(n, ast.alias)
            )
        )
        changes = {n for n in changes if not isinstance(self._variables.get(n), type(sys))}
        if self._parent:
            changes |= self._parent.changes
        return CellFacts(
            code=lineage.digest(self._body),
            changes=sorted(changes),
            origins=lineage.origins(self._history, needed | changes),
        )

    def _files(self, travel: Travel, modules: LocalModules) -> Files:
        files = Files(Path(self._kernel.now.cwd), self._request.store)
        cwds = {
            files.cwd,
            *(Path(s.run.cwd) for s in self._statements(travel) if s.run and s.run.cwd),
        }
        for folder in (
            *cwds,
            *([Path(self._parent.manifest.workdir["origin"])] if self._parent else ()),
        ):
            files.visit(folder)
        for pattern in self._spec.include:
            files.include(pattern)
        for file in modules.files:
            files.copy(file)
        texts = named_in([*self._trees(travel), *modules.trees])
        for inspection in self._inspections(travel):
            held = list(inspection.packer.objects().values())
            held += [item for value in held if type(value) in (list, tuple) for item in value[:1]]
            texts.update(str(v) for v in held if isinstance(v, (str, Path)))
        files.find(texts, sorted(cwds))
        return files

    def _credentials(self, travel: Travel) -> tuple[Credentials, dict[str, str | None]]:
        """The secrets, and the other environment variables that the user has set."""
        credentials, trees = Credentials(self._spec.secret), self._trees(travel)
        credentials.values = {**self._request.inherited_secrets, **credentials.values}
        original = psutil.Process().environ()
        texts = [
            statement.text for statement in self._history.statements if "env" in statement.text
        ]
        typed = set(re.findall(r"\w+", "\n".join(texts)))
        changed = {
            n: os.environ.get(n)
            for n in sorted({*os.environ, *original})
            if os.environ.get(n) != original.get(n)
        }
        env = credentials.sift({**changed, **self._spec.env})
        credentials.sift(
            {
                name: os.environ[name]
                for name in sorted((named_in(trees) | typed) & os.environ.keys())
            }
        )
        credentials.scan_code(trees)
        logins = [s for s in self._history.statements if "login" in s.text]
        credentials.scan_code([node for s in logins for node in s.nodes], logins_only=True)
        for name in sorted(travel.main.from_kernel):
            value = self._variables[name]
            credentials.scan_value(
                name, vars(value) if is_plain(value) and hasattr(value, "__dict__") else value
            )
        return credentials, {
            name: v for name, v in env.items() if name in typed or name in self._spec.env
        }

    def _items(self, travel: Travel, listing: Listing) -> list[Item]:
        items = []
        sent = sorted(travel.main.from_kernel - set(listing.imported))
        mates = {
            n: g for g in groups.groups_of(self._values.memory(sent, travel.replayed)) for n in g
        }
        for name in sent:
            value, inspection = self._variables[name], self._values.inspect(name, travel.replayed)
            is_source = (
                inspection.sources and type_name(value) in ("function", "type")
            ) or isinstance(value, type)
            how = "as source" if is_source else "by value"
            if others := [other for other in mates[name] if other != name]:
                how += f", together with {', '.join(others)}"
            if name in travel.rebuilt:
                how += f"; replayed if {' or '.join(travel.depends_on[name])} differs on the worker"
            kind = "class" if isinstance(value, type) else type_name(value)
            items.append(Item(name, kind, inspection.size, how))
        for name in sorted(travel.main.made):
            reason = travel.replayed.get(name)
            kind = type_name(self._variables[name]) if reason else ""
            items.append(
                Item(name, kind, None, f"by replay: {reason}" if reason else "by %%preempt_setup")
            )
        return items

    def _functions(self, travel: Travel) -> dict[str, Source]:
        """The job's functions and methods by path, the cell's own last."""
        found = Sources()
        for source in self._sources(travel):
            found.learn(source)
        for statement in self._statements(travel):
            found.add(statement.label, statement.line, statement.text, self._history.flags)
        found.add(self._source.label, self._source.line, self._text, self._history.flags)
        return {source.path: source for source in found if not source.is_class}

    def _prepared(self) -> list[ast.stmt]:
        return [prepare(node, self._source) for node in parse_at(self._text, self._source.line)]

    def _resume_notes(self, travel: Travel) -> list[str]:
        reach = Reach(self._trees(travel))
        plan = rewrite(self._prepared(), self._source, reach)
        return checks.resume_notes(
            plan, list(self._functions(travel).values()), reach, self._variables
        )

    def _relate(self, captured: Captured, travel: Travel) -> None:
        """Say in the manifest how the job starts from its parent."""
        parent, manifest = self._parent, captured.draft.manifest
        if parent is None:
            return
        needed = travel.main.from_kernel | travel.main.made
        if self._request.after:
            newer = {
                n for n in self._variables if lineage.made_since(self._history, parent.record, n)
            }
            newer = {n for n in newer if not self._was_pulled(n)} | set(self._spec.send)
            lineage.refuse_split_sharing(
                parent.variables - newer, needed, self._values, parent, "--after"
            )
            manifest.origin = {
                "kind": "after",
                "folder": parent.manifest.workdir["origin"],
                "newer": sorted(newer & (needed | parent.variables)),
                "missing": sorted(names.read_names(self._trees(travel)) - self._variables.keys()),
                "reseeded": self._reseeded(parent),
            }
            self._notes += [
                f"`{name}` is taken from this kernel, where it is newer than job {parent.name}."
                for name in sorted(newer & needed & parent.changes)
            ]
            return
        captured.checkpoint, checkpoint = lineage.fitting_checkpoint(
            parent, self._prepared(), self._source, self._trees(travel), self._functions(travel)
        )
        saved, before = set(checkpoint.details["variables"]), parent.manifest.fingerprints
        lineage.refuse_split_sharing(saved, needed, self._values, parent, "--from")
        manifest.origin = {"kind": "from", "fingerprints": before, "work": str(parent.work)}
        differing = [
            n
            for n in sorted(saved & before.keys())
            if manifest.fingerprints.get(n, before[n]) != before[n]
        ]
        ignored = [
            name
            for name in differing
            if (
                (name not in manifest.plain or name in parent.changes)
                and not callable(self._variables[name])
            )
            or (is_trainable(self._variables[name]) and not isinstance(self._variables[name], type))
        ]
        self._notes.append(f"Going on from step {checkpoint.step} of job {parent.name}.")
        if ignored:
            self._notes.append(
                f"Taken from the checkpoint, although this kernel's differ: {', '.join(ignored)}."
            )

    def _was_pulled(self, name: str) -> bool:
        binder = self._history.binder(name)
        return bool(
            binder
            and binder.cell.pulled
            and not self._analysis.changers(name, binder.index + 1, sys.maxsize)
        )

    def _reseeded(self, parent: EarlierJob) -> list[str]:
        """The generators that go on from the kernel's state and not from the parent's last one."""
        start = self._history.submits.get(parent.record.id)
        if start is None:
            return []
        since = self._history.statements[start:]
        return sorted(
            {name for s in since if s.run and self._analysis.of(s).seeds for name in s.run.drew}
        )


def _current_setups(history: History) -> list[Statement]:
    """The setup cells, without those that were run again or whose names are all bound anew."""
    setups = [statement for statement in history.statements if statement.cell.setup]
    current = []
    for index, setup in enumerate(setups):
        later = setups[index + 1 :]
        again = any(
            s.text == setup.text or (s.cell.id and s.cell.id == setup.cell.id) for s in later
        )
        outdated = setup.binds and all(history.binder(name) is not setup for name in setup.binds)
        if not (again or outdated):
            current.append(setup)
    return current
