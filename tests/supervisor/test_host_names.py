"""A laptop whose host name changes, and another host that shares its store."""

import subprocess
import sys
from pathlib import Path

import pytest

LAPTOP = """
import socket, subprocess, sys
from pathlib import Path
from rigs import terminal
from rigs.jobs import Gated
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

def holder(*prefix):
    code = "from jupyter_preempt.store import jobs, leases; print(leases.Lease(jobs.Store()).holder())"
    return subprocess.check_output([*prefix, sys.executable, "-c", code], text=True).strip()

socket.sethostname("at-home")
gated = Gated(Path("gate").absolute())
terminal.reaches(job := gated.queue())
first = holder()
socket.sethostname("at-work")
assert terminal.preempt("shell", job.id, "--", "echo", "in") == "in\\n"
assert holder() == first != "None"
assert holder("unshare", "--uts") == "None"
assert len(gated.assert_exact(job)) == 1
"""


@pytest.mark.confined
def test_a_renamed_host_keeps_its_supervisor_and_jobs_and_another_host_has_its_own():
    code = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{LAPTOP}"
    own_name = ["unshare", "--map-current-user", "--keep-caps", "--uts"]
    subprocess.run([*own_name, sys.executable, "-c", code], check=True)
