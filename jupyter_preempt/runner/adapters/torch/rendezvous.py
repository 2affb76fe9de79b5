"""Lets a job's ranks meet in a private file, where torch would open a port to anybody.

Torch's `TCPStore` listens on every interface, whatever MASTER_ADDR is, and has no password.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from ....formats.run_variables import RENDEZVOUS
from ...checkpointing import attempt

_meetings = itertools.count()  # A group may be destroyed and made again.


def _meet(
    real: Any, rank: int, size: int, folder: str, url: str, **keywords: Any
) -> Iterator[tuple[Any, int, int]]:
    given = dict(parse_qsl(urlsplit(url).query))
    asked = (int(given.get(n.lower(), os.environ.get(n) or -1)) for n in ("RANK", "WORLD_SIZE"))
    # Otherwise the job has started processes of its own, which may lack this adapter.
    if (own := attempt.of_this_process()) and tuple(asked) == (rank, size):
        if folder:
            store = dist.FileStore(os.path.join(folder, str(next(_meetings))), size)
            if timeout := keywords.get("timeout"):
                store.set_timeout(timeout)
            return iter([(store, rank, size)])
        own.warn(
            "The job's folder has no file locks that all ranks share, so they meet on torch's own "
            "port, which other users can reach. To close it, choose a `workdir` that has locks."
        )
    return real(url, **keywords)


def install() -> None:
    if dist.is_available() and (given := os.environ.get(RENDEZVOUS)):
        rank, size, folder = given.split(" ", 2)
        handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
        handlers["env"] = functools.partial(_meet, handlers["env"], int(rank), int(size), folder)
