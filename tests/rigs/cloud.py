"""A cloud whose own commands rent and give back pods."""

import http.server
import json
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from rigs.login import make_key
from rigs.pod import Pod
from rigs.ports import free_port
from rigs.waiting import until


class Service:
    """An HTTP server on loopback. `answer` gives a status, a body and perhaps headers, or None to hang up."""

    def __init__(self):
        service = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle_any(self):
                data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                url = urlsplit(self.path)
                query = dict(parse_qsl(url.query))
                if reply := service.answer(
                    self.command, url.path, query, self.headers, json.loads(data or "null")
                ):
                    status, body, *headers = reply
                    self.send_response(status)
                    for name, value in headers:
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

            do_GET = do_POST = do_PUT = do_DELETE = handle_any

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Cloud(Service):
    def __init__(self, tmp_path):
        super().__init__()
        (tmp_path / "laptop/.ssh").mkdir(parents=True)
        self._tmp = tmp_path
        self._key = make_key(tmp_path / "laptop/.ssh/id_ed25519")
        self.pods = []
        self.released = []
        self.sold_out = False
        self.programs = {}  # Of new pods, by name.
        self.is_reachable = True  # For new pods.
        self.rate = None  # Of new pods' links.

    def new_pod(self, name, **options):
        pod = Pod(self._tmp, name, self._key, **options)
        pod.proxy.rate = self.rate
        for program, text in self.programs.items():
            pod.add_program(program, text)
        if not self.is_reachable:
            pod.proxy.close()
        self.pods.append(pod.start())
        return pod

    def pod(self, number):
        return until(lambda: self.pods[number - 1 : number], 90)[0]

    def answer(self, method, path, query, headers, body):
        _, action, name = path.split("/")
        if action == "rent" and self.sold_out:
            return 503, ""
        if action == "rent":
            return 200, self.new_pod(name, boot_script=Path(query["boot"]).read_text()).address
        if action == "wake":
            pod = next(pod for pod in reversed(self.pods) if pod.name == name)
            if not pod.volume.exists():
                return 404, ""
            return 200, (pod if pod.running else pod.start(new_key=False)).address
        for pod in self.pods:
            if pod.name == name:
                self.released.append(pod)
                self.give_back(pod)
        return 200, ""

    def give_back(self, pod):
        pod.destroy()

    def profile(self):
        program = (
            "import sys, urllib.request as u; "
            "print(u.urlopen(sys.argv[1] + u.quote(sys.argv[2])).read().decode())"
        )
        get = f"{sys.executable} -Sc '{program}'"
        boot = '?boot= "$PREEMPT_BOOT_SCRIPT"'
        commands = {"provision": "rent", "release": "release", "wake": "wake"}
        lines = [
            f"{key} = {json.dumps(f'{get} {self.url}/{path}/$PREEMPT_MACHINE{boot}')}"
            for key, path in commands.items()
        ]
        return 'backend = "ssh"', 'workdir = "/workspace/w"', *lines

    def close(self):
        super().close()
        for pod in self.pods:
            pod.destroy()
