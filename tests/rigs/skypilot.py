"""The real SkyPilot: its API server and job controller, with the tests' Slurm as its one cloud.

SkyPilot installs its runtime on each new machine from the internet. Here Slurm's prolog puts the
one that `scripts/test-tools` has installed in its place, and SkyPilot finds nothing left to do.
"""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
from rigs import confine, parts
from rigs.login import Login
from rigs.ports import free_port
from rigs.slurm import Cluster
from rigs.waiting import until

# Nothing may report usage, or look for credentials at a cloud's metadata address.
QUIET = {
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "UV_OFFLINE": "1",
}
_PROLOG = """#!/bin/bash
home={home}/.sky_clusters/$SLURM_JOB_NAME disk={disks}/$SLURM_JOB_NAME
export PATH=/usr/bin:/bin
mkdir -p $home/.local/bin $home/.sky/wheels $home/sky-user-env/bin $disk
ln -sfn {runtime} $disk/skypilot-runtime
ln -sf {runtime}/bin/uv $home/.local/bin/uv
basename "$(dirname {server}/.sky/wheels/*/*.whl)" > $home/.sky/wheels/current_sky_wheel_hash
ln -sf {python}/python {python}/pip $home/sky-user-env/bin
echo 'export PATH={python}:$PATH OMP_NUM_THREADS=1' > $home/sky-user-env/bin/activate
"""
# The controller does nothing until two public addresses answer. Here it asks its own server instead.
_SITECUSTOMIZE = """
import importlib.machinery, sys

class OwnServerForTheInternet:
    def find_spec(self, name, path, target=None):
        if name == "sky.backends.backend_utils":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            def exec_module(module):
                load(module)
                module._TEST_IP_LIST[:] = ["http://127.0.0.1:{port}/openapi.json"]
            spec.loader.exec_module = exec_module
            return spec

sys.meta_path.insert(0, OwnServerForTheInternet())
"""


def runtime():
    return Path(parts.tool("sky")).parents[1]


def end_the_server_on(port):
    """Its processes leave its session, but keep its variables."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_its = process.environ().get("SKYPILOT_API_SERVER_LOCAL_PORT") == str(port)
            if is_its and process.pid != os.getpid():
                process.kill()


class SkyPilot:
    cloud = "Slurm"

    def __init__(self, root):
        if reason := confine.why_not_confined():
            parts.missing(f"SkyPilot is not started, because {reason}")
        self.root, self.home, self.port = root, root / "server", free_port()
        self._runtime = runtime()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with self._stack as stack:
            self._start_server(stack, self._start_cloud(stack))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _start_cloud(self, stack):
        """Returns its part of SkyPilot's config."""
        root, prolog = self.root, self.root / "prolog"
        places = {"home": root / "far", "disks": root / "disks", "server": self.home}
        python = os.path.dirname(sys.executable)
        prolog.write_text(_PROLOG.format(runtime=self._runtime, python=python, **places))
        prolog.chmod(0o755)
        (root / "slurm").mkdir()
        self.cluster = stack.enter_context(Cluster(root / "slurm", PrologSlurmctld=prolog))
        stack.callback(self.cluster.run, "scancel", "--me", check=False)
        login = Login(root, self.cluster)
        login.home = places["home"]
        self._login = stack.enter_context(login)
        for name in (".bashrc", ".bash_profile", ".bash_logout"):  # rsync needs a quiet shell.
            (login.home / name).write_text("".join(f"export {n}={v}\n" for n, v in QUIET.items()))
        (self.home / ".slurm").mkdir(parents=True)
        (self.home / ".slurm/config").write_text(
            f"Host test\n  HostName 127.0.0.1\n  Port {self._login.port}\n  User {confine.USER}\n"
            f"  IdentityFile {self._login.ssh}/id_ed25519\n"
        )
        return {"slurm": {"cluster_configs": {"test": {"tmpdir": str(self.root / "disks")}}}}

    def _start_server(self, stack, of_the_cloud):
        for folder in (".sky", "site"):
            (self.home / folder).mkdir(parents=True, exist_ok=True)
        (self.home / "site/sitecustomize.py").write_text(_SITECUSTOMIZE.format(port=self.port))
        config = {
            "allowed_clouds": [self.cloud.lower()],
            "jobs": {"controller": {"consolidation_mode": True}},
            **of_the_cloud,
        }
        (self.home / ".sky/config.yaml").write_text(json.dumps(config))
        with open(self.root / "server.log", "w") as log:
            server = subprocess.Popen(
                [self._runtime / "bin/sky", "api", "start", "--foreground"],
                env=self._environment,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(self._end, server)

        def answers():
            assert server.poll() is None, self.logs()
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{self.port}/api/health", timeout=5)

        until(answers, 180, self.logs)
        said = self.run("check", self.cloud)
        assert self.cloud in said.partition("Enabled infra")[2], said + self.logs()

    @property
    def _environment(self):
        return {
            **self.on_its_machine,
            "PATH": f"{self._runtime}/bin:/usr/bin:/bin",
            "PYTHONPATH": str(self.home / "site"),
            "USER": confine.USER,
            "LANG": "C.UTF-8",
            "TMPDIR": os.environ["TMPDIR"],
            "PIP_NO_BUILD_ISOLATION": "0",  # Which, to pip, means that there is none.
            "PIP_NO_INDEX": "1",
            "SKYPILOT_POD_MEMORY_GB_LIMIT": "8",  # It starts as many processes as would fit.
        }

    @property
    def on_its_machine(self):
        """The variables of a user whose own API server this is."""
        return {**QUIET, "HOME": str(self.home), "SKYPILOT_API_SERVER_LOCAL_PORT": str(self.port)}

    @property
    def as_a_teams(self):
        """The variables of a user on another machine."""
        return {**QUIET, "SKYPILOT_API_SERVER_ENDPOINT": f"http://127.0.0.1:{self.port}"}

    def _end(self, server):
        end_the_server_on(self.port)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, 9)
        server.wait()

    def run(self, *words):
        command = [self._runtime / "bin/sky", *words]
        done = subprocess.run(
            command, env=self._environment, cwd=self.home, capture_output=True, text=True
        )
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout

    def python(self, code, **variables):
        """What code prints in SkyPilot's interpreter."""
        command, environment = [self._runtime / "bin/python", "-c", code], self._environment
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout

    def machines(self):
        """The Slurm jobs that SkyPilot holds."""
        return self.cluster.queue()

    def take_machines_away(self):
        """Each loses its processes at once, and then its disk."""
        for number in self.machines():
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    if "/var/tmp/jupyter-preempt-" in " ".join([*process.cmdline(), process.cwd()]):
                        process.kill()
            self.cluster.run("scancel", number)
        subprocess.run("rm -rf /var/tmp/jupyter-preempt-*", shell=True, check=True)

    def logs(self):
        paths = [
            self.root / "server.log",
            *sorted(self.home.glob("sky_logs/jobs_controller/[0-9]*.log"), key=os.path.getmtime)[
                -1:
            ],
        ]
        return "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in paths)
