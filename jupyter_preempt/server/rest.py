"""The REST routes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import iostream, web

from ..api.results.logs import LogReader
from ..formats.errors import PreemptError
from ..store.jobs import NoSuchJobError
from ..views import files, requests
from ..views.feed import checked_id
from .base import Handler, off_loop

T = TypeVar("T")


class _Rest(Handler, APIHandler):
    async def work(self, function: Callable[[], T], refusal: int = 409) -> T:
        try:
            return await off_loop(function)
        except (PreemptError, OSError) as error:
            self.set_status(404 if isinstance(error, NoSuchJobError) else refusal)
            raise web.Finish(json.dumps({"message": self.board.store.explain(error)})) from None

    async def answer(self, function: Callable[[], Any]) -> None:
        self.finish(await self.work(lambda: json.dumps(function())))

    def finish(self, *args: Any, **keywords: Any) -> Any:
        # Looking is no activity, or an open tab would keep a hub from ever culling the server.
        self._track_activity = self.request.method != "GET"
        return super().finish(*args, **keywords)

    async def download(self, name: str, kind: str, blocks: Iterator[bytes]) -> None:
        self.set_attachment_header(name.encode(errors="replace").decode())
        self.set_header("Content-Type", kind)
        self.set_header("Content-Security-Policy", "sandbox; default-src 'none'")
        try:
            while (block := await off_loop(next, blocks, None)) is not None:
                self.write(block)
                await self.flush()
        except iostream.StreamClosedError:
            return
        except OSError:  # The status has gone out. A cut connection says that this is not all.
            self.request.connection.close()  # type: ignore[union-attr]
            return
        self.finish(set_content_type=kind)


class Jobs(_Rest):
    """Returns the status of all jobs."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(lambda: [row["status"] for row in self.board.rows().values()])


class Job(_Rest):
    """Returns the status of one job."""

    @web.authenticated
    @authorized
    async def get(self, job_id: str) -> None:
        await self.answer(lambda: self.board.row(checked_id(job_id))["status"])


class Act(_Rest):
    """Cancels, resumes, evicts or removes a job, or forwards one of its ports."""

    @web.authenticated
    @authorized(action="execute")
    async def post(self, job_id: str, do: str) -> None:
        body = self.get_json_body() or {}
        given = {**body, "job": job_id, "do": do} if isinstance(body, dict) else body
        action = await self.work(lambda: requests.parsed(requests.Action, given), refusal=400)
        await self.answer(lambda: {"notes": requests.act(self.board.store, action)})


class Log(_Rest):
    """Downloads a job's whole log."""

    @web.authenticated
    @authorized
    async def get(self, job_id: str) -> None:
        store = self.board.store
        layout = await self.work(
            lambda: store.folder(store.read_or_salvage(checked_id(job_id)).id).layout
        )
        reader = await self.work(lambda: LogReader(layout))
        blocks = (text.encode() for text in reader.read())
        await self.download(f"{job_id}.log", "text/plain; charset=utf-8", blocks)


class File(_Rest):
    """Downloads a file from a job's safe checkpoint."""

    @web.authenticated
    @authorized
    async def get(self, job_id: str, name: str) -> None:
        store = self.board.store
        blocks = await self.work(lambda: files.content(store, checked_id(job_id), name), 404)
        kind = files.picture_type(name) or "application/octet-stream"
        await self.download(os.path.basename(name), kind, blocks)


class Table(_Rest):
    """Downloads the metrics or the usage of a job or a sweep, as CSV."""

    @web.authenticated
    @authorized
    async def get(self, job_id: str, which: str) -> None:
        blocks = await self.work(lambda: requests.table(self.board.store, job_id, which))
        await self.download(f"{job_id}-{which}.csv", "text/csv; charset=utf-8", blocks)
