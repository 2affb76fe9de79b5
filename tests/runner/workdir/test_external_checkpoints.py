"""Which of a trainer's files count as a checkpoint. The clock is the test's."""

import json
import os
import shutil
import zipfile
from types import SimpleNamespace

import pytest
from rigs import terminal, trainers
from rigs.jobs import command
from rigs.waiting import until

from jupyter_preempt.formats.bundle import Bundle
from jupyter_preempt.formats.checkpoints import Checkpoint, Checkpoints, parse_manifest
from jupyter_preempt.formats.event_log import EventLog
from jupyter_preempt.formats.json_files import write_json
from jupyter_preempt.formats.pieces import DamagedError
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.formats.run_settings import RunSettings
from jupyter_preempt.runner.workdir import external_checkpoints
from jupyter_preempt.runner.workdir.checkpoint_context import CheckpointContext
from jupyter_preempt.runner.workdir.working_folder import Workdir


class Run:
    def __init__(self, root, clock):
        self._layout, self._clock = RunLayout(root), clock
        self.checkpoints = Checkpoints(self._layout.checkpoints)
        self._workdir = Workdir(root, {"cwd": ".", "origin": "/", "submitted": 0}, {}, away=True)
        root.mkdir()
        write_json(Bundle(root).listing, {"folders": [], "symlinks": {}, "linked": {}})
        self._workdir.lay_out(Bundle(root))
        self.out = self._layout.work / "out"
        self.out.mkdir()
        self.restart()

    def restart(self):
        number = len(self._layout.attempt_numbers()) + 1
        self._layout.attempt(number).mkdir(parents=True)
        events, settings = EventLog(self._layout.events(number)), RunSettings(watch=["out/*"])
        self._watcher = external_checkpoints.ExternalCheckpoints(
            CheckpointContext(
                self._layout, number, self.checkpoints, self._workdir, settings, events, pytest.fail
            )
        )
        return self._watcher.put_back(fresh=False)

    def write(self, name, text="x"):
        (self.out / name).parent.mkdir(exist_ok=True)
        (self.out / name).write_text(text)
        self._clock.now += 0.01
        os.utime(self.out / name, (self._clock.now, self._clock.now))

    def saved_after(self, seconds):
        for pause in (0, seconds):
            self._clock.now += pause
            self._watcher._look(ended=False, cut_off=False)
        names = self.checkpoints.names()
        return (
            [name.removeprefix("out/") for name in self.checkpoints.verified(names[0]).files]
            if names
            else []
        )


@pytest.fixture
def run(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(external_checkpoints, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return Run(tmp_path / "run", clock)


def test_a_file_counts_once_it_is_closed_and_has_stayed_as_it_is(run):
    with open(run.out / "model", "w"):
        assert run.saved_after(100) == []
    assert run.saved_after(0.5) == []
    assert run.saved_after(0.6) == ["model"]


def test_a_file_whose_format_says_that_it_is_cut_off_never_counts(run):
    with zipfile.ZipFile(run.out / "1.pt", "w") as archive:
        archive.writestr("data", "x" * 99)
    (run.out / "2.pt").write_bytes((run.out / "1.pt").read_bytes()[:-30])
    header = json.dumps({"a": {"data_offsets": [0, 4]}}).encode()
    for name, data in (("3", b"1234"), ("4", b"12")):
        (run.out / f"{name}.safetensors").write_bytes(
            len(header).to_bytes(8, "little") + header + data
        )
    assert sorted(run.saved_after(0)) == sorted(run.saved_after(1000)) == ["1.pt", "3.safetensors"]


def test_a_folder_counts_once_it_has_all_that_the_one_before_had(run):
    run.write("step-1/model")
    assert run.saved_after(5) == []
    run.write("step-1/optimizer")
    assert len(run.saved_after(11)) == 2
    run.write("step-2/model")
    assert len(run.saved_after(30)) == 2
    run.write("step-2/optimizer")
    assert len(run.saved_after(1.1)) == 4


def test_what_the_trainer_removed_or_spoiled_is_put_back(run):
    run.write("step-1/model", "one")
    run.saved_after(11)
    run.write("last", "whole")
    run.saved_after(2)
    shutil.rmtree(run.out / "step-1")
    assert len(run.saved_after(100)) == 2
    run.write("step-2/model", "half")
    run.write("last", "ha")
    assert run.restart() == "out/last"
    assert {
        str(p.relative_to(run.out)): p.read_text() for p in run.out.rglob("*") if p.is_file()
    } == {
        "last": "whole",
        "step-1/model": "one",
    }
    assert (run.out.parents[1] / "attempts/2/unfinished/out/step-2/model").read_text() == "half"


def test_a_link_out_of_the_jobs_folder_is_not_followed(run, tmp_path):
    (tmp_path / "private").write_text("x")
    (run.out / "model").symlink_to(tmp_path / "private")
    assert run.saved_after(100) == []


@pytest.mark.parametrize("names", [["../x"], ["/x"], ["a/../../x"], ["link", "link/x"]])
def test_a_manifest_that_leads_out_of_the_jobs_folder_is_damaged(run, names):
    files = {name: {"kind": "link" if name == "link" else "file", "pieces": []} for name in names}
    run.checkpoints.commit("final", Checkpoint(1, files=files), lambda: None)
    with pytest.raises(DamagedError, match="outside the job's folder"):
        parse_manifest(run.checkpoints.path("final").read_bytes())


def test_a_trainer_is_resumed_on_the_local_backend(tmp_path):
    hold, options = trainers.set_up(tmp_path, hold_at=832)
    job = command(*trainers.COMMAND, **options)
    until(lambda: (job.status()["checkpoint"]["safe"] or {}).get("step") == 750, what=job.logs)
    terminal.preempt("evict", job.id)
    hold.unlink()
    assert "starting at 750" in terminal.succeeds(job).logs() and job.logs().endswith(
        trainers.uninterrupted()
    )
