"""What a release has stored opens in every later one. The archives are never made again."""

import json
import random
import sys
import tarfile
from pathlib import Path

import pytest
from rigs import terminal
from rigs.jobs import folder_of

import jupyter_preempt as preempt
from jupyter_preempt.api.targets import placement
from jupyter_preempt.store.jobs import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["format-1"], autouse=True)
def stored(request, folder):
    Store().prepare()
    with tarfile.open(FIXTURES / f"{request.param}.tar.gz") as archive:
        archive.extractall(Store().root, filter="data")


def assert_whole(job):
    generator = random.Random(3)
    expected = [generator.random() for _ in range(40)]
    draws = job.pull("draws")["draws"]
    assert (draws, draws.total()) == (expected, sum(expected))
    assert Path("steps.txt").read_text().split() == [str(step) for step in range(40)]
    assert [row["count"] for row in job.metrics()] == list(range(1, 41))


def test_a_finished_job_is_pulled():
    assert terminal.show("finished")["state"] == "succeeded"
    assert_whole(preempt.job("finished"))


def test_a_stopped_job_is_resumed():
    job = preempt.job("unfinished")
    job.resume(max_time="1h", python=sys.executable)
    first, second = terminal.succeeds(job).status()["attempts"]
    assert 0 < first["last_step"] == second["first_step"]
    assert_whole(job)


def test_a_config_means_what_it_did(monkeypatch):
    monkeypatch.setenv("JUPYTER_PREEMPT_CONFIG", str(FIXTURES / "format-1.toml"))
    meanings = json.loads((FIXTURES / "format-1-profiles.json").read_text())
    assert len(meanings) == 5 and placement.resolve(None, {})[0] == "here"
    for name, meaning in meanings.items():
        assert (
            placement.resolve(name, {})[1].model_dump(
                mode="json", include=set(meaning), exclude_unset=True
            )
            == meaning
        )


@pytest.mark.parametrize(
    "newer", ["job.json", "bundle/bundle.json", "checkpoints/0001-000004.json"]
)
def test_a_newer_format_is_refused_and_left_alone(newer):
    job = preempt.job("unfinished")
    path = folder_of(job).path / newer
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))

    def contents():
        files = [p for p in folder_of(job).path.rglob("*") if p.is_file() and p.name != "lock"]
        return {p: p.read_bytes() for p in files}

    before = contents()
    for words in (["resume", job.id, "--max-time", "1h"], ["pull", job.id]):
        assert "has format 99" in terminal.preempt(*words, status=1)
    assert contents() == before
    assert "finished" in terminal.preempt("list")
