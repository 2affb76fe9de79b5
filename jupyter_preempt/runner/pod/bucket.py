"""A job's checkpoints in object storage, through fsspec. It runs as a program, on the client or a pod.

Each machine writes under a number of its own, so one that was given up and comes back cannot touch
what its successor has stored: `URL/NUMBER/pieces/`, `URL/NUMBER/checkpoints/`, and the reports.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from ...formats import inputs
from ...formats.atomic_files import replacing
from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL, Checkpoints, newest_first, parse_manifest
from ...formats.event_log import EventLog
from ...formats.events import Start
from ...formats.pieces import DamagedError
from ...formats.run_layout import RunLayout
from ..remote.transfer_server import REPORT

# How the errors begin that trying again does not mend.
PERMANENT_ERRORS = (
    *("FileNotFound", "Permission", "NoCredentials", "Import", "Module", "Damaged"),
    *("OSError: Forbidden", "RefreshError", "ClientAuthenticationError"),  # Of gcsfs and adlfs.
)
PART = 8 << 20  # A longer report goes on in `NAME.1`, `NAME.2`, since an object cannot be added to.
ANY_MEMBER = "member/"  # In the archive that a sweep shares, this stands for the job's folder.
_LARGEST_ANSWER = 64 << 20
_PLAIN = re.compile(r"[\w-]+\.json", re.ASCII)
_MARK = re.compile(r"\d+/(launch|attempt)-(\d+)")


class Bucket:
    """The files under one job's prefix in a bucket."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.fs, root = fsspec.core.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=True
        )
        self.root = root.rstrip("/")

    def path(self, name: str) -> str:
        """The store's own name for a file. With `../`, that is one in a folder beside the job's."""
        if name.startswith("../"):
            return f"{os.path.dirname(self.root)}/{name[3:]}"
        return f"{self.root}/{name}"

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

    def put_growing(self, name: str, path: Path, stored: int, size: int = sys.maxsize) -> int:
        """Store what a file has gained from `stored` bytes up to `size`. Returns how far that went."""
        with open(path, "rb") as file:
            file.seek(stored - stored % PART)
            while True:
                number, data = file.tell() // PART, file.read(max(0, min(PART, size - file.tell())))
                self.put(f"{name}.{number}" if number else name, data)
                if len(data) < PART:
                    return file.tell()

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


def _download(
    bucket: Bucket, checkpoints: Checkpoints, number: int, name: str, only: list[str] | None = None
) -> None:
    checkpoint = parse_manifest(bucket.get(f"{number}/checkpoints/{name}.json"))
    pieces = checkpoints.pieces
    in_parallel(
        lambda d: pieces.put(bucket.get(f"{number}/pieces/{d}")),
        pieces.missing(only or checkpoint.digests()),
    )
    if not only:
        checkpoints.commit(name, checkpoint, fence=lambda: None)


def fetch(
    bucket: Bucket, folder: str, name: str, or_another: bool = False, only: list[str] | None = None
) -> str | None:
    """Download a checkpoint, or `only` some of its pieces. Returns its name, if it was there."""
    every = bucket.manifests()
    others = [pair for pair in every if pair[1] not in (name, FINAL)] if or_another else []
    for number, found in [pair for pair in every if pair[1] == name] + others:
        with contextlib.suppress(DamagedError, FileNotFoundError):
            _download(bucket, checkpoints_in(Path(folder)), number, found, only)
            if found != FINAL:  # The next attempt's checkpoints have to count as newer.
                RunLayout(Path(folder)).attempt(int(found.split("-")[0])).mkdir(
                    parents=True, exist_ok=True
                )
            return found
    return None


def _numbers(keys: Iterable[str]) -> list[int]:
    return sorted({int(first) for key in keys if (first := key.split("/")[0]).isdecimal()})


def order_of_reports(name: str) -> tuple[float, bool]:
    """Whoever sees an attempt's end, or a later attempt, takes its other reports to be whole."""
    attempt = re.match(r"attempts/(\d+)/", name)
    return int(attempt[1]) if attempt else float("inf"), name.endswith("events.jsonl")


