"""Checkpoints on disk: one checksummed manifest each, over pieces that they share.

A *piece* is a file of bytes that is named by its digest, so unchanged state is stored once. A
*pack* is a pickle with its buffers (see `runner.state.packing`). A manifest lists the pieces of
each pack and of each saved file. A checkpoint exists once its manifest has been renamed into place.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .checkpoint_details import ONLY_A_BASE, STOP, Details, RankDetails
from .json_files import parse_json, write_json
from .pieces import DamagedError, Pieces
from .run_layout import RunLayout

FINAL = "final"
GUIDE = "model paths"  # A pack that tells `pull` which of a library loop's changes are the model's.
_NUMBERED = re.compile(r"(\d+)-(\d+)", re.ASCII)
_DIGEST = re.compile(r"[0-9a-f]{64}")


@dataclass
class Checkpoint:
    """A checkpoint's manifest. The one named `final` holds the job's results."""

    step: int
    bytes: int = 0
    packs: dict[str, list[list[str]]] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    details: Details = field(default_factory=lambda: Details())

    def digests(self) -> set[str]:
        """The digests of all the pieces that it refers to."""
        found = {digest for pack in self.packs.values() for part in pack for digest in part}
        return found.union(*(entry.get("pieces", ()) for entry in self.files.values()))


def part_of(whole: Checkpoint, rank: int) -> Checkpoint:
    """One rank's part of a checkpoint. The files are in rank 0's."""
    details = whole.details.copy()
    others = details.pop("ranks", [])
    prefix = f"rank {rank}: " if rank else ""
    packs = {k.removeprefix(prefix): v for k, v in whole.packs.items() if k.startswith(prefix)}
    if rank:
        return Checkpoint(
            others[rank - 1]["step"], packs=packs, details=others[rank - 1]["details"]
        )
    packs = {key: pack for key, pack in packs.items() if not key.startswith("rank ")}
    return Checkpoint(whole.step, whole.bytes, packs, whole.files, details)


def joined(parts: Sequence[Checkpoint]) -> Checkpoint:
    """Combine the ranks' parts into one checkpoint: the reverse of `part_of`."""
    first, *others = parts
    packs = {f"rank {n}: {k}": v for n, part in enumerate(others, 1) for k, v in part.packs.items()}
    ranks: list[RankDetails] = [{"step": part.step, "details": part.details} for part in others]
    size = sum(part.bytes for part in parts)
    details: Details = {**first.details, "ranks": ranks}
    return Checkpoint(first.step, size, {**first.packs, **packs}, first.files, details)


class SupersededError(Exception):
    """A newer attempt has started, so this one may change nothing."""


def fence_of(layout: RunLayout, attempt: int) -> Callable[[], None]:
    """Make a function that raises `SupersededError` once a newer attempt has started.

    An attempt calls it before each change to the checkpoints.
    """

    def fence() -> None:
        if layout.superseded(attempt):
            raise SupersededError

    return fence


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def attempt_of(name: str) -> int:
    """The number of the attempt that has written the checkpoint of this name."""
    return int(name.partition("-")[0])


def newest_first(names: Iterable[str]) -> list[str]:
    """Sort checkpoint names by attempt and number, newest first. Other names are dropped."""
    names = list(names)
    matches = filter(None, (_NUMBERED.fullmatch(name) for name in names))
    ordered = sorted(((int(m[1]), int(m[2]), m[0]) for m in matches), reverse=True)
    numbered = [name for _, _, name in ordered]
    return [FINAL, *numbered] if FINAL in names else numbered


def _check_types(checkpoint: Checkpoint) -> None:
    entries = checkpoint.files.values()
    numbers = [entry.get(key, 0) for entry in entries for key in ("bytes", "mode")]
    counts = all(
        type(n) is int and abs(n) < 1e18 for n in (checkpoint.step, checkpoint.bytes, *numbers)
    )
    lists = all(type(entry.get("pieces", [])) is list for entry in entries)
    if not (counts and lists and type(checkpoint.details) is dict):
        raise ValueError("a field has the wrong type")


def parse_manifest(data: bytes, source: object = "A checkpoint") -> Checkpoint:
    """Parse and check a manifest, or raise `DamagedError`.

    It may come from a stranger's machine, so no name in it may lead out of the job's folder.
    """
    try:
        stored = parse_json(data, source)
        if _checksum(stored["checkpoint"]) != stored["sha256"]:
            raise ValueError("its checksum does not match")
        checkpoint = Checkpoint(**stored["checkpoint"])
        _check_types(checkpoint)
        links = {name for name, entry in checkpoint.files.items() if entry["kind"] == "link"}
        for name in checkpoint.files:
            parts = name.split("/")
            through = links and not links.isdisjoint("/".join(parts[:n]) for n in range(len(parts)))
            if through or {"", ".", ".."}.intersection(parts) or "\0" in name:
                raise ValueError(f"it names a file outside the job's folder, {name!r}")
        if not all(map(_DIGEST.fullmatch, checkpoint.digests())):
            raise ValueError("it names a piece wrongly")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"its manifest is damaged ({error})") from None
    return checkpoint


