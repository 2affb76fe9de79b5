"""Sends a job to its site, and brings back its reports and, when they are needed, its checkpoints.

The site's storage outlives its workers, so a checkpoint is safe there.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..runner.bundle import Bundle
from ..runner.disk.checkpoints import Checkpoints
from ..runner.disk.inputs import files_under
from ..runner.disk.pieces import PIECE_BYTES, DamagedError
from ..runner.formats import FORMAT, RunLayout, replacing
from .link import Link, Upload, read_exactly

# All that a site may write here.
_REPORT = re.compile(
    r"launches/[\w-]+\.(log|jsonl)|checkpoints/(final|\d+-\d+)\.json"
    r"|attempts/\d{1,9}/(events\.jsonl|metrics\.jsonl|output\.log|step)",
    re.ASCII,
)


def _checkpoints(folder: Path) -> Checkpoints:
    return Checkpoints(RunLayout(folder).checkpoints, [Bundle(folder / "bundle").pieces.folder])


def _reports_in(folder: Path) -> dict[str, Path]:
    paths = [
        p for part in ("launches/*", "attempts/*/*", "checkpoints/*") for p in folder.glob(part)
    ]
    named = {str(path.relative_to(folder)): path for path in paths}
    return {name: path for name, path in named.items() if _REPORT.fullmatch(name)}


def send_job(link: Link, folder: Path, secrets: dict[str, str], extra: Iterable[Path]) -> None:
    """Send what the site lacks, with the history of a job that ran elsewhere before."""
    paths = [
        p
        for p in files_under(folder / "bundle")
        if "__pycache__" not in p.parts[len(folder.parts) :]
    ]
    paths += [path for name, path in _reports_in(folder).items() if name.startswith("attempts")]
    checkpoints = _checkpoints(folder)
    for name, checkpoint in checkpoints.whole(warn=lambda text: None):
        paths += [*map(checkpoints.pieces.locate, checkpoint.digests()), checkpoints.path(name)]
        break
    private = json.dumps({"format": FORMAT, "secrets": secrets}).encode()
    link.upload(
        [
            *link.lacking({_there(folder, path): path for path in paths}),
            *((_there(folder, path), path) for path in (RunLayout(folder).settings, *extra)),
            (f"secrets/{folder.name}.json", private),
        ]
    )


def send_settings(link: Link, folder: Path) -> None:
    settings = RunLayout(folder).settings
    upload: Upload = _there(folder, settings), settings
    link.upload([upload])


def _there(folder: Path, path: Path) -> str:
    return f"jobs/{folder.name}/{path.relative_to(folder)}"


def fetch_reports(link: Link, folders: Sequence[Path]) -> None:
    """Logs, events and manifests of any number of jobs, in one call."""
    here = {link.site.folder(folder.name): folder for folder in folders}
    have = {
        there: {name: path.stat().st_size for name, path in _reports_in(folder).items()}
        for there, folder in here.items()
    }
    with link.call("reports", folders=have) as (lines, stream):
        for line in lines:
            folder = here[line["folder"]]
            if "manifests" in line:
                _prune(
                    folder, have[line["folder"]].keys() - set(line["manifests"]), line["manifests"]
                )
                continue
            if not _REPORT.fullmatch(line["name"]):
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


def fetch_checkpoint(link: Link, folder: Path, name: str) -> None:
    """Fetch the pieces that are not here yet. One that is damaged there stays missing."""
    checkpoints, wanted = _checkpoints(folder), []
    with contextlib.suppress(DamagedError):
        for digest in sorted(checkpoints.manifest(name).digests()):
            try:
                checkpoints.pieces.locate(digest)
            except DamagedError:
                wanted.append(f"checkpoints/pieces/{digest}")
    if wanted:
        with link.call("send", folder=link.site.folder(folder.name), names=wanted) as (
            lines,
            stream,
        ):
            for line in lines:
                checkpoints.pieces.put(
                    b"".join(read_exactly(stream, min(line["size"], PIECE_BYTES)))
                )
        checkpoints.pieces.sync()


def remove_job(link: Link, job_id: str) -> None:
    secrets = link.site.secrets(job_id)
    link.ask(
        "remove", paths=[link.site.folder(job_id), secrets, str(Path(secrets).with_suffix(".env"))]
    )
