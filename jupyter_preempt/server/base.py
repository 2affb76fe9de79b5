"""What all handlers share."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jupyter_server.base.handlers import JupyterHandler

from ..views.board import Board

T = TypeVar("T")


async def off_loop(function: Callable[..., T], *args: Any) -> T:
    """Call a blocking function in a thread of its own, and await its result.

    In a shared pool, a slow cluster could keep the server from saving a notebook. And a pool's
    threads are waited for when the server exits.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="preempt", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Handler(JupyterHandler):
    """The base of the extension's handlers, which share one `Board`."""

    auth_resource = "preempt"

    @property
    def board(self) -> Board:
        return self.settings["preempt_board"]
