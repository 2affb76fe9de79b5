"""Captures a cell: plans its bundle from the kernel's variables and history."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ..environments.loaded import loaded_libraries
from ..formats.bundle import BundleManifest
from ..formats.errors import PreemptError
from ..formats.secrets import Secrets
from ..model.recipe import Recipe
from ..model.records import CellFacts
from ..model.spec import Spec
from ..model.suggest import did_you_mean
from ..runner.cell import process_settings
from ..runner.cell.prelude import answer
from ..runner.checkpointing import load_adapters
from ..runner.devices.handover import PLACED
from ..runner.rewrite import names
from ..runner.rewrite.clock_flow import ClockFlow
from ..runner.rewrite.program import Role, Section
from ..runner.rewrite.reach import Reach
from ..runner.rewrite.resumable_body import rewrite
from ..runner.rewrite.sources import Source
from ..runner.rewrite.syntax import parse_at
from ..runner.state import clocks, rng, variables
from ..runner.state.fingerprint import Fingerprint, fingerprint, loose_fingerprint
from ..runner.state.memory import size_of
from ..runner.state.packing import Packer, Packing
from ..runner.state.round_trip import RoundTrips
from ..runner.state.unsaved_parts import UnsavedParts
from ..runner.system import machine
from . import (
    checks,
    device_placement,
    left_out_notes,
    lineage,
    origin,
    progress,
    recipe,
    scripts,
    surroundings,
)
from .checks import Code
from .contents import Contents
from .credentials import Credentials
from .dataflow import sweeping
from .dataflow.effects import Analysis, is_trainable
from .dataflow.send_or_replay import LARGE, TransferPlan, TransferPlanner
from .dataflow.slicing import CannotReplayError, Slice
from .dataflow.sweeping import Influence
from .draft import Draft
from .files import Files, named_in
from .items import (
    data_places,
    file_items,
    in_place_notes,
    refuse_if_too_large,
    unnamed_items,
    variable_items,
)
from .kernel import translate
from .kernel.history import History, Statement, star_names
from .kernel.quick_look import GIVE_THE_NAMESPACE
from .kernel.recorder import Run
from .kernel.values import Values
from .libraries import LibraryNotes
from .library_set_up import LibrarySetUp
from .lineage import EarlierJob
from .mirror import Mirror
from .modules import LocalModules, imported_by
from .plain_values import is_plain
from .prelude_text import PreludeText
from .protection import protection
from .resume_notes import resume_notes, threads_left_behind


@dataclass
class Kernel:
    """The variables and history that a cell is captured from. For a notebook file, it is empty."""

    namespace: dict[str, Any] = field(default_factory=lambda: {"__name__": "__main__"})
    hidden: dict[str, Any] = field(default_factory=dict)  # IPython's own names in the namespace.
    history: History = field(default_factory=History)
    at_submit: Run = field(default_factory=lambda: Run({}, os.getcwd()))
    live: bool = False


@dataclass
class Request:
    """A cell to capture, with its options and the earlier jobs that bear on it."""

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
    swept: Sequence[str] = ()
    may_be_rented: bool = False  # One of its profiles has machines that the user does not trust.


@dataclass
class Captured:
    """A planned bundle, and what the job's record keeps about its cell."""

    draft: Draft
    facts: CellFacts
    checkpoint: str | None = None  # The one that `--from` goes on from.
    recipe: Recipe = field(default_factory=Recipe)