class Checkpoints:
    """A folder of checkpoints: reads, verifies, commits and prunes them."""

    def __init__(self, folder: Path, spares: Sequence[Path] = ()) -> None:
        self.folder = folder
        self.pieces = Pieces(folder / "pieces", spares)

    def names(self) -> list[str]:
        """The names of the checkpoints other than the final one, newest first."""
        return newest_first(path.stem for path in self.folder.glob("*-*.json"))

    def path(self, name: str) -> Path:
        """The file of a checkpoint's manifest."""
        return self.folder / f"{name}.json"

    def manifest(self, name: str) -> Checkpoint:
        """Read a manifest, without looking at its pieces. Raises `DamagedError`."""
        try:
            return parse_manifest(self.path(name).read_bytes(), self.path(name))
        except FileNotFoundError:
            raise DamagedError("its manifest is missing") from None

    def verified(self, name: str, go_on: Callable[[], None] = lambda: None) -> Checkpoint:
        """Read a manifest and check its pieces. `go_on` is called meanwhile, and raises to stop."""
        checkpoint = self.manifest(name)
        self.pieces.require(checkpoint.digests(), go_on)
        return checkpoint

    def whole(
        self, warn: Callable[[str], object], having: str | None = None
    ) -> Iterator[tuple[str, Checkpoint]]:
        """Yield the undamaged checkpoints, newest first; only those `having` a key in their details."""
        for name in self.names():
            try:
                if having is None or having in self.manifest(name).details:
                    yield name, self.verified(name)
            except DamagedError as error:
                warn(f"Checkpoint {name} is damaged: {error}. Falling back to the one before it.")

    def finished(self) -> bool:
        """Whether there is an undamaged final checkpoint."""
        try:
            self.verified(FINAL)
        except DamagedError:
            return False
        return True

    def commit(self, name: str, checkpoint: Checkpoint, fence: Callable[[], None]) -> None:
        """Make a checkpoint exist: sync its pieces, then write its manifest if `fence` allows."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pieces.sync()
        self.pieces.require(checkpoint.digests())
        content = asdict(checkpoint)
        stored = {"sha256": _checksum(content), "checkpoint": content}
        write_json(self.path(name), stored, fence=fence)

    def shut_out_older_attempts(self) -> None:
        """Remove temporary manifests, so that an older attempt past its fence cannot rename one."""
        for path in self.folder.glob(".*.tmp"):
            path.unlink(missing_ok=True)

    def lend(self, name: str, folder: Path, new_name: str) -> None:
        """Make a checkpoint available in another folder, where it outlives this one."""
        checkpoint = self.verified(name)
        borrower = Checkpoints(folder)
        self.pieces.lend(checkpoint.digests(), borrower.pieces.folder)
        borrower.commit(new_name, checkpoint, fence=lambda: None)

    def _from_outside_calls(self) -> Iterator[tuple[str, Checkpoint]]:
        """Those from which a long call can be started again, newest first. They are not verified."""
        for name in self.names():
            with contextlib.suppress(DamagedError):
                if {STOP, ONLY_A_BASE}.isdisjoint((checkpoint := self.manifest(name)).details):
                    yield name, checkpoint

    def prune(
        self, keep: int, fence: Callable[[], None], go_on: Callable[[], None] = lambda: None
    ) -> None:
        """Keep the newest `keep` whole checkpoints and the final one, and drop unused pieces.

        If those are all from inside long calls, the newest other one stays too, unless `keep` is 1.
        `go_on` is called while older checkpoints are read, and raises to stop.
        """
        present = list(self.pieces.folder.iterdir()) if self.pieces.folder.exists() else []
        kept: dict[str, Checkpoint] = {}
        for name in self.names():
            with contextlib.suppress(DamagedError):
                kept[name] = self.verified(name, go_on)
            if len([one for one in kept.values() if ONLY_A_BASE not in one.details]) == keep:
                break
        if keep > 1 and all(STOP in one.details for one in kept.values()):
            kept.update(itertools.islice(self._from_outside_calls(), 1))
        with contextlib.suppress(DamagedError):
            kept[FINAL] = self.manifest(FINAL)
        used = set().union(*(checkpoint.digests() for checkpoint in kept.values()))
        manifests = [self.path(name) for name in self.names() if name not in kept]
        for path in manifests + [piece for piece in present if piece.name not in used]:
            fence()
            path.unlink(missing_ok=True)
