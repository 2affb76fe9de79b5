"""Starts a process of ours that outlives the kernel or server which needs it."""

from __future__ import annotations

import subprocess
import sys
from typing import IO

from .logout import outliving_the_login


def start_module(name: str, *arguments: str, output: IO[bytes]) -> None:
    """Start `python -m NAME`, in a session of its own and not as a child of this process."""
    command = outliving_the_login([sys.executable, "-m", name, *arguments])
    # The shell exits at once, so the process is not a child that a kernel's shutdown would end.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        check=True,
    )
