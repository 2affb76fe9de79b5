"""A job's checkpoints in object storage, through fsspec. Run as a program, at home or on a pod.

Each machine writes under a number of its own, so one that was given up and comes back cannot touch
what its successor has stored: `URL/NUMBER/pieces/`, `URL/NUMBER/checkpoints/`, and the reports.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..bundle import checkpoints_in
from ..disk import inputs
from ..disk.checkpoints import FINAL, Checkpoints, newest_first, parse_manifest
from ..disk.far import REPORT
from ..disk.pieces import DamagedError
from ..formats import RunLayout, replacing


class Bucket:
    def __init__(self, url: str) -> None:
        import fsspec

        self.fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        self.root = root.rstrip("/")

    def sizes(self, prefix: str = "") -> dict[str, int]:
        base = f"{self.root}/{prefix}".rstrip("/")
        found = self.fs.find(base, detail=True)
        return {name[len(base) + 1 :]: entry["size"] for name, entry in found.items()}

    def put(self, name: str, data: bytes) -> None:
        path = f"{self.root}/{name}"
        if "file" in self.fs.protocol:  # An object appears whole by itself, and a file does not.
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(path)) as file:
                file.write(data)
        else:
            self.fs.pipe_file(path, data)
        if self.fs.size(path) != len(data):
            raise OSError(f"{name} has another size than was sent")

    def get(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(f"{self.root}/{name}"))

    def remove(self, names: Iterable[str]) -> None:
        if paths := [f"{self.root}/{name}" for name in names]:
            self.fs.rm(paths)

    def manifests(self) -> list[tuple[int, str]]:
        """Each one's machine and name, newest first."""
        found: dict[int, list[str]] = {}
        for key in self.sizes():
            number, _, name = key.partition("/checkpoints/")
            if number.isdecimal():
                found.setdefault(int(number), []).append(name.removesuffix(".json"))
        return [(n, name) for n in sorted(found, reverse=True) for name in newest_first(found[n])]


def in_parallel(action: Callable[[Any], object], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(action, items))


def _download(bucket: Bucket, checkpoints: Checkpoints, number: int, name: str) -> None:
    checkpoint = parse_manifest(bucket.get(f"{number}/checkpoints/{name}.json"))
    pieces = checkpoints.pieces
    in_parallel(
        lambda d: pieces.put(bucket.get(f"{number}/pieces/{d}")),
        pieces.missing(checkpoint.digests()),
    )
    checkpoints.commit(name, checkpoint, fence=lambda: None)


def fetch(bucket: Bucket, folder: str, name: str, or_another: bool = False) -> str | None:
    """Download a checkpoint. Returns the name of the one that is whole now, if any."""
    every = bucket.manifests()
    others = [pair for pair in every if pair[1] not in (name, FINAL)] if or_another else []
    for number, found in [pair for pair in every if pair[1] == name] + others:
        with contextlib.suppress(DamagedError, FileNotFoundError):
            _download(bucket, checkpoints_in(Path(folder)), number, found)
            if found != FINAL:  # The next attempt's checkpoints have to count as newer.
                RunLayout(Path(folder)).attempt(int(found.split("-")[0])).mkdir(
                    parents=True, exist_ok=True
                )
            return found
    return None


def catch_up(bucket: Bucket, folder: str, number: int, last: int | None = None) -> list[str] | None:
    """Download a lost machine's reports, up to attempt `last`. Returns its newest checkpoint."""
    for name, size in bucket.sizes(str(number)).items():
        if last and (attempt := re.match(r"attempts/(\d+)/", name)) and int(attempt[1]) > last:
            continue
        path = Path(folder, name)
        grown = name.endswith("step") or not path.exists() or path.stat().st_size < size
        if REPORT.fullmatch(name) and not name.startswith("checkpoints") and grown:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(bucket.get(f"{number}/{name}"))
    newest = next((name for n, name in bucket.manifests() if n == number), None)
    return [newest, bucket.get(f"{number}/checkpoints/{newest}.json").decode()] if newest else None


def probe(bucket: Bucket) -> None:
    name = f"probe-{uuid.uuid4().hex}"
    bucket.put(name, b"jupyter-preempt")
    bucket.remove([name])


def erase(bucket: Bucket) -> None:
    bucket.remove(bucket.sizes())


def _listing(bucket: Bucket) -> dict[str, tuple[int, int]]:
    """A data set's files. Each gets a time made from its version, so a changed one shows."""
    found = {}
    for path, entry in bucket.fs.find(bucket.root, detail=True).items():
        name = path[len(bucket.root) + 1 :] or "."
        if not path.endswith("/") and ".." not in name.split("/") and not name.startswith("/"):
            version = next(
                (entry[k] for k in ("ETag", "etag", "mtime", "updated") if k in entry), ""
            )
            found[name] = (
                entry["size"],
                int(hashlib.sha256(str(version).encode()).hexdigest()[:7], 16),
            )
    if not found:
        raise FileNotFoundError("there is nothing at that address")
    return found


def describe(bucket: Bucket) -> str:
    return inputs.fingerprint_of((name, *entry) for name, entry in _listing(bucket).items())


def bring(bucket: Bucket, root: str) -> str:
    """Download a data set, once for each disk. Returns its path."""
    listing = _listing(bucket)
    mark = inputs.fingerprint_of((name, *entry) for name, entry in listing.items())
    target = Path(root, "data", mark[:16], os.path.basename(bucket.root))

    def one(name: str) -> None:
        path, (size, time) = target / name, listing[name]
        if not path.is_file():
            partial = Path(root, "data", f"{mark[:16]}-{inputs.short_digest(name)}.part")
            path.parent.mkdir(parents=True, exist_ok=True)
            key = os.path.normpath(f"{bucket.root}/{name}")
            with bucket.fs.open(key, "rb") as source, open(partial, "ab") as file:
                source.seek(file.tell())
                shutil.copyfileobj(source, file, 8 << 20)
            if partial.stat().st_size != size:
                partial.unlink()
                raise OSError(f"{name} changed while it was being fetched")
            os.utime(partial, (time, time))
            partial.rename(path)

    in_parallel(one, listing)
    return str(target)


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    os.environ.update(asked.pop("environment"))
    try:
        print(json.dumps(globals()[asked.pop("do")](Bucket(asked.pop("url")), **asked)))
    except Exception as failure:  # Each kind of storage has errors of its own.
        sys.exit(f"{type(failure).__name__}: {failure}")
