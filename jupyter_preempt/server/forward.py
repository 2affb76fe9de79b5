"""Proxies HTTP and WebSockets to a port of a job's worker, if the user has forwarded that port.

The worker's pages are sandboxed, so that they have no origin and with it no Jupyter login. Their own
requests then come without that login too. So the link, which needs it, sends a browser on to an
address with a key in it, and that key opens this one port and nothing else.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import re
import secrets
import socket
import time
from pathlib import Path
from typing import Any

import httpx
from jupyter_server.auth.decorator import allow_unauthenticated, authorized
from tornado import httpclient, iostream, netutil, web, websocket

from ..api.status.status_text import plain_text
from ..formats.errors import PreemptError
from .base import Handler, off_loop
from .socket_tunnels import SocketTunnel, tunnel_to

_SECRET = secrets.token_bytes(32)
_POLICY = (
    "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads; "
    "frame-ancestors 'self'"
)
_STAND_INS = "/.jupyter-preempt-sandbox.js"
_DOCTYPE = re.compile(rb"(?:\xef\xbb\xbf)?(?:(?:\s|<!--[^>]*>)*<!doctype[^>]*>)?", re.IGNORECASE)
_LARGEST_MESSAGE = 256 << 20
_PATIENCE = 120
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
    *("cache-control", "etag", "last-modified", "location"),
)


def _key(job_id: str, port: str) -> str:
    return hmac.new(_SECRET, f"{job_id}/{port}".encode(), "sha256").hexdigest()[:40]


class _Proxy(Handler):
    """What the link and the keyed address have in common."""

    def set_default_headers(self) -> None:
        super().set_default_headers()
        # After the server's own settings, which may have a policy too.
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("Referrer-Policy", "no-referrer")

    def compute_etag(self) -> None:
        return None

    @property
    def _wants_a_page(self) -> bool:
        return self.request.method == "GET" and "text/html" in self.request.headers.get(
            "Accept", ""
        )

    def _rest(self, own: str) -> str:
        """What follows `own` in the address, as it was sent, and without Jupyter's token."""
        pairs = self.request.query.split("&")
        query = "&".join(pair for pair in pairs if pair.partition("=")[0] not in ("token", "_xsrf"))
        return (self.request.path.partition(own)[2] or "/") + (f"?{query}" if query else "")

    def _refuse(self, status: int, text: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        if status == 502:  # The next worker may be there by then.
            self.set_header("Refresh", "5")
        self.finish(plain_text(text))

    async def _tunnel(self, job_id: str, port: str) -> SocketTunnel | None:
        try:
            return await off_loop(tunnel_to, self.board.store, job_id, int(port))
        except PreemptError as error:
            self._refuse(404, str(error))
            return None

    async def _pass_on(self, tunnel: SocketTunnel, port: str, own: str) -> None:
        try:
            await self._proxy(
                tunnel, f"http://localhost:{port}{self._rest(own)}", self.base_url + own
            )
        except iostream.StreamClosedError:
            return
        except (httpx.HTTPError, httpx.InvalidURL):
            if self._headers_written:
                self.request.connection.close()  # type: ignore[union-attr]
            else:
                self._refuse(502, tunnel.trouble or "The job's worker does not answer.")

    async def _proxy(self, tunnel: SocketTunnel, target: str, base: str) -> None:
        request = self.request
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        if self._wants_a_page or "accept-encoding" not in headers:
            headers["accept-encoding"] = "identity"
        transport = httpx.AsyncHTTPTransport(uds=tunnel.path, verify=False)  # No TLS is spoken.
        async with (
            httpx.AsyncClient(transport=transport, timeout=_PATIENCE, trust_env=False) as client,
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
            script = b""
            if self._wants_a_page and _is_a_page(reply):
                script = f'<script src="{base}{_STAND_INS}"></script>'.encode()
            async for block in reply.aiter_raw():
                if script and (start := _DOCTYPE.match(block)):
                    block, script = start[0] + script + block[start.end() :], b""
                tunnel.used = time.monotonic()
                self.write(block)
                await self.flush()
        self.finish()


def _is_a_page(reply: httpx.Response) -> bool:
    """Whether this is the whole of an HTML page to be shown, which a script can be put into."""
    headers = reply.headers
    return (
        headers.get("content-type", "").startswith("text/html")
        and headers.get("content-encoding", "identity") == "identity"
        and not headers.get("content-disposition", "").startswith("attachment")
        and "content-range" not in headers
    )


class Link(_Proxy):
    """`/preempt/forward/JOB/PORT/`, behind the login. It serves programs, and sends browsers on."""

    @web.authenticated
    @authorized(action="execute")
    async def get(self, job_id: str, port: str, path: str | None) -> None:
        if not (tunnel := await self._tunnel(job_id, port)):
            return
        own = f"preempt/forward/{job_id}/{port}"
        if self._wants_a_page:
            page = f"preempt/page/{job_id}/{port}/{_key(job_id, port)}"
            self.redirect(self.base_url + page + self._rest(own))
        elif not path:
            self.redirect(f"{self.base_url}{own}/")
        else:
            await self._pass_on(tunnel, port, own)

    post = put = patch = delete = head = get


class _ToSocket(netutil.Resolver):
    """Leads every host name to one Unix socket."""

    def initialize(self, path: str) -> None:
        self._path = path

    async def resolve(self, *address: Any, **keywords: Any) -> list[tuple[int, Any]]:
        return [(socket.AF_UNIX, self._path)]


class Page(websocket.WebSocketHandler, _Proxy):
    """`/preempt/page/JOB/PORT/KEY/`, which the key alone opens."""

    _worker: websocket.WebSocketClientConnection | None = None

    def check_xsrf_cookie(self) -> None:
        """No cookie counts here."""

    def check_origin(self, origin: str = "") -> bool:
        return True

    def set_cors_headers(self) -> None:
        self.set_header("Access-Control-Allow-Origin", "null")
        self.set_header("Access-Control-Allow-Credentials", "true")

    @property
    def max_message_size(self) -> int:
        return _LARGEST_MESSAGE

    @allow_unauthenticated
    def options(self, *parts: str | None) -> None:
        for name in ("Headers", "Method"):
            if asked := self.request.headers.get(f"Access-Control-Request-{name}"):
                self.set_header(f"Access-Control-Allow-{name.removesuffix('s')}s", asked)
        self.set_header("Access-Control-Max-Age", "600")
        self.set_status(204)

    @allow_unauthenticated
    async def get(self, job_id: str, port: str, key: str, path: str) -> None:
        own = f"preempt/page/{job_id}/{port}/{key}"
        if not hmac.compare_digest(key, _key(job_id, port)):
            if not self._wants_a_page:
                return self._refuse(403, "This address has expired. Load the page again.")
            # The server has been restarted since. The link asks for the login, and gives a new key.
            return self.redirect(f"{self.base_url}preempt/forward/{job_id}/{port}{self._rest(own)}")
        if path == _STAND_INS:
            self.set_header("Content-Type", "text/javascript")
            return self.write(Path(__file__).with_name("sandbox.js").read_bytes())
        if not (tunnel := await self._tunnel(job_id, port)):
            return None
        if self.request.headers.get("Upgrade", "").lower() != "websocket":
            return await self._pass_on(tunnel, port, own)
        return await self._join(tunnel, f"localhost:{port}", self._rest(own))

    post = put = patch = delete = head = get

    async def _join(self, tunnel: SocketTunnel, host: str, rest: str) -> None:
        offered = self.request.headers.get("Sec-WebSocket-Protocol", "")
        request = httpclient.HTTPRequest(
            f"ws://{host}{rest}",
            headers={"Origin": f"http://{host}"},
            connect_timeout=_PATIENCE,
            request_timeout=_PATIENCE,
        )
        try:
            self._worker = await websocket.websocket_connect(
                request,
                max_message_size=_LARGEST_MESSAGE,
                subprotocols=offered.replace(",", " ").split() or None,
                resolver=_ToSocket(path=tunnel.path),
            )
        except (OSError, httpclient.HTTPClientError, websocket.WebSocketError):
            return self._refuse(502, tunnel.trouble or "The job's worker has no WebSocket there.")
        self._tunnel_in_use = tunnel
        with contextlib.closing(self._worker):
            await super().get()  # Until the socket closes.
        return None

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return self._worker.selected_subprotocol if self._worker else None

    def open(self, *args: Any, **keywords: Any) -> None:
        self._relaying = asyncio.ensure_future(self._relay())

    async def _relay(self) -> None:
        assert self._worker
        with contextlib.suppress(websocket.WebSocketClosedError):
            while (message := await self._worker.read_message()) is not None:
                self._tunnel_in_use.used = time.monotonic()
                await self.write_message(message, binary=isinstance(message, bytes))
        self.close(self._worker.close_code, self._worker.close_reason)

    async def on_message(self, message: str | bytes) -> None:
        assert self._worker
        self._tunnel_in_use.used = time.monotonic()
        with contextlib.suppress(websocket.WebSocketClosedError):
            await self._worker.write_message(message, binary=isinstance(message, bytes))
