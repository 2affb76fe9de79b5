"""A stand-in for SkyPilot on a cloud: prices, spot notices, a rented controller, disks that vanish.

It answers in the place of `sdk_program`, and runs each task's own command on an sshd pod.
"""

import json
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml
from rigs import parts
from rigs.login import make_key
from rigs.pod import Pod

PLACE = {"cloud": "AWS", "region": "us-east-2", "zone": "us-east-2a"}
_FORWARD = """
import sys, urllib.request
sys.stdout.buffer.write(urllib.request.urlopen({url!r}, sys.stdin.buffer.read()).read())
"""


def cluster_file(key_files, aws_profile):
    """The parts of ~/.sky/sky_ray.yml that say what a machine was given."""
    own = [
        "~/.sky/sky_ray.yml",
        "~/.sky/wheels/0f",
        *(["~/.ssh/sky-cluster-key"] if key_files else []),
    ]
    machine = {} if aws_profile is None else {"IamInstanceProfile": {"Name": aws_profile}}
    description = {
        "available_node_types": {"ray.head.default": {"node_config": machine}},
        "file_mounts": dict.fromkeys(own + key_files, "/home/server/file"),
        "rsync_exclude": [],
    }
    return yaml.safe_dump(description, sort_keys=False)


class ManagedJob:
    def __init__(self, number, task, roles):
        self.number, self.task, self.roles = number, task, roles
        self.state, self.recoveries, self.output, self.pods = "PENDING", 0, "", []
        self.is_cancelled = self.has_failed = False


