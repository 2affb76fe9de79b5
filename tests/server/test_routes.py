import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import httpx
import pytest
import websocket
from rigs import terminal
from rigs.jobs import folder_of, queue, record_of, shut_the_laptop
from rigs.server import Stream
from rigs.waiting import until

from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.server.app import ROUTES

READ_ONLY = """
import os
from jupyter_server.auth import Authorizer
class Some(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return resource != "preempt" or action in open("allowed").read().split()
c.ServerApp.authorizer_class = Some
"""
# Whoever unpickles `trap` makes a file.
TRAPPED = """
class Trap:
    def __reduce__(self): return open, ({path!r}, "w")
trap = Trap()
open("page.html", "w").write("<script>alert(1)</script>")
open("a b#?é.png", "wb").write(b"picture")
print("\\x1b[31mred")
"""


def requests_for(job):
    found = [("GET", path) for path in ("jobs", f"jobs/{job}", f"jobs/{job}/log")]
    found += [("GET", f"jobs/{job}/files/page.html"), ("POST", f"jobs/{job}/cancel")]
    found += [("GET", f"jobs/{job}/usage.csv"), ("GET", f"../forward/{job}/80/")]
    found += [("POST", f"jobs/{job}/remove")]
    assert len(found) + 2 == len(ROUTES)  # And the stream, and a forwarded page with its key.
    return found


def test_every_route_is_authenticated_and_authorized(new_server, gated, folder):
    server, job = new_server(config=READ_ONLY), gated.queue()
    for allowed in ("", "read"):
        (folder / "allowed").write_text(allowed)
        for method, path in requests_for(job.id):
            url = urljoin(f"{server.url}preempt/api/", path)
            reply = httpx.request(method, url, trust_env=False)
            assert reply.status_code == 403 or "/login?" in reply.headers["Location"]
            refused = server.api.request(method, url).status_code == 403
            assert refused == (not allowed or method == "POST" or "forward" in path)
        for token, options in [(None, {}), ("wrong", {})] + [(server.token, {})] * (not allowed):
            with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
                Stream(server.url, token, **options)
    cookie = "; ".join(f"{name}={value}" for name, value in server.api.cookies.items())
    assert Stream(server.url, None, cookie=cookie).hello
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        Stream(server.url, None, cookie=cookie, origin="http://elsewhere.example")
    assert "error" in server.stream().ask("act", job=job.id, do="cancel")
    assert not record_of(job).ending


def test_results_are_served_as_bytes_and_never_unpickled(server, tmp_path):
    job = terminal.succeeds(queue(TRAPPED.format(path=str(tmp_path / "sprung"))))
    before = server.api.get(f"{server.url}api/status").json()["last_activity"]
    assert server.api.get("jobs").json() == [terminal.show(job.id)]
    assert server.api.get(f"jobs/{job.id}").json() == terminal.show(job.id)
    assert server.api.get(f"jobs/{job.id}/log").text == "red\n"
    page = server.api.get(f"jobs/{job.id}/files/page.html")
    assert page.headers["Content-Type"] == "application/octet-stream"
    assert "attachment" in page.headers["Content-Disposition"]
    assert "sandbox" in page.headers["Content-Security-Policy"]
    assert server.api.get(f"jobs/{job.id}/files/a%20b%23%3F%C3%A9.png").content == b"picture"
    for kind in ("job", "log", "charts", "files"):
        assert "error" not in server.stream(f"{kind}/{job.id}").wait_for(f"{kind}/{job.id}")
    assert server.api.get(f"{server.url}api/status").json()["last_activity"] == before

    for path in (f"{job.id}/files/..%2Fjob.json", "..%2Fsecrets", "0123abcd", "%00/log"):
        assert server.api.get(f"jobs/{path}").status_code == 404
    assert server.stream("log/../..").wait_for("log/../..")["gone"]
    for body in ('{"notice": "soon"}', "[1]", "{", '{"notice": -1}'):
        assert server.api.post(f"jobs/{job.id}/evict", content=body).status_code == 400
    refusal = server.api.post(f"jobs/{job.id}/resume")
    assert refusal.status_code == 409 and "has finished" in refusal.json()["message"]
    assert not (tmp_path / "sprung").exists()
    job.pull("trap")
    assert (tmp_path / "sprung").exists()

    stream = server.stream("jobs")
    stream.wait_for("jobs")
    terminal.preempt("rm", job.id)
    # Another change of its row, such as the space that it uses, may come first.
    assert stream.wait_for("jobs", lambda news: news["gone"])["gone"] == [job.id]


def test_a_disk_that_hangs_holds_up_nothing_else(server):
    job = terminal.succeeds(queue("print(1)"))
    log = folder_of(job).layout.log(1)
    log.unlink()
    os.mkfifo(log)
    with ThreadPoolExecutor() as pool:
        stream = server.stream(f"log/{job.id}")
        hanging = pool.submit(server.api.get, f"jobs/{job.id}/log")
        for _ in range(20):
            assert server.api.get(f"{server.url}api/contents", timeout=20).is_success
        assert not hanging.done()
        os.close(os.open(log, os.O_RDWR))
        log.unlink()
    stream.socket.close()


def test_a_server_that_starts_recovers_jobs_with_no_page_open(new_server, gated):
    job = gated.queue(every=5)
    terminal.reaches(job, 10)
    layout = folder_of(job).layout
    shut_the_laptop()
    os.killpg(read_attempts(layout)[0].pid, 9)
    new_server()
    until(lambda: layout.attempt_numbers() == [1, 2])
    gated.assert_exact(job)


@pytest.mark.confined
def test_ten_views_ask_slurm_no_more_than_one_and_tell_when_it_is_away(
    cluster, wrap, new_server, gated, tmp_path
):
    away = f"[ ! -e {tmp_path}/away ] || {{ echo Unable to contact slurm controller >&2; exit 1; }}"
    node_calls = wrap("scontrol")
    wrap("squeue", f"xargs -0 < /proc/$PPID/cmdline >> {tmp_path}/callers\n{away}")
    server = new_server()
    first = server.stream().ask("nodes")["value"]
    gpus = [g for node in first["partitions"][0]["nodes"] for g in node["gpus"]]
    assert gpus == [{"type": "a100", "total": 2, "free": 2}]
    for_one = node_calls.read_text()
    assert for_one
    assert [server.stream().ask("nodes")["value"] for _ in range(10)] == [first] * 10
    assert node_calls.read_text() == for_one

    cluster.take_all_nodes(200)
    job = gated.queue(on="slurm")
    key = f"job/{job.id}"
    (tmp_path / "callers").write_text("")
    streams = [server.stream("jobs", key, f"log/{job.id}") for _ in range(10)]
    for stream in streams:
        assert stream.wait_for(key, lambda row: row["status"]["queue"])["status"]["message"]
    (tmp_path / "away").touch()
    assert streams[0].wait_for(key, lambda row: row["status"]["stale_since"])
    assert "last heard" in terminal.preempt("show", job.id)
    (tmp_path / "away").unlink()
    streams[0].wait_for(key, lambda row: not row["status"]["stale_since"])
    callers = (tmp_path / "callers").read_text().splitlines()
    assert callers and all("jupyter_preempt.supervisor" in caller for caller in callers)
