"""How a job starts from its parent: the `origin` of its manifest, and what the user should know."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from ..formats.bundle import BundleManifest
from ..runner.rewrite import names
from . import lineage
from .contents import Contents
from .dataflow.effects import Analysis
from .kernel.history import END
from .lineage import EarlierJob


class Origin(NamedTuple):
    """How a job starts from its parent's state."""

    description: dict[str, Any]
    notes: list[str]
    checkpoint: str | None = None  # The one that `--from` goes on from.


def after(
    parent: EarlierJob, contents: Contents, analysis: Analysis, sent: Sequence[str]
) -> Origin:
    """Plan an `--after`: which variables come from the parent's results, and which from the kernel."""
    history = contents.history
    values = contents.values
    needed = contents.needed

    def is_newer(name: str) -> bool:
        binder = history.binder(name)
        if binder and binder.cell.pulled:
            return bool(analysis.changers(name, binder.index + 1, END))
        return lineage.made_since(history, parent.record, name)

    newer = {*filter(is_newer, values.variables), *sent}
    lineage.refuse_split_sharing(parent.variables - newer, needed, values, parent, "--after")
    since = history.statements[history.submits.get(parent.record.id, END) :]
    description = {
        "kind": "after",
        "folder": parent.manifest.workdir["origin"],
        "newer": sorted(newer & (needed | parent.variables)),
        "missing": sorted(names.read_names(contents.trees) - values.variables.keys()),
        # These generators go on from the kernel's state, and not from the parent's last one.
        "reseeded": sorted(
            {n for s in since if s.run and analysis.of(s).seeds for n in s.run.drew}
        ),
    }
    notes = [
        f"`{name}` is taken from this kernel, where it is newer than job {parent.name}."
        for name in sorted(newer & needed & parent.changes)
    ]
    return Origin(description, notes)


def edit_of(parent: EarlierJob, contents: Contents, manifest: BundleManifest) -> Origin:
    """Plan a `--from`: the parent's checkpoint that the edited cell resumes from."""
    name, checkpoint = lineage.fitting_checkpoint(
        parent, contents.prepared_body(), contents.cell, contents.trees, contents.functions()
    )
    saved = set(checkpoint.details["variables"])
    before = parent.manifest.fingerprints
    lineage.refuse_split_sharing(saved, contents.needed, contents.values, parent, "--from")

    def carries_over(variable: str) -> bool:
        is_setting = variable in manifest.plain and variable not in parent.changes
        return is_setting or isinstance(contents.values.variables[variable], type | FunctionType)

    ignored = [
        variable
        for variable in sorted(saved & before.keys() & manifest.fingerprints.keys())
        if manifest.fingerprints[variable] != before[variable] and not carries_over(variable)
    ]
    notes = [f"Going on from step {checkpoint.step} of job {parent.name}."]
    if ignored:
        notes.append(
            f"Taken from the checkpoint, although this kernel's differ: {', '.join(ignored)}."
        )
    return Origin({"kind": "from", "fingerprints": before, "work": str(parent.work)}, notes, name)
