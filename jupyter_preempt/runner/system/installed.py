"""Reads which packages are installed and what they require, without importing any."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

FRAMEWORKS = ("torch", "jax", "tensorflow")  # Those that come in builds with and without a GPU.
_IMPORT = re.compile(rb"\n[ \t]*(?:import ([\w., ]+)|from (\w+)[\w.]* import )")
_SAMPLE = 200  # Enough files to tell a share, and few enough to read over NFS.
# Nearly half of transformers' files import torch. Under a tenth of those of datasets do.
_BUILT_ON_SHARE = 0.2
_BUILT_ON_FILES = 3


def canonical(name: str) -> str:
    """A package's name in the normalized form of PEP 503."""
    return re.sub(r"[-_.]+", "-", name).lower()


class Need(NamedTuple):
    """One requirement, such as `safetensors[torch]>=0.4; extra == "models"`."""

    name: str
    with_extras: tuple[str, ...]  # torch
    for_extra: str | None  # models. None if it is always needed.


def _parse_need(text: str) -> Need | None:
    found = re.match(r"\s*([\w.-]+)\s*(?:\[(.*?)\])?", text)
    if not found:
        return None
    extra = re.search(r"""extra\s*==\s*["']([\w.-]+)""", text)
    extras = tuple(map(canonical, re.findall(r"[\w.-]+", found[2] or "")))
    return Need(canonical(found[1]), extras, canonical(extra[1]) if extra else None)


def _imports_in(source: bytes) -> set[str]:
    """Parsing thousands of files would take a minute."""
    lists = (plain or origin for plain, origin in _IMPORT.findall(b"\n" + source))
    return {name for text in lists for name in re.findall(r"(?:^|,) *(\w+)", text.decode())}


class Package:
    """An installed distribution."""

    def __init__(self, distribution: metadata.Distribution) -> None:
        self._distribution = distribution
        # Only the head is parsed, as the rest is a README of any length.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        fields = dict(re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.M))
        self.name = canonical(fields.get("Name", ""))
        self.version = str(fields.get("Version", ""))

    @functools.cached_property
    def needs(self) -> list[Need]:
        """Its requirements, with those of its extras."""
        return [need for text in self._distribution.requires or () if (need := _parse_need(text))]

    @functools.cached_property
    def _code_files(self) -> list[str]:
        record = self._distribution.read_text("RECORD") or ""
        return re.findall(r"^(\w[^,\n]*\.(?:py|so)),", record, re.M)

    @functools.cached_property
    def modules(self) -> set[str]:
        """The top-level modules that it provides."""
        declared = (self._distribution.read_text("top_level.txt") or "").split()
        return set(declared) or {f.partition("/")[0].partition(".")[0] for f in self._code_files}

    def read(self, file: str) -> bytes:
        """The content of one of its files. Empty if there is no such file."""
        with contextlib.suppress(OSError):
            return Path(str(self._distribution.locate_file(file))).read_bytes()
        return b""

    def imports_by_file(self, most: int | None = None) -> list[set[str]]:
        """The top-level modules that each source file imports, for at `most` evenly spread files."""
        files = [file for file in self._code_files if file.endswith(".py")]
        if most and len(files) > most:
            files = [files[number * len(files) // most] for number in range(most)]
        return [_imports_in(self.read(file)) for file in files]

    @functools.cached_property
    def built_on(self) -> set[str]:
        """The frameworks that it lists only as extras, although much of its code imports them."""
        required = {need.name for need in self.needs if need.for_extra is None}
        optional = {need.name for need in self.needs if need.name in FRAMEWORKS} - required
        sample = self.imports_by_file(_SAMPLE) if optional else []
        enough = max(_BUILT_ON_FILES, _BUILT_ON_SHARE * len(sample))
        return {name for name in optional if sum(name in file for file in sample) >= enough}


class Installed:
    """The packages that this interpreter can import, by their canonical names."""

    def __init__(self) -> None:
        self.packages: dict[str, Package] = {}
        for package in map(Package, metadata.distributions()):
            if package.name:
                self.packages.setdefault(package.name, package)  # The first on the path wins.

    def providers(self, modules: Iterable[str]) -> set[str]:
        """The packages that provide any of these top-level modules."""
        wanted = set(modules)
        return {name for name, package in self.packages.items() if package.modules & wanted}

    def with_requirements(self, names: Iterable[str]) -> set[str]:
        """These packages and all that they require, as far as those are installed."""
        seen: set[tuple[str, str | None]] = set()
        waiting: list[tuple[str, str | None]] = [(name, None) for name in names]
        while waiting:
            name, extra = waiting.pop()
            if name not in self.packages or (name, extra) in seen:
                continue
            seen.add((name, extra))
            for need in self.packages[name].needs:
                if need.for_extra == extra:
                    waiting += [(need.name, its_extra) for its_extra in (None, *need.with_extras)]
        return {name for name, _ in seen}

    def frameworks_behind(self, names: Iterable[str]) -> set[str]:
        """The frameworks that these packages require or are built on, installed or not."""
        required = self.with_requirements(names)
        found = required.intersection(FRAMEWORKS)
        return found.union(*(self.packages[name].built_on for name in required))
