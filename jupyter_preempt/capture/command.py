"""Captures a command line or a shell script."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from ..formats.bundle import BundleManifest
from ..formats.errors import PreemptError
from ..formats.secrets import Secrets
from ..model.spec import Spec
from ..runner.checkpointing import load_adapters
from ..runner.launcher.processes import is_script_of_a_shell
from ..runner.resume.explicit_loop import ALONE
from ..runner.rewrite.program import Role, Section
from ..runner.workdir.external_checkpoints import NEWEST
from . import project_layout, scripts
from .credentials import Credentials
from .draft import Draft
from .files import Files, named_in
from .items import data_places, file_items, in_place_notes, refuse_if_too_large, unnamed_items
from .libraries import LibraryNotes
from .mirror import Mirror
from .modules import imported_by


def capture_command(command: list[str], spec: Spec, store: Path) -> Draft:
    """Plan the bundle of a job that runs a command: its files, its secrets, and how it resumes."""
    cwd = Path.cwd()
    _refuse_if_missing(command[0], spec, cwd)
    credentials = Credentials(spec.secret)
    env = credentials.sift(spec.env)
    credentials.scan_command(command)

    start = scripts.start_of(command)
    script = scripts.file_of(command[start:]) if start else ""
    files = _files_named(command, script, spec, store)
    imports, trees = _follow_scripts(files, cwd)
    uses_loop = _uses_explicit_loop(command, trees.values())
    libraries = LibraryNotes(list(trees.values()), imports)
    # None unless the script's loops are rewritten to resume, as a cell's are.
    tracking = None
    is_alone = spec.nodes == 1 and (spec.ranks or (spec.gpus.count if spec.gpus else 1)) <= 1
    if not (uses_loop or spec.watch):
        tracking = scripts.tracking_of(script, trees, libraries, is_alone)
    files.leave_to_data(data_places(spec))
    items = file_items(files)
    refuse_if_too_large(sum(item.bytes or 0 for item in items), spec.max_bundle, items)

    mirror = Mirror(files, spec, store)
    items += unnamed_items(mirror)

    notes = credentials.note() + in_place_notes(files, spec) + mirror.notes()
    prepare = project_layout.setup_script(cwd, command)
    if prepare:
        notes.append(f"{prepare} is sourced before the command, in each attempt.")
    manifest = BundleManifest(
        mirror.plan(), command=command, prepare=prepare, imports=imports, env=env
    )
    draft = Draft(
        manifest, files, mirror, Secrets(credentials.values), [_comment(command)], items=items
    )
    if tracking is None:
        draft.notes = notes + _untracked_notes(command, spec, uses_loop)
        draft.ranks = spec.ranks or 1
        manifest.has_explicit_loop = uses_loop
    else:
        used = scripts.imported_from(script, trees)
        packages = {name.partition(".")[0] for name in imported_by(used)}.intersection(imports)
        draft.protection = tracking.protection
        draft.notes = notes + tracking.notes + LibraryNotes(used, packages).notes(is_alone, env)
        draft.ranks = libraries.settle_ranks(spec, manifest)
        manifest.script = start
        manifest.modules = [
            os.path.relpath(path, files.root) for path in trees if path != cwd / script
        ]
        manifest.random = {"seed": uuid.uuid4().hex}
        manifest.adapters = load_adapters.registered()
    return draft


def _refuse_if_missing(program: str, spec: Spec, cwd: Path) -> None:
    has_own_environment = spec.setup or spec.away or spec.image or spec.requirements
    if not (shutil.which(program) or has_own_environment or project_layout.is_project(cwd)):
        raise PreemptError(
            f"Cannot run `{program}`: it is not on the PATH, and is not an executable file. "
            "Give its path, or start it with its interpreter, as in `python train.py`."
        )


def _files_named(command: list[str], script: str, spec: Spec, store: Path) -> Files:
    """Choose the files that `--include` or any word of the command names."""
    cwd = Path.cwd()
    files = Files(cwd, store)
    for pattern in spec.include:
        files.include(pattern)
    if project_layout.is_project(cwd):
        project_layout.add_files(files)
    words = {word for part in command for word in re.split(r"[\s=;<>|&'\"]+", part)}
    files.find({*command, *words}, [cwd])
    if "-m" in command:
        files.find([script, script.partition("/")[0]], [cwd])
    return files


def _uses_explicit_loop(command: list[str], trees: Iterable[ast.Module]) -> bool:
    """Whether the command saves its own state with `preempt.loop()`."""
    return any("preempt.loop(" in part for part in command) or any(
        "jupyter_preempt" in imported_by([tree]) and "loop(" in ast.unparse(tree) for tree in trees
    )


def _untracked_notes(command: list[str], spec: Spec, uses_loop: bool) -> list[str]:
    """Say what an eviction does to a command whose loops are not rewritten."""
    if spec.watch and uses_loop:
        raise PreemptError("This script saves itself with preempt.loop(). Leave out --watch.")
    if uses_loop:
        has_ranks = spec.nodes * (spec.ranks or 1) > 1 or "torchrun" in " ".join(command)
        return [ALONE] if has_ranks else []
    if spec.watch:
        return [
            "After an eviction this command runs again with the watched files put back, and with the "
            f"path of the newest in ${NEWEST}."
        ]
    return [
        "After an eviction this command runs again from its start, with the files that it had "
        "written. Name its own checkpoints with --watch, or wrap its Python loop in "
        "preempt.loop()."
    ]


def _comment(command: list[str]) -> Section:
    shown = "\n".join(f"# {row}" for row in shlex.join(command).split("\n"))
    return Section(Role.STEPS, f"# This job is the command in bundle.json:\n{shown}")


def _follow_scripts(files: Files, cwd: Path) -> tuple[list[str], dict[Path, ast.Module]]:
    """Add the modules and files that the command's scripts name.

    Returns the other modules that they import, and the scripts' syntax trees.
    """
    imports: set[str] = set()
    read: set[Path] = set()
    trees = {}
    while found := {path for path in files.copied.values() if path.suffix == ".py"} - read:
        read |= found
        for script in sorted(found):
            with contextlib.suppress(SyntaxError, ValueError):
                tree = trees[script] = ast.parse(script.read_bytes())
                imported = {name.partition(".")[0] for name in imported_by([tree])}
                imports |= imported
                beside = [os.path.relpath(script.parent / name, cwd) for name in imported]
                files.find([*named_in([tree]), *beside, *(f"{path}.py" for path in beside)], [cwd])
    own = {
        part.removesuffix(".py")
        for path in files.copied
        for part in path.relative_to(files.root).parts
        if path.suffix == ".py"
    }
    return sorted(imports - own), trees


def refuse_if_unused(draft: Draft, swept: Iterable[str]) -> None:
    """Raise if a command uses a swept name neither as `{NAME}` in an argument nor as `$NAME`."""
    command = draft.manifest.command or []
    words = [w for place, w in enumerate(command) if not is_script_of_a_shell(command, place)]
    scripts = [path for path in draft.files.copied.values() if path.suffix in (".py", ".sh")]
    code = "\n".join([*command, *(path.read_text(errors="replace") for path in scripts)])
    for name in swept:
        reads = rf"\$\{{?{name}\b|(environ|getenv)\W{{1,3}}(get\W{{1,3}})?{name}\b"
        if not (any(f"{{{name}}}" in word for word in words) or re.search(reads, code)):
            raise PreemptError(
                f"The command does not use `{name}`, so the members would all be the same run. "
                f"Write '{{{name}}}' in an argument, or \"${name}\" in a shell script."
            )
