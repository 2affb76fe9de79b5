"""A store on a real disk that is full or read-only for a while, and commands that meet it so."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from jupyter_preempt.commands import tree
from jupyter_preempt.commands.options import Caller
from jupyter_preempt.formats.errors import PreemptError


def here(capsys, *words, fails=False):
    """Run a command as a magic does, which saves starting Python. Returns all that it has said."""
    capsys.readouterr()
    error = ""
    with pytest.raises(PreemptError) if fails else contextlib.nullcontext() as raised:
        tree.run(tree.preempt, words, "preempt", Caller())
    if fails:
        error = str(raised.value)
        assert len(error.splitlines()) <= 2, error
    return "".join(capsys.readouterr()) + error


def workers(job):
    """The job's attempt monitors. Every rig runs them on this machine."""
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return [command for command in commands if f"{job.id}/bundle/job.py --run" in command]


class Home:
    """The store, on `small_disk`."""

    def __init__(self, disk, path, capsys):
        self.disk, self.path, self._capsys = disk, path, capsys
        self._filler = disk / "filler"
        self._is_mounted_read_only = False

    def preempt(self, *words, fails=False):
        if not self._is_mounted_read_only:
            return here(self._capsys, *words, fails=fails)
        # Only the command's own namespace has it so, as when one login node has lost its mount.
        mount = 'mount --bind -o ro "$0" "$0" && exec setpriv --ambient-caps=-all "$@"'
        namespace = ["unshare", "--map-current-user", "--mount", "--keep-caps"]
        command = ["sh", "-c", mount, self.disk, sys.executable, "-m", "jupyter_preempt", *words]
        done = subprocess.run([*namespace, *command], capture_output=True, text=True, timeout=200)
        assert done.returncode == fails and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def is_named_in(self, text):
        return f"on the disk at {self.disk}:" in text and str(self.path) in text

    @contextlib.contextmanager
    def having(self, trouble):
        try:
            getattr(self, f"_{trouble}")()
            yield
        finally:
            self._is_mounted_read_only = False
            shutil.rmtree(self._filler, ignore_errors=True)
            subprocess.run(["chmod", "-R", "u+w", self.path], capture_output=True)

    def _no_blocks(self):
        self._filler.mkdir(exist_ok=True)
        with pytest.raises(OSError), open(self._filler / "blocks", "ab", 0) as file:
            while True:
                file.write(bytes(1 << 20))

    def _no_inodes(self):
        self._filler.mkdir()
        with pytest.raises(OSError):
            for number in itertools.count():
                os.mknod(self._filler / str(number))

    def _no_permission(self):
        subprocess.run(["chmod", "-R", "a-w", self.path], capture_output=True)

    def _read_only(self):
        self._is_mounted_read_only = True
