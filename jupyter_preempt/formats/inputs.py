"""Large inputs that stay outside the bundle."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .errors import PreemptError
from .json_files import read_json, write_json
from .run_layout import RunLayout
from .run_settings import RunSettings


def files_under(source: Path) -> Iterator[Path]:
    """The files under a folder, in a fixed order, following links."""
    if source.is_file():
        yield source
    for folder, inner, names in os.walk(source, followlinks=True):
        here = Path(folder).resolve()
        inner[:] = sorted(n for n in inner if not here.is_relative_to(Path(folder, n).resolve()))
        yield from (path for name in sorted(names) if (path := Path(folder, name)).is_file())


def fingerprint(source: Path) -> str:
    """A digest of an input's names, sizes and times. Reading its content would cost too much."""
    found = ((path.relative_to(source), path.stat()) for path in files_under(source))
    return fingerprint_of((str(name), s.st_size, int(s.st_mtime)) for name, s in found)


def fingerprint_of(files: Iterable[tuple[str, int, int]]) -> str:
    """The `fingerprint` of files that have been listed already."""
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def check(layout: RunLayout, settings: RunSettings, warn: Callable[[str], object]) -> None:
    """Raise if one of the job's inputs is missing, and warn if one has changed.

    What was not fingerprinted at submit is compared with how the first attempt found it.
    """
    record = layout.root / "inputs.json"
    known = read_json(record)["inputs"] if record.exists() else {}
    for name, source in settings.inputs.items():
        if not os.path.exists(source):
            raise PreemptError(
                f"This worker cannot see {source}, which the job reads as {name}. Put it on a "
                "file system that the nodes share"
            )
        if name in settings.fingerprints:
            now = fingerprint(Path(source))
            if now != (settings.fingerprints[name] or known.setdefault(name, now)):
                warn(f"--data {source} has changed since the job began. The result may differ.")
    if known:
        write_json(record, {"inputs": known})


def short_digest(text: str) -> str:
    """A short name for a text, for use in a path."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
