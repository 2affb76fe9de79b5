"""Tells the job's inputs and outputs from the system's files, packages, caches and locks."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from ...formats.run_variables import IGNORED_FILES

_OF_THE_SYSTEM = "/proc /sys /dev /var/cache /var/lib/dpkg /var/lib/apt /var/spool /var/log"
_OF_AN_INSTALLATION = "bin sbin lib lib64 libexec include share etc conda-meta pkgs pyvenv.cfg"
_CACHE_VARIABLE = re.compile(r"(.*_)?CACHE(_?DIR|_HOME|_PATH)?|(HF|TORCH|KERAS|CUDA)_HOME")
# Lock files and SQLite's shared memory hold no content, and other programs may be using them.
_LOCKS = r".*[.-]lock|lock\.mdb|.*-shm"
GOES_WITH_ITS_FOLDER = re.compile(rf"{_LOCKS}|\.git|\.locks|wandb|__pycache__")
_NAMES = (
    rf"{GOES_WITH_ITS_FOLDER.pattern}|(site|dist)-packages|\.cache|"
    r"(torchinductor_|pymp-|pip-|joblib_memmapping_|openmpi-|krb5cc_|x509up_|ompi\.|(models|datasets)--).*"
)
_ELSEWHERE = re.compile(rf"^(/var)?/run/(?!media/)|/({_NAMES.replace('.*', '[^/]*')})(/|$)")


class Places:
    """Knows which paths outside the working folder are neither undone nor checked."""

    def __init__(self, own: Iterable[object]) -> None:
        """`own` are the runner's folders."""
        prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
        folders = [os.path.join(p, name) for p in prefixes for name in _OF_AN_INSTALLATION.split()]
        folders += [value for name, value in os.environ.items() if _CACHE_VARIABLE.fullmatch(name)]
        folders += [*_OF_THE_SYSTEM.split(), *map(str, own), *named_by_the_user()]
        spellings = {spell(f) for f in folders if os.path.isabs(f) for spell in _SPELLINGS}
        home = os.path.expanduser("~")
        settings = [f"{spell(home).rstrip('/')}/." for spell in _SPELLINGS]
        self._starts = (*(f"{folder.rstrip('/')}/" for folder in spellings), *settings)

    def is_ignored(self, path: str) -> bool:
        """Whether a normalised absolute path is no input or output of the job."""
        return (
            path[:1] != "/" or f"{path}/".startswith(self._starts) or bool(_ELSEWHERE.search(path))
        )


_SPELLINGS = os.path.normpath, os.path.realpath


def named_by_the_user() -> list[str]:
    """The files and folders that the user has told the job to ignore."""
    names = os.environ.get(IGNORED_FILES, "").split(os.pathsep)
    return [os.path.normpath(os.path.expanduser(name.strip())) for name in names if name.strip()]