@contextlib.contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Restore the random states afterwards: a `__getstate__` or an import may draw numbers."""
    states = rng.capture()
    try:
        yield
    finally:
        rng.restore(states)


def capture_cell(kernel: Kernel, request: Request) -> Captured:
    """Plan the bundle for a cell. Raises if the cell could not run as a job."""
    with _keeping_random_states(), progress.doing("finding what the cell needs"):
        return _Capture(kernel, request).run()


class _Capture:
    def __init__(self, kernel: Kernel, request: Request) -> None:
        self._kernel = kernel
        self._request = request
        self._spec = request.spec
        self._history = kernel.history
        self._parent = request.after or request.edit_of
        text = translate.for_job(request.text, request.label, request.first_line)
        if request.swept:
            self._history = sweeping.varied(kernel.history, request.swept)
            text = sweeping.with_swept(text, request.first_line, request.swept)
        self._source = Source(request.label, request.first_line, text, "", "", kernel.history.flags)
        self._body = parse_at(text, request.first_line)
        self._variables = {
            name: value
            for name, value in variables.globals_of(kernel.namespace).items()
            if kernel.hidden.get(name, self) is not value or re.fullmatch(r"_\d*", name)
        }
        for name in request.swept:
            if not self._history.binder(name):
                self._variables.pop(name, None)
        self._values = Values(self._variables, Packing(kernel.namespace))
        self._analysis = Analysis(self._history, self._variables)
        self._setups = _current_setups(self._history)
        self._library_set_up: list[Statement] = []
        self._notes: list[str] = []
        self._influence = None
        if request.swept:
            self._influence = Influence(
                self._history, self._analysis, self._variables, request.swept
            )
            self._notes += self._influence.notes

    def run(self) -> Captured:
        spec = self._spec
        request = self._request
        for name in sorted({*spec.send, *spec.replay} - self._variables.keys()):
            hint = did_you_mean(name, self._variables)
            raise PreemptError(f"There is no variable `{name}` to send or replay.{hint}")
        if both := set(spec.send) & set(spec.replay):
            raise PreemptError(f"`{min(both)}` is given to both --send and --replay. Choose one.")
        needs = self._needs()
        contents, modules = self._plan(needs)
        if statements := self._set_up_of(contents).statements():
            self._library_set_up = list(filter(self._can_be_replayed, statements))
            contents, modules = self._plan(needs)
        if state := self._module_state(contents, modules):
            contents, modules = self._plan({**needs, **dict.fromkeys(state, False)})
        while self._drop_snapshots_with_secrets(contents):
            contents, modules = self._plan({**needs, **dict.fromkeys(state, False)})
        modules.refuse_if_edited()
        if self._influence:
            reaching = {read.name for found in contents.inspections for _, read in found.reads}
            reaching.update(read.name for setup in self._setups for read in setup.reads)
            self._notes += self._influence.refuse_if_unused(
                self._body, self._source.text, reaching, spec.send
            )
        self._refuse_stale(contents, needs)
        self._refuse_undefined(contents)
        captured = self._assemble(contents, modules)
        draft = captured.draft
        start = None
        if request.edit_of:
            start = origin.edit_of(request.edit_of, contents, draft.manifest, spec.send)
        elif request.after:
            start = origin.after(request.after, contents, self._analysis, spec.send)
        if start:
            draft.manifest.origin = start.description
            captured.checkpoint = start.checkpoint
            self._notes += start.notes
        tracked = modules.tracked()
        trees = [*contents.trees, *tracked.values()]
        reach = Reach(trees)
        plan = rewrite(contents.prepared_body(), self._source, reach)
        functions = scripts.functions_in({file.name: file for file in tracked})
        functions += contents.functions().values()
        values = [self._variables[name] for name in contents.needed & self._variables.keys()]
        libraries = LibraryNotes(trees, draft.manifest.imports, values)
        draft.ranks = libraries.settle_ranks(spec, draft.manifest)
        is_alone = draft.ranks * spec.nodes == 1
        draft.protection = protection(plan, stops_in_calls=is_alone)
        is_covered = libraries.train or bool(draft.protection and is_alone)
        self._notes += resume_notes(plan, functions, reach, self._variables, is_covered, is_alone)
        self._notes += threads_left_behind(contents, self._analysis)
        self._notes += libraries.notes(is_alone, draft.manifest.env)
        draft.notes = list(dict.fromkeys(map(draft.secrets.hide, self._notes)))
        captured.recipe = recipe.of_a_cell(draft, contents, self._analysis)
        return captured

    def _needs(self) -> dict[str, bool]:
        """For each name that the cell may read, whether it surely does."""
        needs: dict[str, bool] = {}
        for read in names.reads(self._body):
            needs[read.name] = needs.get(read.name, False) or read.certain
        possible = names.read_names(translate.hidden_code(self._body))
        if needs.keys() & GIVE_THE_NAMESPACE:
            possible |= named_in(self._body)
        return {**dict.fromkeys(sorted(possible & self._variables.keys()), False), **needs}

    def _plan(self, needs: dict[str, bool]) -> tuple[Contents, LocalModules]:
        spec = self._spec
        large = min(LARGE, self._spec.max_bundle)
        origins = self._influence.of if self._influence else {}
        swept = {
            name: min(found) for name, found in origins.items() if found and name in self._variables
        }
        planner = TransferPlanner(
            self._history,
            self._analysis,
            self._values,
            spec.send,
            spec.replay,
            large,
            spec.max_bundle,
            swept,
        )
        transfer = planner.plan(needs, [*self._setups, *self._library_set_up], named_in(self._body))
        contents = Contents(self._source, self._history, self._values, transfer)
        contents.extra_modules = self._set_up_of(contents).modules(contents.trees)
        return contents, LocalModules(contents.imports())

    def _environment(self, contents: Contents) -> tuple[Credentials, dict[str, str | None]]:
        inherited, may_be_rented = self._request.inherited_secrets, self._request.may_be_rented
        return surroundings.environment(contents, self._spec, inherited, may_be_rented)

    def _drop_snapshots_with_secrets(self, contents: Contents) -> bool:
        """True if the plan has used one that holds a secret."""
        plan = contents.transfer.rebuild
        if not (plan and plan.handovers.snapshots):
            return False
        secrets = Secrets(self._environment(contents)[0].values)
        dropped = [snapshot.drop_groups_with(secrets) for snapshot in plan.handovers.snapshots]
        return any(dropped)

    def _set_up_of(self, contents: Contents) -> LibrarySetUp:
        return LibrarySetUp(self._history, self._analysis, self._variables, contents.imports())

    def _can_be_replayed(self, statement: Statement) -> bool:
        try:
            Slice(self._history, self._analysis, self._values, frozenset()).include(statement)
        except CannotReplayError as error:
            self._notes.append(
                f"{statement.place} sets a library up, and the job cannot repeat that, because "
                f"{error}. If the job needs it, run that cell again."
            )
            return False
        return True

    def _module_state(self, contents: Contents, modules: LocalModules) -> list[str]:
        """Add what the notebook has set on the job's modules as variables. Returns their names."""
        used = {name.partition(".")[0] for name in contents.imports()} | set(modules.locations)
        state = variables.module_state(self._variables, self._history.assigned, modules.loaded())
        self._variables.update({n: v for n, v in state.items() if re.split(r"[.:]", n)[0] in used})
        return [name for name in state if name in self._variables]

    def _refuse_stale(self, contents: Contents, needs: dict[str, bool]) -> None:
        request = self._request
        code = lineage.digest(self._body)
        indirect = {read.name for found in contents.inspections for _, read in found.reads}
        reads = {name for name, certain in needs.items() if certain}
        reads |= indirect - set(names.bindings(self._body))
        reads -= {
            *self._spec.send,
            *contents.transfer.swept,
            *request.swept,
            *(self._parent.variables if self._parent else ()),
        }
        others = [job for job in request.unpulled if job.record.cell.code != code]
        self._notes += lineage.refuse_stale(
            reads, others, self._history, self._values, request.name
        )

    def _refuse_undefined(self, contents: Contents) -> None:
        code = self._code_to_check(contents)
        nodes = [node for piece in code for node in names.in_scope(piece.tree)]
        stars = [star_names(node) for node in nodes if isinstance(node, ast.ImportFrom)]
        if None not in stars:  # An `import *` of an unknown module may define anything.
            defined = self._defined_on_the_worker(contents).union(*filter(None, stars))
            self._notes += checks.refuse_undefined(
                code, self._variables, defined, self._history.lacked_a_gpu
            )
        spec = self._spec
        if not (spec.python or spec.requirements or spec.image or spec.setup or self._setups):
            checks.refuse_missing_modules(self._source.label, self._body)

    def _defined_on_the_worker(self, contents: Contents) -> set[str]:
        """The names that the job will have even if the kernel does not."""
        defined = set(self._request.swept)
        defined.update(name for statement in self._setups for name in statement.binds)
        if self._parent:
            defined.update(self._parent.variables)
        if contents.transfer.rebuild:
            defined.update(contents.transfer.rebuild.slice.made)
        return defined

    def _code_to_check(self, contents: Contents) -> list[Code]:
        """The cell, the setup cells, and the notebook's functions and classes that it uses."""
        reads = [pair for found in contents.inspections for pair in found.reads]
        code = [Code(self._source.label, self._body)]
        code += [Code(setup.label, setup.nodes) for setup in self._setups]
        code += [
            Code(source.label, [source.node()], {read.name for of, read in reads if of == source})
            for source in contents.sources
            if "." not in source.path
        ]
        return code

    def _assemble(self, contents: Contents, modules: LocalModules) -> Captured:
        kernel = self._kernel
        spec = self._spec
        transfer = contents.transfer
        files = Files(Path(kernel.at_submit.cwd), self._request.store)
        if self._parent:
            files.visit(Path(self._parent.manifest.workdir["origin"]))
        surroundings.gather_files(files, contents, modules, spec.include)
        files.leave_to_data(data_places(spec))
        prelude = PreludeText(self._history, self._analysis, self._values, transfer)
        first = [*map(sweeping.assignment, self._request.swept)]
        prelude.write(files.root, kernel.at_submit, first, contents.extra_modules)
        credentials, env = self._environment(contents)
        secrets = Secrets(credentials.values)
        packing = Packing(kernel.namespace, secrets, named=self._values.named(transfer.replayed))
        mirror = Mirror(files, spec, self._request.store)
        manifest = BundleManifest(mirror.plan(), env=env, flags=self._history.flags)
        self._describe_imports(manifest, contents, modules, files.root)
        cell = Section(Role.CELL, self._source.text, self._source.label, self._source.line)
        draft = Draft(manifest, files, mirror, secrets, [*prelude.sections, cell])
        devices = device_placement.notes(contents, self._analysis)
        draft.items = variable_items(contents, prelude.imported, devices) + file_items(files)

        self._pack_variables(draft, contents, prelude, packing)
        self._pack_process_state(draft, contents, prelude, packing)
        self._pack_clocks(draft, modules, packing)
        draft.seeded = any("seed" in name.lower() for name in self._history.called)
        facts = self._facts(contents)
        self._describe_kernel(manifest, transfer, packing)
        device_placement.describe_rebuild(manifest, contents, self._analysis, set(facts.changes))
        manifest.sys_path = self._search_path(modules, files)
        if spec.gpus:
            self._notes += left_out_notes.notes(contents, self._analysis, self._body)
            self._notes += device_placement.scalers_made_in_training(contents)
        draft.items += unnamed_items(mirror)
        self._notes += credentials.note() + in_place_notes(files, spec) + mirror.notes()
        return Captured(draft, facts)

    def _describe_imports(
        self, manifest: BundleManifest, contents: Contents, modules: LocalModules, root: Path
    ) -> None:
        imports = contents.imports() | imported_by(modules.trees)
        packages = {name.partition(".")[0] for name in imports}
        manifest.imports = sorted(packages - modules.locations.keys())
        manifest.loaded = loaded_libraries(manifest.imports) if self._kernel.live else {}
        manifest.modules = [os.path.relpath(file, root) for file in modules.tracked()]
        manifest.adapters = load_adapters.registered()

    def _pack_variables(
        self, draft: Draft, contents: Contents, prelude: PreludeText, packing: Packing
    ) -> None:
        """Serialize the variables that are sent, together where they share memory."""
        self._notes += self._check_saving(contents, sorted(prelude.loaded))
        for number, group in enumerate(contents.groups(sorted(prelude.loaded))):
            content = {name: self._variables[name] for name in group}
            content[PLACED] = device_placement.seen_places(contents, group)
            with progress.doing(f"packing {group[0]}"):
                packer = Packer(packing).add(content)
                draft.packs[f"group {number}"] = packer.parts()
            draft.manifest.pack_of.update(dict.fromkeys(group, f"group {number}"))
            self._notes += packer.found.get("warning", [])
        total = sum(map(size_of, draft.packs.values()))
        total += sum(item.bytes or 0 for item in file_items(draft.files))
        refuse_if_too_large(total, self._spec.max_bundle, draft.items)

    def _check_saving(self, contents: Contents, sent: list[str]) -> list[str]:
        """Try whether the values come back as they are. Returns notes on what does not."""
        found = [self._values.inspect(name, contents.transfer.replayed) for name in sent]
        examples = [value for inspection in found for value in inspection.noted("example")]
        wait = RoundTrips().start(examples, self._values.packing)
        return UnsavedParts(self._values.packing, self._place_of).messages(
            [part for inspection in found for part in inspection.noted("left out")],
            wait() if wait else [],
            {name: self._variables[name] for name in sent},
        )

    def _place_of(self, name: str) -> str | None:
        binder = self._history.binder(name)
        return binder.place if binder and binder.nodes else None

    def _pack_process_state(
        self, draft: Draft, contents: Contents, prelude: PreludeText, packing: Packing
    ) -> None:
        """Serialize what is in no variable, such as libraries' settings and random states."""
        settings = process_settings.capture(self._history.called) if self._kernel.live else {}
        draft.packs["settings"] = Packer(packing).add(settings).parts()
        for key, states in prelude.random.items():
            draft.packs[f"random {key}"] = Packer(packing).add(states).parts()
        for key, draws in prelude.draws.items():
            draft.packs[f"draws {key}"] = Packer(packing).add(draws).parts()
        if plan := contents.transfer.rebuild:
            draft.packs.update(plan.handovers.packs)
            for key, facts in device_placement.facts_for(plan).items():
                draft.packs[key] = Packer(packing).add(facts).parts()

    def _pack_clocks(self, draft: Draft, modules: LocalModules, packing: Packing) -> None:
        """Serialize the kernel's clocks, and where its code keeps readings of them, if it does."""
        history = [node for statement in self._history.statements for node in statement.nodes]
        trees = [*history, *self._body, *modules.tracked().values()]
        if self._kernel.live and (readings := ClockFlow(trees).summary()):
            draft.packs[clocks.CLOCKS] = (
                Packer(packing).add((clocks.at_a_submit(), readings)).parts()
            )

    def _search_path(self, modules: LocalModules, files: Files) -> list[list[str]]:
        root = files.root
        return [
            [place, os.path.relpath(path, root) if path.is_relative_to(root) else str(path)]
            for place, path in modules.search_path(files.cwd)
            if self._kernel.live or path == files.cwd
        ]

    def _describe_kernel(
        self, manifest: BundleManifest, transfer: TransferPlan, packing: Packing
    ) -> None:
        """Put into the manifest what the worker compares its values and its machine with."""
        for name in sorted(transfer.main.from_kernel | set(transfer.replayed)):
            with progress.doing(f"taking a checksum of {name}"):
                found = Fingerprint(self._variables[name], packing)
            manifest.fingerprints[name] = found.digest
            if found.partial and name in transfer.replayed:
                self._notes.append(
                    f"`{name}` is made again on the worker, because {transfer.replayed[name]}. That "
                    "part of it cannot be compared with the kernel's."
                )
        manifest.places = {n: at for n in manifest.fingerprints if (at := self._place_of(n))}
        manifest.plain = [name for name in manifest.fingerprints if is_plain(self._variables[name])]
        manifest.rebuilt = sorted(transfer.main.made | {n for s in self._setups for n in s.binds})
        manifest.depends_on = transfer.depends_on
        for name in filter(self._history.binder, self._request.swept):
            manifest.swept[name] = self._values_given(name)
        for name in sorted({*transfer.replayed, *transfer.depends_on} & self._variables.keys()):
            manifest.checksums[name] = fingerprint(self._variables[name], packing, quick=True)
        for name in sorted(transfer.replayed.keys() & self._variables.keys()):
            manifest.loose_checksums[name] = loose_fingerprint(self._variables[name], packing)
            manifest.unsendable += [name] if self._values.inspect(name).problem else []
        for probe in sorted(transfer.probes):
            manifest.probes[probe] = answer(probe, self._kernel.namespace)
        manifest.random = {
            n: fingerprint(s, packing) for n, s in self._kernel.at_submit.random.items()
        }
        if not self._kernel.live:
            manifest.random = {"seed": uuid.uuid4().hex}
        manifest.assigned = sorted(self._history.assigned)
        manifest.graph_nodes = device_placement.graph_nodes() if self._kernel.live else 0
        manifest.called = process_settings.setters_among(self._history.called)
        manifest.machine = machine.describe() if self._kernel.live else {}

    def _values_given(self, name: str) -> str:
        """The kernel's value of a swept name, or "" if the notebook has given it several."""
        binders = [s for s in self._kernel.history.statements if name in s.binds]
        same = len({ast.unparse(node) for s in binders for node in s.nodes}) == 1
        return repr(self._variables.get(name)) if same else ""

    def _facts(self, contents: Contents) -> CellFacts:
        effects = self._analysis.of_code(self._body)
        changes = {*names.bindings(self._body), *effects.rebinds, *effects.mutates}
        for group in contents.groups(sorted(contents.needed)) if effects.trains else ():
            if changes.intersection(group):
                changes.update(name for name in group if is_trainable(self._variables[name]))
        imports = [n for tree in self._body for n in ast.walk(tree) if isinstance(n, ast.alias)]
        changes -= set(names.bindings(imports))
        changes = {
            name for name in changes if not isinstance(self._variables.get(name), ModuleType)
        }
        changes -= set(self._request.swept)
        if self._parent:
            changes |= self._parent.changes
        return CellFacts(
            code=lineage.digest(self._body),
            changes=sorted(changes),
            origins=lineage.origins(self._history, contents.needed | changes),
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
