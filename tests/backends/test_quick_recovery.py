"""A new machine builds its environment, and imports from it, while the job is still on its way."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from rigs import terminal
from rigs.jobs import command
from rigs.waiting import until
from rigs.wheels import add_wheel

from jupyter_preempt.environments.wanted import PackageRequest
from jupyter_preempt.runner.pod.folder import PodFolder
from jupyter_preempt.runner.unattended.leader import Leader
from jupyter_preempt.runner.unattended.pod_config import PodConfig


@pytest.fixture
def framework(tmp_path):
    """The requirements for a framework, and the file that its import makes."""
    mark = tmp_path / "imported"
    add_wheel(tmp_path / "index", "tensorflow", "0.0.1", f"open({str(mark)!r}, 'w').close()")
    return f"--no-index\n--find-links {tmp_path / 'index'}\ntensorflow==0.0.1\n", mark


def test_an_unattended_pod(framework, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    requirements, mark = framework
    packages = PackageRequest(requirements).request()
    root = str(tmp_path / "pod")
    config = PodConfig("job", "tag", 1, {"nodes": 1}, "", 600, root, "", packages=packages)
    with ThreadPoolExecutor() as pool:
        preparing = pool.submit(Leader(config, "pod")._prepare)  # Nobody sends it the job.
        try:
            until(mark.exists)
        finally:
            PodFolder(config.folder).stop.write_text("cancelled")
    assert preparing.result() == "cancelled"


@pytest.mark.confined
@pytest.mark.soak
def test_a_pod_that_is_sent_its_job(framework, cloud, folder):
    requirements, mark = framework
    (folder / "needs.txt").write_text(requirements)
    (folder / "weights.bin").write_bytes(os.urandom(30 << 20))
    cloud.rate = 1 << 20
    job = command("test", "-s", "weights.bin", requirements="needs.txt")
    until(mark.exists, 120, job.status)
    proxy = cloud.pod(1).proxy
    assert proxy.bytes["up"] < 30 << 20
    proxy.rate = None
    terminal.succeeds(job)
