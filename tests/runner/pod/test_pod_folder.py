import os
import socket

from jupyter_preempt.runner.pod.folder import PodFolder, Role


def test_our_processes_are_still_known_once_the_cloud_has_named_the_machine(tmp_path, monkeypatch):
    pod = PodFolder(tmp_path)
    pod.path.mkdir()
    pod.register(Role.WATCHDOG, os.getpid())
    monkeypatch.setattr(socket, "gethostname", lambda: "ip-10-0-0-7")
    assert pod.pid(Role.WATCHDOG) == os.getpid()
