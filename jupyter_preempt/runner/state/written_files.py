"""The files that the job has open for writing, as Linux sees them, and the objects that hold them."""

from __future__ import annotations

import functools
import os
import re
import weakref
from typing import Any

from ...formats.folder_plan import MIRROR
from ...formats.run_variables import BUNDLE, RUN, STAGE
from ..system import proc
from ..system.proc import WrittenFile
from . import open_files
from .open_files import adapter_of, depth, is_open, path_of

# No result depends on these, or another adapter looks after them.
_OF_NO_CONCERN = re.compile(
    r"^/(dev|proc|sys|run(?!/media/)|var/log)/|-packages/|(^|/)(\.cache|__pycache__|wandb)/"
    r"|/(\.nv|\.triton|torchinductor_[^/]*|torch_extensions|ray/session_[^/]*)/"
    r"|tfevents|[.-]lock$|/lock\.mdb$|(^|/)\.coverage[^/]*$"
)
_A_LOG = re.compile(r"(^|[^a-z])logs?([^a-z]|$)")
_BESIDE_A_DATABASE = re.compile(r"-(wal|shm|journal)$")

_holders: dict[WrittenFile, list[weakref.ref[Any]]] = {}


def is_of_concern(path: str) -> bool:
    """Whether a file may be a result or an input of the job, unlike a cache or one of the runner's."""
    return not (is_the_runners(path) or _OF_NO_CONCERN.search(_within_the_job(path) or path))


def is_the_runners(path: str) -> bool:
    """Whether a file is in the job's folder, and neither in its working folder nor in its inputs."""
    within = _within_the_job(path)
    return bool(within) and not within.startswith((f"{MIRROR}/", "data/", "files/"))


@functools.cache
def _prefix_of(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")


def _within_the_job(path: str) -> str:
    for folder in filter(None, map(os.environ.get, (STAGE, RUN, BUNDLE))):
        if path.startswith(prefix := _prefix_of(folder)):
            return path.removeprefix(prefix)
    return ""


def is_a_log(path: str) -> bool:
    """Whether a file has the word "log" in its name."""
    return bool(_A_LOG.search(os.path.basename(path).lower()))


def is_among(path: str, paths: set[str]) -> bool:
    """Whether a file is one of these, or belongs to a database that is."""
    return not paths.isdisjoint((path, _BESIDE_A_DATABASE.sub("", path), os.path.dirname(path)))


def by_this_process() -> list[WrittenFile]:
    """Those of concern, without the output that the process was started with."""
    files = proc.written_files(os.getpid())
    streams = {file.inode for file in files if file.descriptor <= 2}
    found = [file for file in files if file.inode not in streams and is_of_concern(file.path)]
    inherited = {file.path for file in proc.written_files(os.getppid())} if found else ()
    for gone in _holders.keys() - set(found):
        del _holders[gone]
    return [file for file in found if file.path not in inherited]


def by_other_programs() -> list[str]:
    """The files that programs write which the job has started, and which are still running."""
    own = os.getpid()
    python = proc.executable(own)
    found = []
    for pid in (pid for pid in proc.family(own) if proc.executable(pid) != python):
        source = proc.target_of(pid, 0)
        is_fed = source.startswith("pipe:") and source != proc.target_of(own, 0)
        paths = [
            file.path
            for file in proc.written_files(pid)
            if file.descriptor > 2 or (is_fed and file.descriptor == 1)
        ]
        if is_fed and "ffmpeg" in os.path.basename(proc.executable(pid)):
            paths.append("the output of ffmpeg")  # It opens that only after some frames.
        found += [path for path in paths if is_of_concern(path) and not is_a_log(path)]
    output = {proc.target_of(own, 1), proc.target_of(own, 2)}
    return [path for path in found if path not in output]


def holders_of(file: WrittenFile) -> list[Any]:
    """The writers with an adapter that have this file open, outermost first."""
    known = [reference() for reference in _holders.get(file, ())]
    if file in _holders and all(map(is_open, known)):
        return known
    found: list[Any] = []
    for generation in range(3):  # A file that has just been opened is found without a full search.
        found += [w for w in open_files.writers(generation) if is_among(file.path, {path_of(w)})]
        if any(adapter_of(writer).inner(writer) is None for writer in found):
            break
    found.sort(key=depth, reverse=True)
    _holders[file] = [weakref.ref(writer) for writer in found]
    return found
