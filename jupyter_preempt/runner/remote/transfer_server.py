"""The remote end of a file transfer. `sync.transfer_client` sends its source with each call.

A login node's own Python may be 3.6, so this module and those that it imports use nothing newer.
The request is one line of JSON. A file goes either way as a line of JSON followed by its bytes.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from typing import IO, Any, Dict, List, Optional

from ...formats.atomic_files import replacing, sync_folder
from ...formats.disk_usage import unshared_bytes

Request = Dict[str, Any]
BLOCK = 1 << 20
# All that a site may write on the client.
REPORT = re.compile(
    r"launches/[\w-]+\.(log|jsonl)|checkpoints/(final|\d+-\d+)\.json"
    r"|attempts/\d{1,9}/((events|metrics|displays)\.jsonl|(output|rank-\d+)\.(log|times)|step)",
    re.ASCII,
)


def say(**fields: Any) -> None:
    """Write one line of the reply."""
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")


def listing(folder: str) -> List[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def copy(source: IO[bytes], target: IO[bytes], size: int, digest: Any = None) -> None:
    while size:
        data = source.read(min(size, BLOCK))
        if not data:
            sys.exit(75)
        if digest:
            digest.update(data)
        size -= target.write(data)


def emit(folder: str, name: str, offset: Optional[int] = None) -> int:
    """Send a file, or with an offset only what it has beyond that. Returns how much was sent."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            size = file.seek(0, os.SEEK_END) - file.seek(offset or 0)
            if size > 0 or offset is None:
                say(folder=folder, name=name, offset=offset, size=size)
                copy(file, sys.stdout.buffer, size)
            return max(size, 0)
    except FileNotFoundError:  # Pruned meanwhile.
        return 0


def growing_files(folder: str, have: Dict[str, Any], first_attempt: int = 0) -> None:
    """Send what the reports have beyond the sizes in `have`, which is brought up to date.

    What is sent first is never ahead of what is sent after it. Attempts go oldest first, so a client
    that has a part of one has all that the earlier ones had written by then.
    """
    _send_growth(folder, ["launches/" + name for name in listing(folder + "/launches")], have)
    numbers = sorted(int(n) for n in listing(folder + "/attempts") if n.isdecimal())
    # An attempt may go on writing for a moment after the next has started.
    last_two = numbers[-2:]
    for number in numbers:
        if number >= first_attempt and (number in last_two or f"step {number}" not in have):
            _send_attempt(folder, number, have)


def _send_growth(folder: str, names: List[str], have: Dict[str, Any]) -> None:
    for name in filter(REPORT.fullmatch, names):
        have[name] = have.get(name, 0) + emit(folder, name, have.get(name, 0))


def _send_attempt(folder: str, number: int, have: Dict[str, Any]) -> None:
    attempt = f"attempts/{number}"
    names = ["events.jsonl", "metrics.jsonl", "displays.jsonl", "output.times", "output.log"]
    names += [name for name in listing(f"{folder}/{attempt}") if name.startswith("rank-")]
    _send_growth(folder, [f"{attempt}/{name}" for name in names], have)
    counter = Path(folder, attempt, "step")  # It is written in place, and the others only grow.
    step = counter.read_bytes() if counter.exists() else None
    if step and step != have.get(f"step {number}"):
        emit(folder, f"{attempt}/step", 0)
    have[f"step {number}"] = step


def reports(request: Request) -> None:
    """Send what is new in some jobs' logs, events and manifests."""
    for folder, have in request["folders"].items():
        if os.path.isdir(folder):
            growing_files(folder, have, request["first_attempts"][folder])
            names = [
                "checkpoints/" + n for n in listing(folder + "/checkpoints") if n.endswith(".json")
            ]
            for name in names:
                if name not in have:
                    emit(folder, name)
            say(folder=folder, manifests=names)


def send(request: Request) -> None:
    """Send files. If they come to more than `at_most` bytes, say only that."""
    if request.get("at_most"):
        paths = [os.path.join(request["folder"], name) for name in request["names"]]
        if (
            sum(os.path.getsize(path) for path in paths if os.path.exists(path))
            > request["at_most"]
        ):
            say(too_large=True)
            return
    for name in request["names"]:
        emit(request["folder"], name)


def is_piece(name: str) -> bool:
    """Whether this file is a checkpoint's piece, which is named by its hash."""
    return not name.startswith("data/") and bool(
        re.search(r"(?<!/files)/pieces/[0-9a-f]{64}$", name)
    )


