import json

import pytest

from jupyter_preempt.model.records import Site
from jupyter_preempt.sync.jobs import fetch_reports
from jupyter_preempt.sync.transfer_client import TransferClient
from jupyter_preempt.transport import NoAnswerError, Transport
from jupyter_preempt.transport.base import EXIT, OUT


@pytest.mark.parametrize(
    "name", ["../x", "/x", "job.json", "bundle/job.py", "launches/../x.log", "attempts/1/step\n"]
)
def test_a_site_can_write_only_reports(tmp_path, name):
    class Stranger(Transport):
        def _frames(self, script, send, silence):
            line = {"folder": "/far/jobs/id", "name": name, "offset": None, "size": 1}
            yield OUT, json.dumps(line).encode() + b"\nx"
            yield EXIT, b"0"

    (folder := tmp_path / "store/id").mkdir(parents=True)
    with pytest.raises(NoAnswerError, match="names the file"):
        fetch_reports(TransferClient(Stranger(), Site(root="/far")), [folder])
    assert list(folder.parent.rglob("*")) == [folder]
