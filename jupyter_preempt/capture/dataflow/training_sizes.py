"""Finds the batch sizes and counts that a training in the kernel has used, and a GPU may change."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...runner.devices.outline import is_setting
from ...runner.devices.parts import ATTRIBUTE, parts_of
from ...runner.system import machine
from ..kernel.history import History, Statement
from ..kernel.quick_look import is_a_record
from .dependence import Probes
from .effects import Analysis

_COUNTS_PROCESSES = re.compile(r"worker|thread|proc|cpu|jobs", re.IGNORECASE)


def _is_a_size(value: Any) -> bool:
    """Whether it is a whole number, or a record of the user's settings that has a batch size."""
    parts = parts_of(value) if is_a_record(value) and hasattr(value, "__dict__") else {}
    is_a_setting = (ATTRIBUTE, "batch_size") in parts and all(map(is_setting, parts.values()))
    return type(value) is int or is_a_setting


def used_by(
    training: Statement,
    history: History,
    analysis: Analysis,
    dependent: Mapping[str, Probes],
    variables: Mapping[str, Any],
) -> set[str]:
    """The sizes that depend on the machine, and that a training has read.

    With them come those that follow the device and have gone into its inputs, as into a loader.
    """
    found = (analysis.read_by(training) - set(training.binds)) & dependent.keys()
    # What it only keeps its records in may hold a size too.
    records = {n for n in analysis.changed_by(training) if type(variables.get(n)) in (list, dict)}
    waiting = list(found - records)
    while waiting:
        if binder := history.binder(waiting.pop(), training.index):
            more = {
                name
                for name in analysis.read_by(binder) - found
                if any(map(machine.is_about_devices, dependent.get(name, ())))
                if not _COUNTS_PROCESSES.search(name)
                if history.binder(name, training.index) is history.binder(name, binder.index)
            }
            found |= more
            waiting += more
    return {name for name in found if _is_a_size(variables.get(name))}