def is_sound(path: str, name: str) -> bool:
    if not is_piece(name):
        return True
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(BLOCK), b""):
            digest.update(block)
    return digest.hexdigest() == os.path.basename(name)


def partial(root: str, name: str) -> str:
    """Where a large input arrives, so that a transfer that is cut off can go on."""
    return os.path.join(root, "data", hashlib.sha256(os.fsencode(name)).hexdigest()[:32] + ".part")


def note_use(folder: str) -> None:
    """`preempt clean` leaves an input alone whose folder has a recent time."""
    with contextlib.suppress(OSError):
        os.utime(folder)


def lacking(request: Request) -> None:
    """Name the files that are not here whole. One that has grown here counts as whole."""
    for entry in {name.split("/")[1] for name in request["sizes"] if name.startswith("data/")}:
        note_use(os.path.join(request["folder"], "data", entry))
    for name, size in request["sizes"].items():
        path, begun = os.path.join(request["folder"], name), partial(request["folder"], name)
        if not os.path.isfile(path) or os.path.getsize(path) < size or not is_sound(path, name):
            say(name=name, have=min(size, os.path.getsize(begun)) if os.path.exists(begun) else 0)


def receive(request: Request) -> None:
    """Store the files that follow the request. They are on the disk when this ends."""
    os.makedirs(request["root"], mode=0o700, exist_ok=True)
    folders = set()
    for line in iter(sys.stdin.buffer.readline, b""):
        header = json.loads(line.decode())
        name, path = header["name"], os.path.join(request["root"], header["name"])
        if not os.path.isdir(os.path.dirname(path)):
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        if name.startswith("data/") and header["offset"] + header["size"] > 8 * BLOCK:
            begun = partial(request["root"], name)
            # Another transfer of it writes the same bytes to the same places.
            with os.fdopen(os.open(begun, os.O_WRONLY | os.O_CREAT, header["mode"]), "wb") as part:
                if os.path.getsize(begun) < part.seek(header["offset"]):
                    sys.exit(75)
                copy(sys.stdin.buffer, part, header["size"])
                part.flush()
                os.fsync(part.fileno())
            if os.path.exists(begun):
                os.replace(begun, path)
        else:
            digest = hashlib.sha256() if is_piece(name) else None
            with replacing(Path(path), header["mode"]) as file:
                copy(sys.stdin.buffer, file, header["size"], digest)
                if digest and digest.hexdigest() != os.path.basename(name):
                    sys.exit(75)  # It is worth another try.
        os.utime(path, (header["time"], header["time"]))
        folders.add(os.path.dirname(path))
    for folder in folders:
        sync_folder(Path(folder))


def read(request: Request) -> None:
    if os.path.exists(request["path"]):
        with open(request["path"]) as file:
            say(text=file.read())


def download(request: Request) -> None:
    import http.client
    import shutil
    import urllib.request

    path = request["path"]
    note_use(os.path.dirname(path))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        try:
            with urllib.request.urlopen(request["url"], timeout=60) as response:
                with replacing(Path(path), 0o600) as file:
                    shutil.copyfileobj(response, file)
                    if file.tell() != int(response.headers.get("Content-Length", file.tell())):
                        raise OSError("the download was cut off")
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(str(error)) from None


def exists(request: Request) -> None:
    path = os.path.abspath(os.path.expanduser(request["path"]))
    say(path=path if os.path.exists(path) else None)


def link_or_copy(source: str, target: str) -> None:
    """Make `target` a hard link to `source`, or else a copy of it."""
    import shutil

    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)


def share(request: Request) -> None:
    """Give a job the files that its sweep has been sent."""
    for name in request["names"]:
        source, target = (os.path.join(request[key], name) for key in ("source", "target"))
        if not (os.path.exists(target) and os.path.samefile(source, target)):
            os.makedirs(os.path.dirname(target), mode=0o700, exist_ok=True)
            temporary = f"{target}.{os.urandom(8).hex()}.tmp"
            link_or_copy(source, temporary)
            os.replace(temporary, target)


def remove(request: Request) -> None:
    import shutil

    for path in request["paths"]:
        if os.path.isdir(path):
            say(freed=unshared_bytes(path))
            shutil.rmtree(path)
        elif os.path.exists(path):
            os.unlink(path)
    root = request.get("root_if_unused")
    if root and os.path.isdir(root) and not listing(root + "/jobs"):
        aside = f"{root}.{os.urandom(8).hex()}"
        os.rename(root, aside)
        shutil.rmtree(aside)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.buffer.readline().decode())
    try:
        globals()[asked["do"]](asked)
    except OSError as failure:
        sys.exit(str(failure))
