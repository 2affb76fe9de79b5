"""How a job starts from its parent: the `origin` of its manifest, and what the user should know."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from ..formats.bundle import BundleManifest
from ..runner.resume.kernel_edits import Edit, spelled
from ..runner.rewrite import names
from ..runner.state.attributes import attributes_of
from . import edited_values, lineage
from .contents import Contents
from .dataflow.effects import Analysis, is_trainable
from .kernel.history import END, History
from .kernel.values import Values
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


def edit_of(
    parent: EarlierJob, contents: Contents, manifest: BundleManifest, sent: Sequence[str]
) -> Origin:
    """Plan a `--from`: the parent's checkpoint, and what this kernel has to say in its state."""
    name, checkpoint = lineage.fitting_checkpoint(
        parent, contents.prepared_body(), contents.cell, contents.trees, contents.functions()
    )
    saved = set(checkpoint.details["variables"])
    before, values = parent.manifest.fingerprints, contents.values
    lineage.refuse_split_sharing(saved - set(sent), contents.needed, values, parent, "--from")
    differing = [
        variable
        for variable in sorted(saved & before.keys() & manifest.fingerprints.keys() - set(sent))
        if manifest.fingerprints[variable] != before[variable]
        and not isinstance(values.variables[variable], type | FunctionType)
        and "__wrapped__" not in attributes_of(values.variables[variable])
    ]
    trained = _holding_a_model(differing, saved & contents.needed, values)
    mended = [v for v in differing if v not in trained and v not in parent.changes]
    kept = [variable for variable in differing if variable not in mended]
    old = edited_values.as_submitted(parent, sorted(trained), values.packing.namespace)
    edits = list(edited_values.edits_between(old, values.variables, parent))
    pulled = {v for v in old if (binder := contents.history.binder(v)) and binder.cell.pulled}
    notes = [f"Going on from step {checkpoint.step} of job {parent.name}."]
    notes += _what_is_taken(mended, sent, kept, edits)
    notes += _made_from_old_values(
        mended, saved & contents.needed - set(differing), contents.history
    )
    description = {
        "kind": "from",
        "fingerprints": before,
        "work": str(parent.work),
        "mended": mended,
        "sent": sorted(saved.intersection(sent)),
        # What was pulled has the job's own changes, so it is taken as it is.
        "edits": [(v, path, None if v in pulled else was, now) for v, path, was, now in edits],
    }
    return Origin(description, notes, name)


def _holding_a_model(differing: list[str], others: set[str], values: Values) -> set[str]:
    """Those of the `differing` variables that train, or that hold what does, as a scheduler does."""
    models = [name for name in others if is_trainable(values.variables.get(name))]
    memory = values.memory([*differing, *models]) if differing and models else {}
    held = {id(values.variables[name]) for name in models}
    return {name for name in differing if name in models or held & memory.get(name, set())}


def _what_is_taken(
    mended: list[str], sent: Sequence[str], kept: list[str], edits: list[Edit]
) -> Iterator[str]:
    if taken := sorted({*mended, *sent}):
        yield f"Taken from this kernel: {', '.join(taken)}."
    shown = [edit for edit in edits if edit[1][0][1] == "param_groups" or len(edit[1]) == 1]
    if edits:
        changes = (
            f"`{spelled(v, path)}` from {was!r} to {now!r}" for v, path, was, now in shown or edits
        )
        yield f"Changed in the checkpoint's state: {', '.join(itertools.islice(changes, 6))}."
    if ignored := [name for name in kept if name not in {edit[0] for edit in edits}]:
        yield f"Taken from the checkpoint, although this kernel's differ: {', '.join(ignored)}."


def _made_from_old_values(
    mended: list[str], unchanged: set[str], history: History
) -> Iterator[str]:
    """Point out an optimizer or the like that was not made again after its setting was edited."""
    for name in sorted(unchanged):
        binder = history.binder(name)
        for read in {read.name for read in binder.reads if not read.within} if binder else ():
            newer = history.binder(read)
            if read in mended and binder and newer and newer.index > binder.index:
                yield (
                    f"`{name}` ({binder.place}) was made from the old `{read}`, and goes on with that. "
                    "To change it too, run that line again and submit once more."
                )
