import json
import sys
from urllib.parse import urljoin

import httpx
from playwright.sync_api import expect
from rigs import lab, terminal
from rigs.jobs import queue
from rigs.ports import free_port
from rigs.waiting import until

A_PAGE = {"Accept": "text/html"}
ECHO = """
import http.server, json, sys
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.send_response(302 if self.path == "/old" else 200)
        self.send_header("Set-Cookie", "planted=1"); self.send_header("Location", "/new"); self.end_headers()
        self.wfile.write(json.dumps([self.path, body, dict(self.headers)]).encode())
    do_POST = do_GET
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Echo).serve_forever()
"""


def test_a_port_is_behind_the_login_which_the_worker_never_sees(server, gated, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    job, port = gated.queue(), free_port()
    terminal.reaches(job)
    url, api = f"{server.url}preempt/forward/{job.id}/{port}/", server.api
    assert "not forwarded" in api.get(url).text
    api.post(f"jobs/{job.id}/forward", json={"port": port}).raise_for_status()
    refusal = api.get(url)
    assert refusal.status_code == 502 and "Nothing listens" in refusal.text
    asked = {"port": port, "command": f"{sys.executable} {tmp_path}/echo.py {port}"}
    api.post(f"jobs/{job.id}/forward", json=asked).raise_for_status()

    reply = api.post(f"{url}a%2Fb?x=%20&token={server.token}", content="data")
    path, body, headers = reply.json()
    assert (path, body) == ("/a%2Fb?x=%20", "data") and "planted" not in api.cookies
    assert server.token not in json.dumps(headers) and "cookie" not in map(str.lower, headers)
    assert url.endswith(api.get(f"{url}old").headers["Location"].removesuffix("new"))
    assert "/login?" in httpx.get(url, trust_env=False).headers["Location"]
    assert "sandbox" in reply.headers["Content-Security-Policy"]
    with httpx.Client(cookies=api.cookies, trust_env=False) as browser:
        assert browser.post(url, headers={"Referer": url}).status_code == 403
        page = urljoin(url, browser.get(url, headers=A_PAGE).headers["Location"])
    assert httpx.post(f"{page}a", content="data", trust_env=False).json()[:2] == ["/a", "data"]
    api.post(f"jobs/{job.id}/forward", json={"port": (other := free_port())}).raise_for_status()
    elsewhere = page.replace(f"/{port}/", f"/{other}/")
    assert httpx.get(elsewhere, trust_env=False).status_code == 403
    sent_back = httpx.get(elsewhere, headers=A_PAGE, trust_env=False, follow_redirects=True)
    assert sent_back.url.path.endswith("/login")

    terminal.preempt("evict", job.id)
    terminal.reaches(job, attempt=2)
    until(lambda: api.get(url).status_code == 200)
    gated.assert_exact(job)
    assert "has no worker" in api.get(url).text


APP = """
import asyncio, sys
from tornado import web, websocket
class Page(web.RequestHandler):
    def get(self):
        self.set_header("Content-Encoding", "identity")  # As TensorBoard does.
        self.write("<!doctype html><title>app</title><p>The worker's page")
    def post(self): self.write(self.request.body)
class Script(web.RequestHandler):
    def get(self): self.set_header("Content-Type", "text/javascript"); self.write("postMessage(7)")
class Socket(websocket.WebSocketHandler):
    def select_subprotocol(self, offered): return offered[-1]
    def on_message(self, message):
        if message == "bye": self.close(4001)
        else: self.write_message(message[::-1], binary=isinstance(message, bytes))
async def main():
    routes = [("/", Page), ("/worker.js", Script), ("/socket", Socket)]
    web.Application(routes).listen(int(sys.argv[1]), "127.0.0.1"); await asyncio.Event().wait()
asyncio.run(main())
"""
TALKS = """() => new Promise(done => {
  const socket = new WebSocket(location.href.replace("http", "ws") + "socket", ["a", "b"]), heard = [];
  socket.binaryType = "arraybuffer";
  socket.onopen = () => ["abc", new Uint8Array([1, 2]), "bye"].forEach(m => socket.send(m));
  socket.onmessage = ({data}) => heard.push(data.byteLength ? [...new Uint8Array(data)] : data);
  socket.onclose = ({code}) => done([socket.protocol, heard, code]);
})"""
USES_JUPYTER = """async base => {
  const works = promise => promise.then(Boolean, () => false);
  const headers = {"X-XSRFToken": document.cookie.match(/_xsrf=([^;]*)/)?.[1] ?? ""};
  const ask = (path, more) => fetch(base + path, {credentials: "include", ...more});
  await works(ask("api/contents", {method: "POST", headers}));
  await works(ask("api/contents", {method: "POST", mode: "no-cors"}));
  const socket = new WebSocket(base.replace("http", "ws") + "preempt/api/stream");
  return [
    await new Promise(done => { socket.onopen = () => done(true); socket.onerror = () => done(false) }),
    await works(ask("api/contents").then(reply => reply.ok)),
  ];
}"""


def test_a_page_works_with_its_sockets_but_cannot_use_jupyter(browser, server, gated, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    job, port = gated.queue(), free_port()
    terminal.reaches(job)
    asked = {"port": port, "command": f"{sys.executable} {tmp_path}/app.py {port}"}
    server.api.post(f"jobs/{job.id}/forward", json=asked).raise_for_status()
    page = lab.new_page(browser)
    page.goto(f"{server.url}?token={server.token}")
    page.goto(f"{server.url}login")  # It sets the cookie against forged requests.
    before = set(server.folder.iterdir())
    assert page.evaluate(USES_JUPYTER, server.url) == [True, True]
    assert before < (before := set(server.folder.iterdir()))

    page.goto(f"{server.url}preempt/forward/{job.id}/{port}/")
    expect(page.get_by_text("The worker's page")).to_be_visible()
    assert page.evaluate(USES_JUPYTER, server.url) == [False, False]
    assert set(server.folder.iterdir()) == before
    assert page.evaluate("[origin, document.compatMode]") == ["null", "CSS1Compat"]
    assert page.evaluate(TALKS) == ["b", ["cba", [2, 1]], 4001]
    post = "{method: 'POST', body: '[1]', headers: {'Content-Type': 'application/json'}}"
    assert page.evaluate(f"fetch('.', {post}).then(reply => reply.json())") == [1]
    assert page.evaluate("localStorage.setItem('a', 1), localStorage.getItem('a')") == "1"
    assert (
        page.evaluate("new Promise(d => new Worker('worker.js').onmessage = m => d(m.data))") == 7
    )


SERVES = "python -m http.server -b 127.0.0.1 {port}"
COUNTS_UPWARDS = """
import http.server as h, itertools
for port in itertools.count({port}):
    try: server = h.HTTPServer(("127.0.0.1", port), h.SimpleHTTPRequestHandler)
    except OSError: continue
    server.serve_forever()
"""


def test_two_jobs_that_want_one_port_each_show_their_own_server(server, gated, tmp_path):
    port = free_port()
    (tmp_path / "upwards.py").write_text(COUNTS_UPWARDS.format(port=port))
    starts = f"import subprocess; subprocess.Popen({SERVES.format(port=port).split()})\n"
    first = queue(f"open('name', 'w').write('first')\n{starts}{gated.code}", "first")
    second = queue(f"open('name', 'w').write('second')\n{gated.code}", "second")

    def shown(job, command):
        terminal.reaches(job)
        server.api.post(f"jobs/{job.id}/forward", json={"port": port, "command": command})
        return server.api.get(f"{server.url}preempt/forward/{job.id}/{port}/name").text

    until(lambda: shown(first, "") == "first")
    assert "in use by another job" in shown(second, "")
    assert shown(second, SERVES.format(port=port)) == "second"
    assert shown(second, f"python {tmp_path}/upwards.py") == "second"
    assert "in use by another job" in shown(second, "false")
    assert shown(first, "false") == "first"
