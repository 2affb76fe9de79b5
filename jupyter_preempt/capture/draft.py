"""A bundle that has been planned but not written."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..formats.bundle import Bundle, BundleManifest
from ..formats.pieces import file_digest
from ..formats.secrets import Secrets
from ..runner.rewrite import program
from ..runner.rewrite.program import Section
from ..runner.state.memory import Blob, Part, pieces_of
from ..sync.runtime_archive import runtime_archive
from .files import Files
from .items import Item
from .mirror import Mirror


@dataclass
class Draft:
    """A job's code, variables and files, held in memory until `write` makes a bundle of them."""

    manifest: BundleManifest
    files: Files
    mirror: Mirror
    secrets: Secrets
    sections: list[Section] = field(default_factory=list)
    packs: dict[str, list[Part]] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    protection: str = ""
    seeded: bool = False
    ranks: int = 1

    @property
    def program(self) -> str:
        """The text of `job.py`, without secrets."""
        return self.secrets.hide(program.write(self.sections))

    @functools.cached_property
    def file_digests(self) -> dict[str, str]:
        """The digest of each file that is copied, by its place in the job's folder."""
        return {str(place): file_digest(file) for place, file in sorted(self.files.copied.items())}

    def identity(self) -> str:
        """A digest that is the same for drafts that compute the same, whatever their cells' numbers."""
        manifest = self.manifest
        parts = [
            [section.text for section in self.sections if section.label != "<job>"],
            [manifest.command, manifest.env, manifest.fingerprints, manifest.workdir["origin"]],
            [manifest.random] if self.seeded else [],
            list(self.file_digests.items()),
        ]
        return hashlib.sha256(
            self.secrets.hide(json.dumps(parts, sort_keys=True)).encode()
        ).hexdigest()

    def write(self, folder: Path) -> None:
        """Write the bundle into a folder."""
        bundle = Bundle(folder)
        folder.mkdir(parents=True, exist_ok=True)
        bundle.runtime.write_bytes(runtime_archive())
        self.mirror.write(bundle)
        stored: dict[Any, list[str]] = {}  # Snapshots share their large buffers with other packs.

        def digests_of(part: Part) -> list[str]:
            place = id(part) if isinstance(part, Blob) else (part.address, part.size)
            if place not in stored:
                stored[place] = list(map(bundle.pieces.put, pieces_of(part)))
            return stored[place]

        packs = {key: list(map(digests_of, parts)) for key, parts in self.packs.items()}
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
