"""Removes the environments and the data in a site's folder that no unfinished job there uses.

It reads a request as JSON, and prints a line of JSON for each entry that is unused. The folder may
also serve another store, so the jobs in it count as well as those that the request tells of. It has
to run on Python 3.6.
"""

import contextlib
import fcntl
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Dict, List

from ...formats.disk_usage import unshared_bytes

_KEY = 16  # An entry's files begin with so many digits of a hash.


def _what_jobs_name(root: Path) -> str:
    texts = []
    for job in root.glob("jobs/*"):
        if not (job / "checkpoints/final.json").exists():
            for path in (job / "job.json", job / "run.json", *job.glob("launches/*.sh")):
                with contextlib.suppress(FileNotFoundError):
                    texts.append(path.read_bytes().decode(errors="replace"))
    return "\n".join(texts)


def _entries(folder: Path) -> Dict[str, List[Path]]:
    found: Dict[str, List[Path]] = {}
    for path in sorted(folder.glob("[0-9a-f]" * _KEY + "*")):
        found.setdefault(path.name[:_KEY], []).append(path)
    return found


def _is_being_built(paths: List[Path]) -> bool:
    for path in paths:
        if path.suffix == ".lock":
            with open(path, "a") as lock:
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    return True
                except OSError:  # The disk has no locks.
                    return False
    return False


def _remove(paths: List[Path]) -> None:
    """The link that says that an environment is ready goes first."""
    for path in sorted(paths, key=lambda path: not path.is_symlink()):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def main() -> None:
    request = json.loads(sys.stdin.buffer.read().decode())
    root = Path(request["root"])
    named = request["named"] + _what_jobs_name(root)
    for kind in ("environments", "data"):
        for key, paths in _entries(root / kind).items():
            if key in named or _is_being_built(paths):
                continue
            is_recent = time.time() - max(p.lstat().st_mtime for p in paths) < request["age"]
            size = unshared_bytes(*(str(p) for p in paths if not p.is_symlink()))
            size += sum(p.stat().st_size for p in paths if p.is_file() and not p.is_symlink())
            if not (is_recent or request["is_a_dry_run"]):
                _remove(paths)
            print(
                json.dumps({"path": str(root / kind / key), "bytes": size, "is_recent": is_recent})
            )


if __name__ == "__main__":
    try:
        main()
    except OSError as failure:
        sys.exit(str(failure))