class StandIn:
    def __init__(self, tmp_path):
        self._tmp, self._key = tmp_path, tmp_path / "sky-key"
        self._public_key = make_key(self._key)
        self.clouds, self.key_files = ["aws"], []
        self.kept_by_the_controller = []  # Key files that the client cannot see.
        self.sudo_log = tmp_path / "sky-sudo/log"
        self.sudo_log.parent.mkdir()
        self.sudo_log.with_name("sudo").write_text(
            f'#!/bin/sh\necho sudo "$@" >> {self.sudo_log}\n'
        )
        self.sudo_log.with_name("sudo").chmod(0o755)
        self.price, self.controller_price = 1.0, 0.25
        self.has_room = threading.Event()
        self.has_room.set()
        self.has_notice = self.is_down = False
        self.jobs, self.controller_starts, self._threads = [], [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        programs = tmp_path / "laptop/bin"
        forward = shlex.join([sys.executable, "-S", "-c", _FORWARD.format(url=self.url)])
        (programs / "python-of-sky").write_text(f"#!/bin/sh\nexec {forward}\n")
        (programs / "sky").write_text(f"#!{programs}/python-of-sky\n")
        for name in ("python-of-sky", "sky"):
            (programs / name).chmod(0o755)

    def _handler(self):
        cloud = self

        class Handler(BaseHTTPRequestHandler):
            def reply(self, status, text):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                answer = {"error": "Could not connect to the server", "is_refusal": False}
                if not cloud.is_down:
                    answer = {"result": getattr(cloud, f"_{request.pop('do')}")(**request)}
                self.reply(200, json.dumps(answer))

            def do_PUT(self):  # This and the next are the machine's metadata service.
                self.reply(200, "token")

            def do_GET(self):
                self.reply(200 if cloud.has_notice else 404, '{"action": "terminate"}')

            def log_message(self, *words):
                pass

        return Handler

    def _enabled(self):
        return {"clouds": self.clouds, "key_files": self.key_files}

    def _offers(self, resources, infra):
        def offer(name):
            prices = {
                f"{name}/us-east-2/us-east-2a": self.price,
                f"{name}/eu-west-1/eu-west-1a": 2 * self.price,
            }
            return {
                "resources": {**resources, "infra": name},
                "machine": "g6.xlarge",
                "prices": prices,
                "on_demand": {place: 3 * price for place, price in prices.items()},
            }

        return {"offers": list(map(offer, infra)), "lacking": {}}

    def _gpus(self, clouds):
        kinds = [
            ("K80", 1, 0.9, 0.1),
            ("L4", 1, 0.8, 0.3),
            ("L4", 4, 4.6, 1.5),
            ("A100", 8, 32.0, None),
        ]
        names = ("type", "count", "price", "spot_price")
        return [dict(zip(names, kind, strict=True), cloud=c) for kind in kinds for c in clouds]

    def _launch(self, task, roles):
        if "run" not in task:
            self.controller_starts.append(roles)
            return "0"
        self.jobs.append(job := ManagedJob(len(self.jobs) + 1, task, roles))
        self._threads.append(threading.Thread(target=self._control, args=(job,), daemon=True))
        self._threads[-1].start()
        return str(job.number)

    def _outcome(self, request):
        return {"number": int(request), "controller_price": self.controller_price}

    def _status(self, name):
        for job in self.jobs:
            if job.task["name"] == name:
                return {"number": job.number, "state": job.state, "recoveries": job.recoveries}
        return None

    def _cancel(self, name, request=None):
        for job in self.jobs:
            if job.task["name"] == name:
                job.is_cancelled = True
                for pod in job.pods:
                    pod.stop()

    def _output(self, number):
        return self.jobs[number - 1].output

    def _control(self, job):
        resources = job.task["resources"]
        again = resources.get("any_of", [resources])[0]["job_recovery"]["recover_on_exit_codes"]
        while not job.is_cancelled:
            if not self.has_room.wait(0.1):
                continue
            statuses = self._run_on_new_pods(job)
            if not set(statuses) & {None, *again}:
                job.state = "FAILED" if any(statuses) else "SUCCEEDED"
                return
            job.state, job.recoveries = "RECOVERING", job.recoveries + 1
        job.state = "CANCELLED"

    def _run_on_new_pods(self, job):
        """Returns each node's exit status, or None if its pod has gone."""
        self.has_notice = job.has_failed = False
        pods = job.pods = [
            Pod(self._tmp, f"sky{job.number}-", self._public_key).start()
            for _ in range(job.task.get("num_nodes", 1))
        ]
        try:
            if job.is_cancelled:
                return [None]
            job.state = "RUNNING"
            with ThreadPoolExecutor(len(pods)) as pool:
                ends = list(pool.map(lambda node: self._run(job, node), range(len(pods))))
        finally:
            job.pods = []
            for pod in pods:
                pod.destroy()
        job.output = "".join(done.stdout for done in ends)
        return [None if done.returncode == 255 else done.returncode for done in ends]

    def _run(self, job, node):
        variables = {
            **job.task["secrets"],
            "SKYPILOT_CLUSTER_INFO": json.dumps(PLACE),
            "SKYPILOT_NODE_RANK": str(node),
            "SKYPILOT_NODE_IPS": "\n".join("127.0.0.1" for _ in job.pods),
        }
        exports = "".join(f"export {n}={shlex.quote(v)}\n" for n, v in variables.items())
        exports += f'export PATH="{self.sudo_log.parent}:$PATH"\n'
        description = cluster_file(self.key_files + self.kept_by_the_controller, job.roles["aws"])
        describe = f"mkdir -p ~/.sky; printf %s {shlex.quote(description)} > ~/.sky/sky_ray.yml\n"
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
        ssh = [parts.program("/usr/bin/ssh"), "-F", "/dev/null", "-i", self._key]
        ssh += ["-p", str(job.pods[node].port), *(f"-o{option}" for option in options)]
        done = subprocess.run(
            [*ssh, "127.0.0.1", "cat > task; bash -l task"],
            input=exports + describe + job.task["run"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if job.has_failed and done.returncode == 255:
            done.returncode = 137
        elif done.returncode:  # SkyPilot ends the other nodes, and gives them that status.
            job.has_failed = True
            for pod in job.pods:
                pod.stop()
        return done

    def machines(self):
        return [pod for job in self.jobs for pod in job.pods]

    def take_machines_away(self):
        for pod in self.machines():
            pod.stop()

    def close(self):
        for job in self.jobs:
            self._cancel(job.task["name"])
        for thread in self._threads:
            thread.join(30)
        self._server.shutdown()
        self._server.server_close()
