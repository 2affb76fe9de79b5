"""Lists what is in a bundle, with each item's size and how it gets to the worker."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType

from ..formats.errors import PreemptError
from ..model.sources import Source
from ..model.spec import Spec
from ..model.units import format_size
from ..runner.state.registry import type_name
from .contents import Contents
from .files import Files
from .mirror import Mirror


@dataclass(frozen=True)
class Item:
    """One variable or file of a bundle, as a line of `--dry-run`."""

    name: str
    kind: str
    bytes: int | None
    how: str


def variable_items(
    contents: Contents, imported: Iterable[str], devices: Mapping[str, str]
) -> list[Item]:
    """An item for each variable that the job needs. `devices` says where some will be."""
    transfer = contents.transfer
    values = contents.values
    items = []
    sent = sorted(
        (transfer.main.from_kernel | contents.inputs) - set(imported) - transfer.main.made
    )
    mates = {name: group for group in contents.groups(sent) for name in group}
    for name in sent:
        value = values.variables[name]
        inspection = values.inspect(name, transfer.replayed)
        is_source = inspection.sources and isinstance(value, type | FunctionType)
        how = "as source" if is_source else "by value"
        if others := [other for other in mates[name] if other != name]:
            how += f", together with {', '.join(others)}"
        if name in devices:
            how += f"; {devices[name]}"
        elif name in transfer.depends_on:
            how += f"; replayed if {' or '.join(transfer.depends_on[name])} differs on the worker"
        kind = "class" if isinstance(value, type) else type_name(value)
        items.append(Item(name, kind, inspection.size, how))
    for name in sorted(transfer.main.made):
        if reason := transfer.replayed.get(name):
            items.append(
                Item(
                    name,
                    type_name(values.variables[name]),
                    None,
                    "; ".join([f"by replay: {reason}", *filter(None, [devices.get(name)])]),
                )
            )
        else:
            items.append(Item(name, "", None, "by %%preempt_setup"))
    return items


def data_places(spec: Spec) -> list[str]:
    """The paths at which the job finds its `--data` inputs."""
    return [Source.parse(text).place for text in spec.data]


def in_place_notes(files: Files, spec: Spec) -> list[str]:
    """Warn of the files that the job reads where they are."""
    return [
        f"{item.name} is too large to copy, so the job reads it where it is. Leave it as it is "
        "until the job has ended."
        for item in file_items(files)
        if item.bytes is None and not spec.away
    ]


def file_items(files: Files) -> list[Item]:
    """An item for each top-level file or folder that the job is given."""
    sizes: dict[str, int] = {}
    for place, source in files.copied.items():
        parts = Path(os.path.relpath(place, files.cwd)).parts
        depth = parts.count("..") + 1
        name = os.path.join(*parts[:depth])
        if len(parts) > depth:
            name += "/"
        sizes[name] = sizes.get(name, 0) + source.stat().st_size
    copied = [
        Item(n, "folder" if n.endswith("/") else "file", size, "copied")
        for n, size in sorted(sizes.items())
    ]
    return copied + [
        Item(
            os.path.relpath(path, files.cwd),
            "folder" if path.is_dir() else "file",
            None,
            "too large to copy: read in place, or from a cached copy",
        )
        for path in sorted(files.in_place)
        if path not in files.copied
    ]


def unnamed_items(mirror: Mirror) -> list[Item]:
    """An item for the files that are sent although the code does not name them, if there are any."""
    count, size = mirror.unnamed
    return [Item("the rest of the folder", f"{count:,} files", size, "copied")] if count else []


def refuse_if_too_large(total: int, limit: int, items: list[Item]) -> None:
    """Raise if a bundle is over its limit, and name its largest items."""
    if total > limit:
        largest = sorted(
            (item for item in items if item.bytes), key=lambda item: -(item.bytes or 0)
        )[:3]
        listed = ", ".join(f"`{item.name}` ({format_size(item.bytes or 0)})" for item in largest)
        raise PreemptError(
            f"The bundle would be {format_size(total)}, over the limit of {format_size(limit)}. "
            f"Its largest values: {listed}.\nMake them on the worker with --replay NAME or in a "
            "%%preempt_setup cell, or raise the limit with --max-bundle."
        )
