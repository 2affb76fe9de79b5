"""Sends a job to its site, and brings back its reports and its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from ..formats.atomic_files import replacing, sync_folder
from ..formats.bundle import Bundle, checkpoints_in
from ..formats.inputs import files_under
from ..formats.json_files import FORMAT
from ..formats.pieces import PIECE_BYTES, DamagedError, Pieces
from ..formats.run_layout import RunLayout
from ..formats.run_settings import RunSettings
from ..runner.remote.transfer_server import REPORT
from .transfer_client import TransferClient, Upload, read_exactly

_SYNCS_AT_ONCE = 16  # A journalling file system commits those that wait together.
_WORTH_LANES = 16 << 20  # Bytes. Less arrives in one lane before others could be opened.
_SENDING: dict[tuple[str, str], threading.Lock] = {}
NONE_WHOLE = (
    "None of the job's checkpoints is whole any more, so it would start again from the beginning. "
    "Put them back and resume it, or submit it anew."
)


def report_sizes(folder: Path, first_attempt: int = 0) -> dict[str, int]:
    """How much of each report is here, for the attempts from `first_attempt` on."""
    numbers = [n for n in RunLayout(folder).attempt_numbers() if n >= first_attempt]
    patterns = ["launches/*", "checkpoints/*", *(f"attempts/{n}/*" for n in numbers)]
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    named = {str(path.relative_to(folder)): path for path in paths}
    return {name: path.stat().st_size for name, path in named.items() if REPORT.fullmatch(name)}


def as_json(name: str, content: dict[str, Any]) -> Upload:
    """An upload of a versioned JSON file."""
    return Upload(name, json.dumps({"format": FORMAT, **content}).encode())


def settings_file(job_id: str, settings: RunSettings) -> Upload:
    """An upload of a job's `run.json`."""
    return as_json(f"jobs/{job_id}/run.json", dataclasses.asdict(settings))