def _download_reports(
    bucket: Bucket, sizes: dict[str, int], folder: str, wanted: Callable[[int, str], object]
) -> None:
    """Of each file, the longest that any machine has stored, and of those the latest."""

    def parts(key: str) -> list[str]:
        later = (f"{key}.{number}" for number in itertools.count(1))
        return [key, *itertools.takewhile(sizes.__contains__, later)]

    best: dict[str, tuple[int, int]] = {}
    for key in sizes:
        number, _, name = key.partition("/")
        is_report = REPORT.fullmatch(name) and not name.startswith("checkpoints")
        if number.isdecimal() and is_report and wanted(int(number), name):
            size = sum(sizes[part] for part in parts(key))
            best[name] = max(best.get(name, (0, 0)), (size, int(number)))

    def is_new(name: str) -> bool:
        path = Path(folder, name)
        return name.endswith("step") or not path.exists() or path.stat().st_size < best[name][0]

    def one(place: int) -> None:
        path, (size, number) = Path(folder, names[place]), best[names[place]]
        keys = parts(f"{number}/{names[place]}")
        whole = min(path.stat().st_size // PART, len(keys) - 1) if path.exists() else 0
        with replacing(Path(staging, str(place))) as file:
            if whole:  # A report only grows, so the parts that are here stay as they are.
                with open(path, "rb") as here:
                    file.writelines(here.read(PART) for _ in range(whole))
            file.writelines(map(bucket.get, keys[whole:]))
            file.truncate(min(size, file.tell()))  # What came after the listing would be ahead.

    names = sorted(filter(is_new, best), key=order_of_reports)
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".incoming-", dir=folder) as staging:
        in_parallel(one, range(len(names)))
        for place, name in enumerate(names):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(staging, str(place)), Path(folder, name))


def catch_up(
    bucket: Bucket, folder: str, number: int | None, last: int | None = None
) -> list[str] | None:
    """Download a lost machine's reports, or all machines', up to attempt `last`.

    Returns the newest checkpoint.
    """

    def wanted(machine: int, name: str) -> bool:
        attempt = re.match(r"attempts/(\d+)/", name)
        return number in (None, machine) and not (last and attempt and int(attempt[1]) > last)

    # The reports are stored before their checkpoint, so they are listed after it.
    newest = next((pair for pair in bucket.manifests() if number in (None, pair[0])), None)
    _download_reports(bucket, bucket.sizes(), folder, wanted)
    if not newest:
        return None
    return [newest[1], bucket.get(f"{newest[0]}/checkpoints/{newest[1]}.json").decode()]


def small_files(bucket: Bucket, prefix: str, but: list[str]) -> dict[str, str]:
    """The texts in a folder, by their names."""
    sizes = bucket.sizes(prefix)
    names = [n for n in sizes if n not in but and _PLAIN.fullmatch(n) and sizes[n] < 1 << 16]
    return {name: bucket.get(f"{prefix}/{name}").decode(errors="replace") for name in names}


def overview(
    bucket: Bucket, prefix: str, but: list[str], folder: str | None
) -> tuple[dict[str, str], list[str] | None]:
    """`small_files`, and then with a `folder` what `catch_up` returns, which is thus no older."""
    texts = small_files(bucket, prefix, but)
    return texts, catch_up(bucket, folder, None) if folder else None


def put_text(bucket: Bucket, name: str, text: str) -> None:
    bucket.put(name, text.encode())


def exchange(bucket: Bucket, name: str, text: str, answer: str) -> str | None:
    """Store a text, and wait a few seconds for the file `answer`. Takes that, if it comes."""
    put_text(bucket, name, text)
    for _ in range(6):
        if bucket.fs.exists(bucket.path(answer)):
            found = bucket.fs.cat_file(bucket.path(answer), end=_LARGEST_ANSWER)
            bucket.remove([answer])
            return bytes(found).decode(errors="replace")
        time.sleep(0.5)
    return None


