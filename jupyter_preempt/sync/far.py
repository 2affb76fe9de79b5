"""The far end of a transfer. Its source is sent with each call.

A login node's own Python may be 3.6, so this uses nothing newer, and nothing of ours. The request is
one line of JSON. A file goes either way as a line of JSON followed by its bytes.
"""

import json
import os
import shutil
import sys
import uuid
from typing import IO, Any, Dict, List, Optional

Request = Dict[str, Any]
BLOCK = 1 << 20


def say(**fields: Any) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")


def listing(folder: str) -> List[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def copy(source: IO[bytes], target: IO[bytes], size: int) -> None:
    while size:
        data = source.read(min(size, BLOCK))
        if not data:
            raise OSError("the transfer was cut off")
        size -= target.write(data)


def emit(folder: str, name: str, offset: Optional[int] = None) -> None:
    """With an offset, only what the file has beyond it."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            size = file.seek(0, os.SEEK_END) - file.seek(offset or 0)
            if size > 0 or offset is None:
                say(folder=folder, name=name, offset=offset, size=size)
                copy(file, sys.stdout.buffer, size)
    except FileNotFoundError:  # Pruned meanwhile.
        return


def reports(request: Request) -> None:
    """What is sent first is never ahead of what is sent after it: an exit comes with its results."""
    for folder, have in request["folders"].items():
        if not os.path.isdir(folder):
            continue
        for name in listing(folder + "/launches"):
            if name.endswith((".log", ".jsonl")):
                emit(folder, "launches/" + name, have.get("launches/" + name, 0))
        numbers = sorted(int(n) for n in listing(folder + "/attempts") if n.isdecimal())
        for number in numbers:
            for name in ("events.jsonl", "metrics.jsonl", "output.log"):
                name = f"attempts/{number}/{name}"
                emit(folder, name, have.get(name, 0))
            if number in numbers[-2:] or f"attempts/{number}/step" not in have:
                emit(folder, f"attempts/{number}/step")
        names = [
            "checkpoints/" + n for n in listing(folder + "/checkpoints") if n.endswith(".json")
        ]
        for name in names:
            if name not in have:
                emit(folder, name)
        say(folder=folder, manifests=names)


def send(request: Request) -> None:
    for name in request["names"]:
        emit(request["folder"], name)


def lacking(request: Request) -> None:
    """A file that is longer here has grown since the other end saw it."""
    for name, size in request["sizes"].items():
        path = os.path.join(request["folder"], name)
        if not os.path.isfile(path) or os.path.getsize(path) < size:
            say(name=name)


def receive(request: Request) -> None:
    os.makedirs(request["root"], mode=0o700, exist_ok=True)
    for line in iter(sys.stdin.buffer.readline, b""):
        header = json.loads(line.decode())
        path = os.path.join(request["root"], header["name"])
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with Replacing(path, header["mode"]) as file:
            copy(sys.stdin.buffer, file, header["size"])
        os.utime(path, (header["time"], header["time"]))


def download(request: Request) -> None:
    import http.client
    import urllib.request

    path = request["path"]
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        try:
            with urllib.request.urlopen(request["url"], timeout=60) as response:
                with Replacing(path, 0o600) as file:
                    shutil.copyfileobj(response, file)
                    if file.tell() != int(response.headers.get("Content-Length", file.tell())):
                        raise OSError("the download was cut off")
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(str(error)) from None


def exists(request: Request) -> None:
    path = os.path.abspath(os.path.expanduser(request["path"]))
    say(path=path if os.path.exists(path) else None)


def remove(request: Request) -> None:
    for path in request["paths"]:
        if os.path.isdir(path):
            shutil.rmtree(path)
        elif os.path.exists(path):
            os.unlink(path)


class Replacing:
    def __init__(self, path: str, mode: int) -> None:
        self.path = path
        self.temporary = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
        self.file = os.fdopen(os.open(self.temporary, os.O_WRONLY | os.O_CREAT, mode), "wb")

    def __enter__(self) -> IO[bytes]:
        return self.file

    def __exit__(self, error: object, *_: object) -> None:
        try:
            self.file.close()
            if not error:
                os.replace(self.temporary, self.path)
        finally:
            if os.path.exists(self.temporary):
                os.unlink(self.temporary)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.buffer.readline().decode())
    try:
        globals()[asked["do"]](asked)
    except OSError as failure:
        sys.exit(str(failure))
