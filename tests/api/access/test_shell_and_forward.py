import os
import random
import subprocess
import sys

import httpx
from rigs import terminal
from rigs.jobs import on_backends, queue
from rigs.ports import free_port
from rigs.waiting import until

PREEMPT = [sys.executable, "-m", "jupyter_preempt"]
CODE = """
import os, random, time
open("all.bin", "wb").write(random.Random(1).randbytes(500_000))
for i in range(100_000):
    open("attempt.txt", "w").write(os.environ["JUPYTER_PREEMPT_ATTEMPT"]); time.sleep(0.1)
"""


@on_backends("local", "slurm", soak=["far", "ssh"])
def test_shell_and_forward_follow_the_job_to_its_next_worker(backend):
    job, port, data = queue(CODE), free_port(), random.Random(1).randbytes(500_000)
    terminal.is_safe(job, 1)
    words = [*PREEMPT, "shell", job.id, "--", "sh", "-c", "cmp all.bin - && echo $SLURM_JOB_ID"]
    said = subprocess.run(words, input=data, capture_output=True, check=True).stdout
    assert said.decode().strip() == (job.status()["queue"]["id"] if backend == "slurm" else "")

    ours, theirs = os.openpty()
    with subprocess.Popen([*PREEMPT, "shell", job.id], stdin=theirs, stdout=theirs) as shell:
        os.write(ours, b"test -t 0 && exit $(head -c 5 all.bin | wc -c)\n")
        assert shell.wait(100) == 5

    serve = ["python3", "-m", "http.server", "-b", "127.0.0.1", str(port)]
    words = [*PREEMPT, "forward", job.id, f"0:{port}", "--", *serve]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as forward:
        url = forward.stdout.readline().split()[0]

        def fetched(name):
            try:
                return httpx.get(f"{url}/{name}", timeout=60, trust_env=False).content
            except httpx.TransportError:
                return None

        try:
            assert fetched("all.bin") == data
            terminal.preempt("evict", job.id)
            until(lambda: fetched("attempt.txt") == b"2")
        finally:
            job.cancel()
        assert forward.wait(60) == 0
    assert "has no worker" in terminal.preempt("forward", job.id, "0:80", status=1)


def test_a_shell_has_the_jobs_python_whatever_bashrc_puts_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "shims").mkdir()
    (tmp_path / "shims/python").symlink_to("/bin/false")
    (tmp_path / ".bashrc").write_text(f"PATH={tmp_path}/shims:$PATH; export FROM_BASHRC=7\n")
    job = terminal.succeeds(queue("x = 1"))
    ours, theirs = os.openpty()
    with subprocess.Popen([*PREEMPT, "shell", job.id], stdin=theirs, stdout=theirs) as shell:
        os.write(ours, b"python -c pass && exit $FROM_BASHRC; exit 1\n")
        assert shell.wait(100) == 7
