"""Who and what passes a forward that listens on this machine."""

import os
import socket
import subprocess
import sys

import httpx
import pytest
from rigs import confine, parts, terminal
from rigs.ports import free_port

from jupyter_preempt.api.access import loopback

REQUEST = (
    b"GET /username-a=1 HTTP/1.1\r\nCookie: username-127-0-0-1-8888=%s; theme=dark; "
    b"username-127-0-0-1-6006=own; jupyterhub-user-me=%s\r\n\r\nusername-b=body"
)


def test_jupyters_login_is_masked_wherever_the_request_is_cut():
    sent, expected = REQUEST % (b'"2|secret"', b"hub"), REQUEST % (b"x" * 10, b"xxx")
    for size in range(1, len(sent) + 1):
        mask = loopback.LoginMask(6006)
        assert b"".join(mask(sent[at : at + size]) for at in range(0, len(sent), size)) == expected


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_only_an_open_connection_is_known_to_be_this_users(platform, monkeypatch):
    with loopback.listen(0) as server, socket.create_connection(server.getsockname()) as client:
        monkeypatch.setattr(sys, "platform", platform)
        with server.accept()[0] as connection:
            assert loopback.is_from_this_user(connection)
            client.close()  # The kernel now lists it as root's.
            assert not loopback.is_from_this_user(connection)


def as_a_colleague(request):
    """The kernel notes whose a socket is when it is made."""
    os.seteuid(confine.USERS["colleague"])
    try:
        return request()
    finally:
        os.seteuid(0)


@pytest.mark.hub
def test_a_terminals_forward_serves_only_its_own_user(gated):
    if reason := confine.why_not_confined(uid=0):
        parts.missing(f"There is no second user, because {reason}")
    job, port = gated.queue(), free_port()
    terminal.reaches(job)
    echo = (
        "import socket, sys; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))\n"
        "while c := s.accept()[0]: c.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + c.recv(9999)); c.close()"
    )
    words = ["forward", job.id, f"0:{port}", "--", sys.executable, "-c", echo, str(port)]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyter_preempt", *words], stdout=subprocess.PIPE, text=True
    ) as forward:
        try:
            url = httpx.URL(forward.stdout.readline().split()[0])
            cookie = {"Cookie": "username-127-0-0-1-8888=secret"}
            assert "8888=xxxxxx" in httpx.get(url, headers=cookie, timeout=60, trust_env=False).text
            with as_a_colleague(socket.socket) as theirs:
                theirs.settimeout(60)
                theirs.connect((url.host, url.port))
                assert theirs.recv(99) == b""
        finally:
            forward.terminate()
