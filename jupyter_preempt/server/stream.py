"""The one WebSocket that a page needs. It only reads: actions go through REST."""

from __future__ import annotations

import asyncio
import contextlib
import json
import shlex
import sys
import time
from collections.abc import Coroutine
from typing import Any

from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.websocket import WebSocketMixin
from tornado import websocket

from ..formats.errors import PreemptError
from ..views import requests
from ..views.feed import TICK, Feed, Lane
from ..views.messages import Hello, Message
from ..views.nodes import free_nodes
from .base import Handler, off_loop

_BEAT = 3.0  # A page that hears nothing for some of these says that its data is old.


class Stream(WebSocketMixin, websocket.WebSocketHandler, Handler):
    """Sends a page the news of the topics that it follows, and answers its calls."""

    @ws_authenticated
    @authorized(action="read")
    async def get(self, *args: Any, **keywords: Any) -> None:  # type: ignore[override]
        self._feed = Feed(self.board)
        self._tasks: set[asyncio.Task[None]] = set()
        await super().get(*args, **keywords)

    def open(self, *args: Any, **keywords: Any) -> None:
        super().open(*args, **keywords)
        hello = Hello(
            home=str(self.board.store.root),
            root=str(self.settings["preempt_root"]),
            command=shlex.join([sys.executable, "-m", "jupyter_preempt"]),
            now=time.time(),
        )
        self.write_message(json.dumps(Message(hello=hello)))
        self._start(self._send_news("quick"))
        self._start(self._send_news("slow"))

    def on_close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send_news(self, lane: Lane) -> None:
        """Send one lane's news.

        Each read waits for the last send, so a slow page builds no backlog.
        """

        def message() -> str:
            news = self._feed.news(lane)
            return json.dumps(Message(news=news)) if news else ""

        sent = time.monotonic()
        try:
            while True:
                is_a_beat_due = lane == "quick" and time.monotonic() - sent > _BEAT
                if text := await off_loop(message) or ("{}" if is_a_beat_due else ""):
                    await self.write_message(text)
                    sent = time.monotonic()
                await asyncio.sleep(3 * TICK if lane == "slow" else TICK)
        except websocket.WebSocketClosedError:
            return
        except Exception:  # The page connects again, and is not left looking live.
            self.log.exception("jupyter-preempt cannot follow its jobs")
            self.close()

    def on_message(self, message: str | bytes) -> None:
        try:
            given = json.loads(message)
            if "call" in given:
                self._start(self._answer(given["call"], given["ask"], given["with"]))
            else:
                asked = requests.parsed(requests.Follow, given)
                self._feed.follow(asked.follow, asked.afresh)
        except (ValueError, TypeError, KeyError, PreemptError):
            self.close(1003, "Not a message of jupyter-preempt's.")

    def _look_up(self, what: Any, given: Any) -> Any:
        if what == "nodes":
            query = requests.parsed(requests.NodesQuery, given)
            beside = requests.folder_of(query.notebook, self.settings["preempt_root"])
            return free_nodes(self.board.store, query.profile, beside)
        if what in requests.ABOUT_JOBS:
            jobs = requests.parsed(requests.JobsQuery, given)
            return requests.ABOUT_JOBS[what](self.board.store, jobs)
        if what != "lines":
            raise PreemptError("The stream only reads lines, nodes and facts about jobs.")
        return requests.earlier_lines(self.board.store, requests.parsed(requests.LinesQuery, given))

    async def _answer(self, call: Any, what: Any, given: Any) -> None:
        try:
            reply = Message(call=call, value=await off_loop(self._look_up, what, given))
        except (PreemptError, OSError) as error:
            reply = Message(call=call, error=self.board.store.explain(error))
        with contextlib.suppress(websocket.WebSocketClosedError):
            await self.write_message(json.dumps(reply))
