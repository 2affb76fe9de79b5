"""Proxies HTTP requests to a port of a job's worker, if the user has forwarded that port."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import tempfile
import threading
import time
from urllib.parse import urlsplit

import httpx
from jupyter_server.auth.decorator import authorized
from tornado import iostream, web

from ..api.access.tunnels import Tunnel
from ..api.status.status_text import plain_text
from ..backends.base import no_worker
from ..formats.errors import PreemptError
from ..store.jobs import Store
from ..views.feed import checked_id
from .base import Handler, off_loop

_UNUSED_FOR = 900.0
# Lists of what may pass, so that neither the user's login nor a worker's cookie does.
_REQUEST_HEADERS = (
    "accept",
    "accept-encoding",
    "accept-language",
    "content-type",
    "range",
    "if-none-match",
)
_RESPONSE_HEADERS = (
    *("content-type", "content-encoding", "content-disposition", "content-range", "accept-ranges"),
    *("cache-control", "etag", "last-modified", "location", "content-security-policy"),
)


class _SocketTunnel:
    """A tunnel on a socket in a private folder, which the machine's other users cannot reach."""

    def __init__(self, store: Store, job_id: str, port: int, command: list[str]) -> None:
        self.command = command
        self.used = time.monotonic()
        self.trouble = ""
        self.closed = False
        self._folder = tempfile.TemporaryDirectory(prefix="preempt-", dir="/tmp")
        self.path = os.path.join(self._folder.name, "socket")
        server = socket.socket(socket.AF_UNIX)
        server.bind(self.path)
        server.listen(64)
        tunnel = Tunnel(store, job_id, port, command, lambda text: setattr(self, "trouble", text))
        threading.Thread(
            target=self._serve, args=(tunnel, server), name="preempt", daemon=True
        ).start()

    def _serve(self, tunnel: Tunnel, server: socket.socket) -> None:
        with self._folder, server, contextlib.suppress(PreemptError):  # The job has been removed.
            try:
                tunnel.serve(
                    server, lambda: self.closed or time.monotonic() - self.used > _UNUSED_FOR
                )
            finally:
                self.closed = True


_tunnels: dict[tuple[str, int], _SocketTunnel] = {}
_lock = threading.Lock()


def _tunnel_to(store: Store, job_id: str, port: int) -> _SocketTunnel:
    job = store.read(checked_id(job_id))
    if (command := job.forwards.get(str(port))) is None:
        raise PreemptError(f"That port is not forwarded. Run `%preempt forward {job.id} {port}`.")
    if not job.active:
        raise no_worker(job)
    with _lock:
        found = _tunnels.get((job_id, port))
        if found and found.command != command:
            found.closed = True
        if not found or found.closed:
            found = _tunnels[job_id, port] = _SocketTunnel(store, job_id, port, command)
        found.used = time.monotonic()
        return found


class Forward(Handler):
    """Proxies any request under `/preempt/forward/JOB/PORT/`."""

    def check_xsrf_cookie(self) -> None:
        """Accept a request from this server's own pages: a worker's pages lack Jupyter's token."""
        headers = self.request.headers
        if urlsplit(headers.get("Referer", "")).netloc != headers.get("Host"):
            super().check_xsrf_cookie()

    def _refuse(self, status: int, text: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        if status == 502:  # The next worker may be there by then.
            self.set_header("Refresh", "5")
        self.finish(plain_text(text))

    @web.authenticated
    @authorized(action="execute")
    async def get(self, job_id: str, port: str, path: str | None) -> None:
        try:
            tunnel = await off_loop(_tunnel_to, self.board.store, job_id, int(port))
        except PreemptError as error:
            return self._refuse(404, str(error))
        # Tornado has unquoted `path`, and the worker is to get it as it was sent.
        before, own, rest = self.request.path.partition(f"/preempt/forward/{job_id}/{port}")
        if not path:
            return self.redirect(f"{before}{own}/")
        target = f"http://localhost:{port}{rest}"
        if self._query:
            target += f"?{self._query}"
        try:
            await self._proxy(tunnel, target, before + own)
        except iostream.StreamClosedError:
            return
        except (httpx.HTTPError, httpx.InvalidURL):
            if self._headers_written:
                self.request.connection.close()  # type: ignore[union-attr]
            else:
                self._refuse(502, tunnel.trouble or "The job's worker does not answer.")

    post = put = patch = delete = head = get

    @property
    def _query(self) -> str:
        pairs = self.request.query.split("&")
        return "&".join(pair for pair in pairs if pair.partition("=")[0] not in ("token", "_xsrf"))

    async def _proxy(self, tunnel: _SocketTunnel, target: str, base: str) -> None:
        request = self.request
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        headers.setdefault("accept-encoding", "identity")
        transport = httpx.AsyncHTTPTransport(uds=tunnel.path, verify=False)  # No TLS is spoken.
        async with (
            httpx.AsyncClient(transport=transport, timeout=120, trust_env=False) as client,
            client.stream(
                str(request.method), target, headers=headers, content=request.body
            ) as reply,
        ):
            self.set_status(reply.status_code, reply.reason_phrase or "Unknown")
            self.clear_header("Content-Type")
            for name in (name for name in _RESPONSE_HEADERS if name in reply.headers):
                value = reply.headers[name]
                if name == "location":
                    value = re.sub(r"^(https?://localhost:\d+)?/(?!/)", lambda _: f"{base}/", value)
                self.add_header(name, value)
            async for block in reply.aiter_raw():
                tunnel.used = time.monotonic()
                self.write(block)
                await self.flush()
        self.finish()

    def compute_etag(self) -> None:
        return None