def _pack(files: dict[str, str], stream: IO[bytes]) -> None:
    with stream, tarfile.open(fileobj=stream, mode="w|", dereference=True) as archive:
        for name, source in files.items():
            archive.add(source, name)


def _unpack(stream: IO[bytes], folder: Path) -> None:
    with stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            is_shared = member.name.startswith(ANY_MEMBER)
            path = (folder if is_shared else folder.parents[1]) / member.name.removeprefix(
                ANY_MEMBER
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), file)
            path.chmod(member.mode | 0o600)
            os.utime(path, (member.mtime, member.mtime))


def seed(bucket: Bucket, folder: str, parcel: str, files: dict[str, str]) -> None:
    """Store what a machine needs to start while the client is off. `files` go into one archive."""
    sizes, root = bucket.sizes(), Path(folder)
    if not bucket.fs.exists(path := bucket.path(parcel)):
        if "file" in bucket.fs.protocol:
            bucket.fs.makedirs(os.path.dirname(path), exist_ok=True)
        with bucket.fs.transaction:  # It appears whole or not at all.
            _pack(files, bucket.fs.open(path, "wb"))
        bucket.remove(key for key in sizes if key.endswith(".tar"))
    own = max(_numbers(sizes), default=0) + 1
    stored = {(key.partition("/")[2], size) for key, size in sizes.items()}
    for report in (*root.glob("attempts/*/events.jsonl"), *root.glob("attempts/*/step")):
        if (name := str(report.relative_to(root)), report.stat().st_size) not in stored:
            bucket.put(f"{own}/{name}", report.read_bytes())
    checkpoints, there = checkpoints_in(root), [name for _, name in bucket.manifests()]
    for name, checkpoint in itertools.islice(checkpoints.whole(warn=lambda text: None), 1):
        if name not in there and newest_first([name, *there])[0] == name:
            pieces = checkpoints.pieces
            in_parallel(
                lambda d: bucket.put(f"{own}/pieces/{d}", pieces.read([d])),  # noqa: B023
                checkpoint.digests(),
            )
            bucket.put(f"{own}/checkpoints/{name}.json", checkpoints.path(name).read_bytes())


def claim(bucket: Bucket, number: int, attempt: int) -> None:
    """Reserve an attempt's number. The client may hear of an attempt that the bucket never does."""
    bucket.put(f"{number}/attempt-{attempt}", b"")


def restore(bucket: Bucket, folder: str, parcel: str, launch: int, tag: str) -> int | None:
    """Make a job's folder on a new machine. Returns its number, or None if it has been replaced."""
    sizes, layout = bucket.sizes(), RunLayout(Path(folder))
    marks = [found.groups() for key in sizes if (found := _MARK.fullmatch(key))]
    if any(kind == "launch" and int(number) > launch for kind, number in marks):
        return None
    own = max(_numbers(sizes), default=0) + 1
    bucket.put(f"{own}/launch-{launch}", b"")
    _unpack(bucket.fs.open(bucket.path(parcel), "rb"), layout.root)
    _download_reports(bucket, sizes, folder, lambda _, n: n.endswith(("/events.jsonl", "/step")))
    if (there := bucket.manifests()) and not fetch(bucket, folder, there[0][1], or_another=True):
        raise DamagedError("none of the job's checkpoints is whole, so it would start afresh")
    last = max([0, *layout.attempt_numbers(), *(int(n) for kind, n in marks if kind == "attempt")])
    for number in range(1, last + 1):
        if not layout.events(number).exists():
            layout.attempt(number).mkdir(parents=True, exist_ok=True)
            with contextlib.closing(EventLog(layout.events(number))) as events:
                events.emit(Start(launch=tag))
    claim(bucket, own, last + 1)
    return own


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
        path, (size, moment) = target / name, listing[name]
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
            os.utime(partial, (moment, moment))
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
