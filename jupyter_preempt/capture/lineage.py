"""How a new cell relates to earlier jobs: stale variables, `--after` and `--from`."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..formats.bundle import Bundle, BundleManifest
from ..formats.checkpoint_details import STOP, Details
from ..formats.checkpoints import Checkpoint
from ..formats.errors import PreemptError
from ..model.records import JobRecord
from ..runner.rewrite import edits
from ..runner.rewrite.reach import Reach
from ..runner.rewrite.resumable_body import BodyOutline, rewrite
from ..runner.rewrite.sources import Source
from ..runner.state.fingerprint import fingerprint
from .dataflow.effects import is_trainable
from .kernel.history import History
from .kernel.values import Values
from .resume_notes import function_plan


@dataclass
class EarlierJob:
    """What capture knows about a job that a new cell may build on."""

    record: JobRecord
    changes: set[str]  # What it has changed if it has finished; else what it seems to change.
    bundle: Bundle
    manifest: BundleManifest
    work: Path  # Its working directory.
    variables: set[str] = field(default_factory=set)  # What it can hand on.
    checkpoints: list[tuple[str, Checkpoint]] = field(default_factory=list)  # Newest first.

    @property
    def name(self) -> str:
        return self.record.name


def digest(nodes: Iterable[ast.AST]) -> str:
    """A short hash of code, which ignores comments and layout."""
    return hashlib.sha256("\n".join(map(ast.unparse, nodes)).encode()).hexdigest()[:16]


def origins(history: History, wanted: Iterable[str]) -> dict[str, str]:
    """For each name, a digest of the statement that made it, by which another kernel knows it."""
    return {name: digest(b.nodes) for name in wanted if (b := history.binder(name))}


def made_since(history: History, job: JobRecord, name: str) -> bool:
    """Whether the kernel's `name` is newer than what that job started from."""
    binder = history.binder(name)
    if binder is None:
        return False
    if job.id in history.submits:
        return binder.index >= history.submits[job.id]
    made_differently = job.cell.origins.get(name) not in (None, digest(binder.nodes))
    return bool(binder.cell.pulled) or made_differently


def refuse_stale(
    reads: set[str], jobs: Sequence[EarlierJob], history: History, values: Values, name: str | None
) -> list[str]:
    """Raise if the cell reads a variable that an earlier job has changed, and was not pulled since.

    `jobs` are newest first, and `name` is the new job's. Returns notes for the harmless cases.
    """
    notes: list[str] = []
    settled: set[str] = set()  # Only the newest job that changes a variable counts.
    for job in jobs:
        stale = _stale_variables(job, job.changes - settled, history, values)
        settled |= job.changes
        if used := _used_among(stale, reads, values):
            notes.append(_note_or_refuse(used, job, history, values, name))
    return notes


def _stale_variables(
    job: EarlierJob, changes: set[str], history: History, values: Values
) -> set[str]:
    """The variables that a job changes, and that the kernel lacks or has from before the job."""
    record = job.record
    stale = {name for name in changes if not made_since(history, record, name)}
    if record.id not in history.submits:
        # Another kernel's job counts if this one made the value the same way.
        return {n for n in stale if n in record.cell.origins or n not in values.variables}
    pulled = stale & set(record.pulled) & set(values.variables)
    return stale - {
        name
        for name in pulled
        if fingerprint(values.variables[name], values.packing)
        != job.manifest.fingerprints.get(name)
    }


def _used_among(stale: set[str], reads: set[str], values: Values) -> list[str]:
    """The stale variables that the cell reads, or reaches through one that it reads. Models first."""
    models = [n for n in stale - reads if is_trainable(values.variables.get(n))]
    memory = values.memory([*models, *reads]) if models else {}
    held = {m for m in models for n in reads if memory[m] & memory.get(n, set())}
    return sorted(
        stale & reads | held, key=lambda n: (not is_trainable(values.variables.get(n)), n)
    )


def _note_or_refuse(
    used: list[str], job: EarlierJob, history: History, values: Values, name: str | None
) -> str:
    record = job.record
    listed = ", ".join(f"`{variable}`" for variable in used)
    has_all = all(variable in values.variables for variable in used)
    is_a_rerun = name == job.name or set(used) <= set(record.pulled)
    if record.id not in history.submits and has_all and is_a_rerun:
        return (
            f"This job starts from the kernel's {listed}, not from what job {job.name} "
            f"({record.id}) made of it. To go on from that, pass --after {record.id}."
        )
    message = (
        f"This cell reads {listed}, which job {job.name} changes. This kernel does not have "
        f"the job's result.\nPass --after {record.id} to start from that result, or run "
        f"`%preempt pull {record.id}` first."
    )
    if has_all:
        message += f"\nTo start from what the kernel has, pass --send {' --send '.join(used)}."
    raise PreemptError(message)


def refuse_split_sharing(
    replaced: set[str], needed: set[str], values: Values, job: EarlierJob, option: str
) -> None:
    """Raise if a variable from the kernel points into a model that the parent job's replaces."""
    changing = [name for name in replaced & job.changes if is_trainable(values.variables.get(name))]
    memory = values.memory([*changing, *(needed - replaced)]) if changing else {}
    for name in sorted(needed - replaced):
        own = memory.get(name, set())
        for other in changing:
            holds = is_trainable(values.variables.get(name)) or id(values.variables[other]) in own
            if holds and own & memory[other]:
                raise PreemptError(
                    f"`{name}` was made from this kernel's `{other}`, but with {option} the job "
                    f"uses the `{other}` of job {job.name}. Create `{name}` inside the submitted "
                    f"cell{' after the loop' if option == '--from' else ''}."
                )


def fitting_checkpoint(
    job: EarlierJob,
    body: list[ast.stmt],
    source: Source,
    trees: list[ast.AST],
    functions: Mapping[str, Source],
) -> tuple[str, Checkpoint]:
    """The newest of a job's checkpoints that the edited code can go on from."""
    reasons = []
    for name, checkpoint in job.checkpoints:
        details = checkpoint.details
        if "frames" not in details:
            continue
        reach = Reach(trees, details["reach"])
        try:
            for old in details["frames"]:
                plan: BodyOutline | None = (
                    rewrite(body, source, reach) if not old["scope"] else None
                )
                if old["scope"] in functions:
                    plan = function_plan(functions[old["scope"]], reach)
                if plan:
                    edits.fit(old, plan)
            _check_running_functions(details, functions)
        except edits.IncompatibleEditError as error:
            reasons.append(str(error))
        else:
            return name, checkpoint
    if not reasons:
        raise PreemptError(
            f"Job {job.name} has no checkpoint to go on from. Submit the cell without --from"
            + (f", or with --after {job.record.id}." if job.record.state == "succeeded" else ".")
        )
    raise PreemptError(
        f"This cell cannot go on from the checkpoint of job {job.name}: {reasons[0]}.\nUndo that "
        f"edit, or use --after {job.record.id} to run a new cell on the job's final variables."
    )


def _check_running_functions(details: Details, functions: Mapping[str, Source]) -> None:
    """Raise if a function is edited that was running inside a long call, as it would go on unedited."""
    for path, digest in (details[STOP]["functions"] if STOP in details else {}).items():
        if path in functions and edits.digest(functions[path].node()) != digest:
            raise edits.IncompatibleEditError(
                f"it was taken inside `{path}`, which has been edited"
            )
