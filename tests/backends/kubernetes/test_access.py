import os
import re
import subprocess
import sys

import httpx
import pytest
from rigs import terminal
from rigs.jobs import queue
from rigs.ports import free_port
from rigs.waiting import until

pytestmark = [pytest.mark.confined, pytest.mark.kubelet]
PREEMPT = [sys.executable, "-m", "jupyter_preempt"]


@pytest.mark.soak
def test_shell_and_forward_reach_the_pod_and_then_its_volume(kube):
    port = free_port()
    job = queue(
        "import subprocess, sys, time\nopen('note.txt', 'w').write('hello' * 100_000)\n"
        f"subprocess.Popen([sys.executable, '-m', 'http.server', '-b', '127.0.0.1', '{port}'])\n"
        "print('serving')\nfor i in range(100_000):\n    time.sleep(0.1)"
    )
    terminal.reaches(job)
    assert terminal.preempt(
        "shell", job.id, "--", "wc", "-c", "note.txt", "-", input="abc"
    ).split()[:3] == ["500000", "note.txt", "3"]
    assert "nope: No such file" in terminal.preempt("shell", job.id, "--", "nope", status=127)
    stamped = terminal.preempt("logs", job.id, "--timestamps")
    assert re.search(r"^20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ serving$", stamped, re.MULTILINE)

    ours, theirs = os.openpty()
    with subprocess.Popen([*PREEMPT, "shell", job.id], stdin=theirs, stdout=theirs) as shell:
        os.write(ours, b"test -t 0 && exit $(head -c 5 note.txt | wc -c)\n")
        assert shell.wait(100) == 5

    with subprocess.Popen(
        [*PREEMPT, "forward", job.id, f"0:{port}"], stdout=subprocess.PIPE, text=True
    ) as forward:
        url = forward.stdout.readline().split()[0]

        def fetched():
            try:
                return httpx.get(f"{url}/note.txt", timeout=60).text
            except httpx.TransportError:
                return None

        assert until(fetched) == "hello" * 100_000
        job.cancel()
        assert forward.wait(60) == 0

    assert "has no worker" in terminal.preempt("forward", job.id, "0:80", status=1)
    assert terminal.preempt("shell", job.id, "--", "head", "-c5", "note.txt", input="") == "hello"
    until(lambda: not kube.all("pods"), what=kube.story)
