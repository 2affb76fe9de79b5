import os

from jupyter_preempt.backends.pods.follower import AgentClient
from jupyter_preempt.model.records import Site
from jupyter_preempt.runner.pod.folder import PodFolder
from jupyter_preempt.sync.transfer_client import TransferClient
from jupyter_preempt.transport.processes import LocalTransport


def test_a_pod_offers_its_newest_checkpoint_for_one_that_it_has_pruned(cells, tmp_path):
    job = cells.bundle("for i in range(9):\n    tick(); result = i", keep=1)
    job.attempt("6n")
    pod = PodFolder(job.run)
    pod.path.mkdir()
    assert not pod.checkpoints.path("0001-000001").exists()
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/abc").symlink_to(job.run)
    transfers = TransferClient(LocalTransport(dict(os.environ)), Site(root=str(tmp_path)))
    offer = AgentClient(transfers, "abc", str(job.run.parent / "runtime.zip")).pin("0001-000001")
    assert offer["name"] == pod.newest() and offer["sizes"]
