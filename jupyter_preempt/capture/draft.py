"""A bundle that has been planned but not written."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ..model.units import format_size
from ..runner.bundle import Bundle, Manifest
from ..runner.code import program
from ..runner.code.program import Section
from ..runner.disk.pieces import file_digest, split
from ..runner.formats import PreemptError
from ..runner.secrets import Secrets
from ..runner.state.memory import Part, data_of
from .files import Files

_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Item:
    """A line of `--dry-run`."""

    name: str
    kind: str
    bytes: int | None
    how: str


@dataclass
class Draft:
    manifest: Manifest
    files: Files
    secrets: Secrets
    sections: list[Section] = field(default_factory=list)
    packs: dict[str, list[Part]] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seeded: bool = False

    @property
    def program(self) -> str:
        return self.secrets.hide(program.write(self.sections))

    def identity(self) -> str:
        """The same for two drafts that would compute the same, whatever their cells' numbers."""
        manifest = self.manifest
        parts = [
            [section.text for section in self.sections if section.label != "<job>"],
            [manifest.command, manifest.env, manifest.fingerprints, manifest.workdir["origin"]],
            [manifest.random] if self.seeded else [],
            [[str(place), file_digest(file)] for place, file in sorted(self.files.copied.items())],
        ]
        return hashlib.sha256(
            self.secrets.hide(json.dumps(parts, sort_keys=True)).encode()
        ).hexdigest()

    def write(self, folder: Path) -> None:
        bundle = Bundle(folder)
        shutil.copytree(
            _PACKAGE / "runner",
            bundle.runtime / _PACKAGE.name / "runner",
            ignore=shutil.ignore_patterns("__pycache__"),
            copy_function=shutil.copyfile,
        )
        shutil.copyfile(_PACKAGE / "__init__.py", bundle.runtime / _PACKAGE.name / "__init__.py")
        root = self.files.root
        for place, source in self.files.copied.items():
            target = bundle.files / place.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target)
            target.chmod(target.stat().st_mode | 0o600)
        packs = {
            key: [[bundle.pieces.put(piece) for piece in split(data_of(part))] for part in parts]
            for key, parts in self.packs.items()
        }
        bundle.pieces.sync()
        bundle.program.write_text(self.program, encoding="utf-8")
        hide = self.secrets.hide
        bundle.write_manifest(
            dataclasses.replace(
                self.manifest,
                packs=packs,
                env={name: value and hide(value) for name, value in self.manifest.env.items()},
                command=self.manifest.command and list(map(hide, self.manifest.command)),
            )
        )


def file_items(files: Files) -> list[Item]:
    """One line for each top-level entry."""
    sizes: dict[str, int] = {}
    for place, source in files.copied.items():
        parts = Path(os.path.relpath(place, files.cwd)).parts
        depth = parts.count("..") + 1
        name = os.path.join(*parts[:depth]) + "/" * (len(parts) > depth)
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
            "too large to copy: read in place",
        )
        for path in sorted(files.in_place)
        if path not in files.copied
    ]


def refuse_if_too_large(total: int, limit: int, items: list[Item]) -> None:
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
