"""Saves and loads a job's final variables: one pack for each group that shares memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ...formats.checkpoint_details import Details
from ...formats.checkpoints import Checkpoint
from ...formats.pieces import Pieces
from . import groups
from .definitions import global_reads
from .fingerprint import fingerprint
from .memory import Part
from .packing import Packer, Packing
from .registry import UnsaveableError, type_name
from .unpacking import Unpacking


def pack(
    variables: Mapping[str, Any],
    packing: Packing,
    before: Mapping[str, str],
    at_the_start: Mapping[str, str],
) -> tuple[dict[str, list[Part]], Details]:
    """Pack the final variables. Returns the packs, and the details that say what is in them.

    What has changed is found by fingerprints: `before` has each variable's from the submit, and
    `at_the_start` has cheaper ones that the worker took, which are used where present.
    """
    packing = dataclasses.replace(packing, lenient=True)
    trial = dataclasses.replace(packing, trial=True)
    trial_packs, incomplete = {}, {}
    for name, value in variables.items():
        try:
            trial_packs[name] = Packer(trial).add(value)
        except UnsaveableError as error:
            incomplete[name] = f"it {error}"
            continue
        if missing := trial_packs[name].found.get("missing"):
            incomplete[name] = f"the {type_name(missing[0])} in it could not be saved"
    packs, members, needs = {}, {}, {}
    for number, group in enumerate(groups.groups_of(groups.memory_of(trial_packs))):
        key = f"group {number}"
        packer = Packer(packing).add({name: variables[name] for name in group})
        packs[key], members[key] = packer.parts(), group
        sources = packer.found.get("source", ())
        needs[key] = sorted(
            {r.name for s in sources for r in global_reads(s) if r.name in trial_packs}
        )

    def has_changed(name: str) -> bool:
        if name not in before and name not in at_the_start:
            return True
        is_quick = name in at_the_start
        earlier = at_the_start[name] if is_quick else before[name]
        return fingerprint(variables[name], packing, is_quick) != earlier

    changed = list(filter(has_changed, trial_packs))
    return packs, {"groups": members, "needs": needs, "changed": changed, "incomplete": incomplete}


def names_in(final: Checkpoint) -> list[str]:
    """The names of the variables in a final checkpoint."""
    return [name for group in final.details.get("groups", {}).values() for name in group]


def load(
    final: Checkpoint, pieces: Pieces, wanted: Iterable[str], unpacking: Unpacking
) -> dict[str, Any]:
    """Load the `wanted` variables, and those that share memory with them.

    What their functions read, and the namespace lacks, is put into the namespace.
    """
    key_of = {name: key for key, group in final.details.get("groups", {}).items() for name in group}
    asked = list(dict.fromkeys(key_of[name] for name in wanted))
    loaded: dict[str, dict[str, Any]] = {}
    waiting, needed = list(asked), []
    while waiting:
        key = waiting.pop(0)
        if key not in loaded:
            loaded[key] = unpacking.read(pieces, final.packs[key])
            missing = [
                name for name in final.details["needs"][key] if name not in unpacking.namespace
            ]
            needed += missing
            waiting += [key_of[name] for name in missing]
    for name in needed:
        unpacking.namespace.setdefault(name, loaded[key_of[name]][name])
    return {name: value for key in asked for name, value in loaded[key].items()}
