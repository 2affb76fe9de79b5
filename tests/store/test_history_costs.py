"""Finding, submitting and showing a job parse no more as jobs and files pile up."""

import json
import shutil

import pytest

from jupyter_preempt.api.submit import parents
from jupyter_preempt.capture.cell import Kernel
from jupyter_preempt.formats import checkpoints
from jupyter_preempt.formats.bundle import BundleManifest
from jupyter_preempt.formats.checkpoints import Checkpoint
from jupyter_preempt.formats.errors import PreemptError
from jupyter_preempt.formats.json_files import write_json
from jupyter_preempt.model.records import CellFacts, JobRecord, Member, changed
from jupyter_preempt.model.spec import Spec
from jupyter_preempt.store.jobs import NoSuchJobError, Store
from jupyter_preempt.store.lookup import find_job, look_up
from jupyter_preempt.views.board import Board
from jupyter_preempt.views.files import FileList


def add(job_id, name, created=0, folder="/elsewhere", **fields):
    """Write a job as a release that keeps no index does."""
    job = JobRecord(
        **dict.fromkeys(("host", "profile", "python", "identity"), "x"),
        **{"state": "succeeded", "cell": CellFacts(code="x"), **fields},
        id=job_id,
        name=name,
        created=created,
        folder=str(folder),
        spec=Spec(),
    )
    Store().prepare()
    place = Store().folder(job_id)
    place.bundle.folder.mkdir(parents=True)
    place.bundle.write_manifest(BundleManifest({"cwd": "."}))
    write_json(place.path / "job.json", job.model_dump(mode="json"))
    return job


def add_sweep(sweep_id, name, created=0):
    for n in range(2):
        member = Member(id=sweep_id, name=name, number=n, size=2, values={})
        add(f"{sweep_id}00{n}", f"{name}-{n}", created, sweep=member)


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.fixture
def store():
    for n in range(30):
        add(f"{n:08x}", f"run {n}", n)
    look_up(Store(), "run 0")
    return Store()


def test_a_reference_is_the_newest_name_and_only_then_an_id(store):
    add("aaaa1111", "same", 1)
    add("aaaa2222", "same", 2)
    add("bbbb1111", "aaaa1111")
    add_sweep("cccc1111", "run 3", created=100)
    meant = {"same": "aaaa2222", "aaaa1111": "bbbb1111", "aaaa1": "aaaa1111", "run 3": "cccc1111"}
    meant |= {"cccc": "cccc1111", "cccc1111001": "cccc1111001", "run 3-0": "cccc1111000"}
    assert {reference: look_up(store, reference).id for reference in meant} == meant
    for reference, error in {"aaaa": "several", "cccc11110": "several", "run 3": "a sweep"}.items():
        with pytest.raises(PreemptError, match=error):
            find_job(store, reference)
    with pytest.raises(NoSuchJobError, match="Did you mean `same`"):
        look_up(store, "sane")


def test_finding_a_job_parses_only_its_own_record(store, monkeypatch):
    add_sweep("cccc1111", "sweep")
    look_up(store, "sweep")
    reads = counted(monkeypatch, Store, "read")
    assert look_up(store, "run 7") == look_up(store, "00000007") and len(reads) == 2
    assert len(store.members("cccc1111")) == 2 and len(reads) == 4


def test_jobs_that_another_release_adds_or_removes_are_noticed(store):
    add("aaaa1111", "run 7", 100)
    assert look_up(store, "run 7").id == "aaaa1111"
    shutil.rmtree(store.folder("aaaa1111").path)
    assert look_up(store, "run 7").id == "00000007"
    assert "aaaa1111" not in (store.root / "index.json").read_text()


def test_a_damaged_record_hides_no_other_job(store):
    add("aaaa1111", "run 7", 100)
    look_up(store, "run 7")
    (store.folder("aaaa1111").path / "job.json").write_text("{")
    assert look_up(store, "run 8").id == "00000008"
    # Or `preempt rm --force "run 7"` would remove the older job.
    assert look_up(store, "run 7").id == look_up(store, "aaaa").id == "aaaa1111"
    with pytest.raises(PreemptError, match="is damaged"):
        store.read("aaaa1111")


@pytest.mark.parametrize(
    "content", ["", "[", '{"format": 1}', '{"format": 1, "jobs": [[1]]}', '{"format": 99}']
)
def test_a_damaged_index_is_made_again(store, content):
    (store.root / "index.json").write_text(content)
    assert look_up(store, "run 7").id == "00000007"
    assert len(json.loads((store.root / "index.json").read_text())["jobs"]) == 30


def test_jobs_are_found_where_the_index_cannot_be_written(store):
    (store.root / "index.json").unlink()
    (store.root / "index.json").mkdir()
    assert look_up(store, "run 7").id == "00000007"


def test_a_submit_reads_only_its_notebooks_jobs_and_those_only_once(store, folder, monkeypatch):
    ours = add("aaaa1111", "ours", folder=folder)
    look_up(store, "ours")
    reads = counted(monkeypatch, Store, "read")
    for _ in range(3):
        assert [job.record for job in parents.unpulled(store, Kernel(), None)] == [ours]
    assert len(reads) == 1
    store.write(changed(ours, state="cancelled"))
    assert not parents.unpulled(store, Kernel(), None)


def test_a_card_parses_each_manifest_once(monkeypatch):
    job, store = add("aaaa1111", "job", state="running"), Store()
    monkeypatch.setattr("jupyter_preempt.views.board._REREAD_AFTER", 0)
    parsed = counted(monkeypatch, checkpoints, "parse_manifest")
    board = Board(store)
    for step in (1, 2):
        store.folder(job.id).checkpoints.commit(f"1-{step}", Checkpoint(step), lambda: None)
        for _ in range(3):
            assert board.row(job.id)["status"]["checkpoint"]["safe"]["step"] == step
            assert FileList(board.reports(job.id)).news()["step"] == step
        assert len(parsed) == step
    store.folder(job.id).checkpoints.path("1-2").write_text("damaged")
    assert board.row(job.id)["status"]["checkpoint"]["safe"]["step"] == 1
    store.remove(job.id)
