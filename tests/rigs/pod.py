"""A pod: a real sshd with a root folder and processes of its own, which vanish together."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from rigs import confine, parts
from rigs.login import make_key
from rigs.ports import free_port
from rigs.proxy import Proxy
from rigs.waiting import until

_BOOT = """set -e
root=$1; mount -t tmpfs disk $root; cd $root
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
mkdir -p proc tmp var/tmp home/user workspace
for path in {shared}; do mkdir -p ".$path"; mount --rbind "$path" ".$path"; done
for path in {hidden}; do [ ! -d ".$path" ] || mount -t tmpfs hidden ".$path"; done
mount --bind $root/../volume workspace; mount -t proc proc proc
mount --bind $root/../passwd etc/passwd; mount --bind /dev/null etc/nsswitch.conf
cp $root/../{{key,config,authorized}} tmp; cp $root/../profile home/user/.bash_profile
cp -r $root/../{{start.sh,boot,stand-ins}} .
exec unshare --root=$root setpriv --ambient-caps=-all --inh-caps=-all "${{@:2}}"
"""
_PATH = f"/stand-ins:{os.path.dirname(sys.executable)}"
# A pod has no systemd to ask, and its user is not root.
_STAND_INS = {
    "sudo": 'shift; exec "$@"',
    "systemctl": '[ "$1" = show ] || kill "$(cat /tmp/sshd.pid)"',
}


class Pod:
    """It sees the test's folder, for gates, but neither the store nor the notebooks in it."""

    def __init__(self, tmp_path, name, public_key, env=None, volume=None, boot_script=""):
        if reason := confine.why_not_confined():
            parts.missing(f"No pod is started, because {reason}")
        self.name, self._tmp, self._env = name, tmp_path, env or {}
        (tmp_path / "pods").mkdir(exist_ok=True)
        # A `provision` that is tried again has the same name.
        self._folder = Path(tempfile.mkdtemp(prefix=name, dir=tmp_path / "pods"))
        (self._folder / "root").mkdir()
        self.volume = volume or self._folder / "own volume"
        self.volume.mkdir(exist_ok=True)
        (self._folder / "volume").symlink_to(self.volume)
        (self._folder / "authorized").write_text(public_key)
        self.port = free_port()
        self.proxy = Proxy(self.port)
        self.address = f"127.0.0.1:{self.proxy.port}"
        self._process = None
        self.command = ["/start.sh"]
        (self._folder / "stand-ins").mkdir()
        self.add_program("../boot", boot_script)
        self.add_program(
            "../start.sh", f"/boot; {parts.program('sshd')} -D -e -f /tmp/config; true"
        )
        for program, text in _STAND_INS.items():
            self.add_program(program, text)

    def add_program(self, name, text):
        """It is on the pod's PATH from its next start."""
        path = self._folder / "stand-ins" / name
        path.write_text(f"#!/bin/bash\n{text}\n")
        path.chmod(0o755)

    def start(self, new_key=True, settings=(), first_on_path=None):
        folder = self._folder
        if new_key:
            (folder / "key").unlink(missing_ok=True)
            make_key(folder / "key")
        users = (
            f"{name}:x:{confine.UID}:{confine.UID}::/home/user:/bin/bash\n"
            for name in ("root", confine.USER)
        )
        (folder / "passwd").write_text("".join(users))
        settings = [
            *settings,
            f"ListenAddress 127.0.0.1:{self.port}",
            "HostKey /tmp/key",
            "AuthorizedKeysFile /tmp/authorized",
        ]
        (folder / "config").write_text(
            "\n".join([*settings, "PidFile /tmp/sshd.pid", "StrictModes no", ""])
        )
        library = os.environ.get("PYTHONPATH", "")
        path = ":".join(filter(None, [first_on_path, _PATH]))
        (folder / "profile").write_text(
            f"export PATH={path}:$PATH OMP_NUM_THREADS=1 PYTHONPATH={library}\n"
        )
        shared = [
            "/usr",
            "/etc",
            "/dev",
            sys.prefix,
            sys.base_prefix,
            self._tmp,
            *filter(None, [library]),
        ]
        hidden = [
            os.environ["JUPYTER_PREEMPT_HOME"],
            *(self._tmp / n for n in ("notebooks", "laptop", "pods")),
        ]
        script = _BOOT.format(
            shared=shlex.join(map(str, shared)),
            hidden=shlex.join(map(str, hidden)),
        )
        namespaces = [
            "--map-current-user",
            "--keep-caps",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
        ]
        with open(folder / "log", "a") as log:
            self._process = subprocess.Popen(
                [
                    "unshare",
                    *namespaces,
                    "bash",
                    "-c",
                    script,
                    "boot",
                    folder / "root",
                    *self.command,
                ],
                env={"PATH": f"{_PATH}:/usr/bin:/usr/sbin", **self._env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def listening():
            assert self.running, (folder / "log").read_text()
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        until(listening)
        return self

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def stop(self):
        """Its processes go, and all of its disk but the volume."""
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):  # Another thread may stop it too.
                for first in psutil.Process(self._process.pid).children():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        first.kill()
            self._process.wait()

    def destroy(self):
        self.stop()
        self.proxy.close()
        shutil.rmtree(self._folder / "own volume", ignore_errors=True)

    def job_folder(self, job):
        return next(self.volume.glob(f"*/jobs/{job.id}"), Path("/nonexistent"))
