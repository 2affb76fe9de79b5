"""Names the kernel's statements that a job builds on and does not repeat on its GPU."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence

from ..runner.rewrite import names
from .contents import Contents
from .dataflow.draw_chains import generators_used_by
from .dataflow.effects import Analysis
from .kernel.history import Statement

_MOST_PLACES = 3


def notes(contents: Contents, analysis: Analysis, cell: Sequence[ast.stmt]) -> list[str]:
    """One note for each way in which the job may so differ from the whole notebook run on a GPU."""
    plan, torch = contents.transfer.rebuild, sys.modules.get("torch")
    if not torch or torch.cuda.is_available():
        return []
    drew = _whose_draws_count(contents, analysis, cell)
    used = {*drew, *contents.transfer.built_on, *(plan.slice.left_out if plan else ())}
    on_a_device = [
        statement
        for statement in sorted(used, key=lambda statement: statement.index)
        if statement.run and not (statement.cell.setup or analysis.can_be_rebuilt(statement))
        if statement in contents.transfer.using_devices or statement.run.failed_on_a_device
    ]
    failed = [s for s in on_a_device if s.run and s.run.failed_on_a_device]
    trained = [s for s in on_a_device if analysis.of(s).trains and s not in failed]
    dropped_out = [s for s in trained if s in drew and s.run and s.run.seen.drew_in_a_step]
    others = [statement for statement in trained if statement not in dropped_out]
    found = []
    if failed:
        found.append(
            f"The code in {_places(failed)} has failed for lack of a GPU, and is not repeated. The "
            "job goes on from what it had done by then. If the rest is needed, put it in the "
            "submitted cell."
        )
    if dropped_out:
        found.append(
            f"The training in {_places(dropped_out)} is not repeated, and drew random numbers on the "
            "CPU. If a GPU would have drawn some itself, as for dropout, the job's are not those "
            "of the whole notebook run there. Seeding again after it settles the later ones. What "
            "it has trained stays the kernel's."
        )
    if others:
        found.append(
            f"The job goes on from the training in {_places(others)} as it ran in this kernel. On a "
            "GPU it would have had that GPU's rounding, random numbers and settings."
        )
    return found


def _whose_draws_count(
    contents: Contents, analysis: Analysis, cell: Sequence[ast.stmt]
) -> set[Statement]:
    """The statements that drew from torch's seeded generator ahead of what the job needs."""
    plan = contents.transfer.rebuild
    is_followed = not _seeds_first(cell)
    needed, found = set(contents.needed), set()
    for statement in reversed(contents.history.statements):
        if statement.cell.took_random_states:
            is_followed = False
        if not (run := statement.run):
            continue
        if run.seeding_after and "torch" in generators_used_by(statement):
            found |= {statement} if is_followed else set()
            is_followed |= bool(needed & analysis.changed_by(statement))
            is_followed |= bool(plan and statement in plan.slice.statements)
        if run.seeding_after is not run.seeding:
            is_followed = False
        needed -= set(statement.binds) - analysis.read_when_run(statement)
    return found


def _seeds_first(cell: Sequence[ast.stmt]) -> bool:
    """Whether the cell seeds torch before it calls anything else."""
    calls = (node for statement in cell for node in names.in_scope([statement]))
    for call in (node for node in calls if isinstance(node, ast.Call)):
        if "seed" not in names.callee_name(call):
            return False
        if ast.unparse(call.func).endswith(("torch.manual_seed", "set_seed", "seed_everything")):
            return True
    return False


def _places(statements: Sequence[Statement]) -> str:
    listed = "; ".join(statement.place for statement in statements[-_MOST_PLACES:])
    earlier = len(statements) - _MOST_PLACES
    return f"{listed} (and {earlier} before)" if earlier > 0 else listed