def _as_at_site(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    return {f"jobs/{folder.name}/{path.relative_to(folder)}": path for path in paths}


def bundle_files(folder: Path) -> dict[str, Path]:
    """The files of a job's bundle, by their names under a site's root."""
    paths = files_under(folder / "bundle")
    return _as_at_site(
        folder, (p for p in paths if "__pycache__" not in p.parts[len(folder.parts) :])
    )


def send_job(link: TransferClient, folder: Path, then: Iterable[Upload]) -> str | None:
    """Send what the site lacks, with the history of a job that ran elsewhere before.

    Returns the name of the checkpoint that went with it: the newest that is whole here.
    """
    paths = [*folder.glob("attempts/*/events.jsonl"), *folder.glob("attempts/*/step")]
    checkpoints = checkpoints_in(folder)
    name, checkpoint = next(checkpoints.whole(warn=lambda text: None), (None, None))
    paths += map(checkpoints.pieces.locate, checkpoint.digests()) if checkpoint else ()
    there = _as_at_site(folder, paths)
    if sweep := Bundle(folder / "bundle").manifest().sweep:
        _share_bundle(link, folder, sweep)
    else:
        there.update(bundle_files(folder))
    last = (
        [Upload(f"jobs/{folder.name}/checkpoints/{name}.json", checkpoints.path(name))]
        if name
        else []
    )
    link.upload(link.lacking(there), then=[*last, *then])
    return name


def _share_bundle(link: TransferClient, folder: Path, sweep: str) -> None:
    """It is sent once for all members, whose threads may come here together."""
    files = {str(p.relative_to(folder)): p for p in bundle_files(folder).values()}
    with _SENDING.setdefault((link.transport.name, sweep), threading.Lock()):
        link.upload(link.lacking({f"sweeps/{sweep}/{name}": p for name, p in files.items()}))
    there = {"source": link.site.sweep(sweep), "target": link.site.folder(folder.name)}
    link.ask("share", silence=600, names=list(files), **there)


def fetch_reports(link: TransferClient, folders: Sequence[Path]) -> None:
    """Download what is new in the logs, events and manifests of any number of jobs, in one call."""
    here = {link.site.folder(folder.name): folder for folder in folders}
    # The attempts before the last two that are here have come whole, and write no more.
    first = {
        there: min(RunLayout(folder).attempt_numbers()[-2:], default=0)
        for there, folder in here.items()
    }
    have = {there: report_sizes(folder, first[there]) for there, folder in here.items()}
    with link.call("reports", folders=have, first_attempts=first) as (lines, stream):
        for line in lines:
            folder = here[line["folder"]]
            if "manifests" in line:
                _prune(
                    folder, have[line["folder"]].keys() - set(line["manifests"]), line["manifests"]
                )
            else:
                write_report(folder, line, stream)


def write_report(folder: Path, line: dict[str, Any], stream: IO[bytes]) -> None:
    """Store one file, or its new end, from a reply of the transfer server."""
    if not REPORT.fullmatch(line["name"]):
        raise ValueError(f"it names the file {line['name']!r}")
    path, data = folder / line["name"], read_exactly(stream, line["size"])
    for parent in reversed(path.relative_to(folder).parents[:-1]):
        (folder / parent).mkdir(exist_ok=True)  # But not the folder of a removed job.
    if line["offset"] is None:
        with replacing(path) as whole:
            whole.writelines(data)
    else:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as growing:
            growing.seek(line["offset"])
            growing.writelines(data)


def _prune(folder: Path, gone: set[str], kept: list[str]) -> None:
    """Drop the manifests that the site has dropped, unless they are all that there is."""
    for name in gone:
        if name.startswith("checkpoints/") and kept:
            (folder / name).unlink(missing_ok=True)


def fetch_checkpoint(
    link: TransferClient, folder: Path, name: str, only: list[str] | None = None
) -> None:
    """Fetch the pieces that are not here yet. One that is damaged there stays missing."""
    checkpoints = checkpoints_in(folder)
    with contextlib.suppress(DamagedError):
        wanted = checkpoints.pieces.missing(only or checkpoints.manifest(name).digests())
        fetch_pieces(
            link, f"{link.site.folder(folder.name)}/checkpoints/pieces", wanted, checkpoints.pieces
        )


def fetch_pieces(link: TransferClient, there: str, wanted: Sequence[str], pieces: Pieces) -> None:
    """Download pieces from the folder `there`.

    Each is stored under the hash of what arrived, and is on the disk when this returns.
    """
    if not wanted:
        return

    pieces.folder.mkdir(parents=True, exist_ok=True)

    def counted(blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            link.meter.add(len(block))
            yield block

    def fetch(names: Sequence[str], at_most: int | None = None) -> bool:
        with link.call("send", folder=there, names=names, at_most=at_most) as (lines, stream):
            for _, line in zip(names, lines, strict=False):
                if at_most and line.get("too_large"):
                    return False
                piece = pieces.take(counted(read_exactly(stream, min(line["size"], PIECE_BYTES))))
                syncs.append(pool.submit(sync_folder, piece))
        return True

    syncs: list[Future[None]] = []
    count = min(link.lanes, len(wanted))
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        if not fetch(wanted, _WORTH_LANES if count > 1 else None):
            with ThreadPoolExecutor(count) as lanes:
                list(lanes.map(fetch, (wanted[lane::count] for lane in range(count))))
    for done in syncs:
        done.result()
    pieces.sync()


def remove_job(link: TransferClient, job_id: str, sweep: str | None = None) -> int:
    """Remove a job from its site, and `sweep` too if given. Returns the bytes freed."""
    secrets = link.site.secrets(job_id)
    paths = [link.site.folder(job_id), secrets, str(Path(secrets).with_suffix(".env"))]
    paths += [link.site.sweep(sweep)] if sweep else []
    # On a claim, the root is a folder of our own making, and its caches cost money.
    root = link.site.claim and link.site.root
    said = link.ask("remove", silence=600, paths=paths, root_if_unused=root)
    return sum(line["freed"] for line in said if type(line.get("freed")) is int)
