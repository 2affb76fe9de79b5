"""Adds the routes to a Jupyter server, and keeps a supervisor running while that is up."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path

from jupyter_server.extension.application import ExtensionApp

from ..store.jobs import Store
from ..views.board import Board
from . import forward, rest, stream

_JOB = r"/preempt/api/jobs/([^/]+)"
ROUTES = [
    (r"/preempt/api/jobs", rest.Jobs),
    (_JOB, rest.Job),
    (rf"{_JOB}/(cancel|resume|evict|forward)", rest.Act),
    (rf"{_JOB}/(remove)", rest.Act),
    (rf"{_JOB}/log", rest.Log),
    (rf"{_JOB}/files/(.+)", rest.File),
    (rf"{_JOB}/(metrics|usage)\.csv", rest.Table),
    (r"/preempt/forward/([^/]+)/([0-9]{1,5})(/.*)?", forward.Link),
    (r"/preempt/page/([\w-]+)/([0-9]{1,5})/([0-9a-f]{40})(/.*)", forward.Page),
    (r"/preempt/api/stream", stream.Stream),
]


class PreemptApp(ExtensionApp):
    """The Jupyter server extension."""

    name = "jupyter_preempt"

    def initialize_settings(self) -> None:
        assert self.serverapp
        board = Board(Store())
        self.settings["preempt_board"] = board
        self.settings["preempt_root"] = Path(os.path.abspath(self.serverapp.root_dir))
        threading.Thread(
            target=_keep_supervised, args=(board,), name="preempt", daemon=True
        ).start()

    def initialize_handlers(self) -> None:
        self.handlers.extend(ROUTES)


def _keep_supervised(board: Board) -> None:
    while True:
        board.keep_supervised()
        time.sleep(10)
