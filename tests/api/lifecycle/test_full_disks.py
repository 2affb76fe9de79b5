"""The store's disk is full or read-only."""

import os
import random
from contextlib import contextmanager, nullcontext

import psutil
import pytest
from rigs import terminal
from rigs.disks import Home, workers
from rigs.jobs import folder_of, on_backends, queue, record_of, shut_the_laptop
from rigs.waiting import until

from jupyter_preempt.backends import base
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

pytestmark = pytest.mark.confined


def soak(*values):
    return [pytest.param(value, marks=pytest.mark.soak) for value in values]


@pytest.fixture
def home(small_disk, tmp_path, monkeypatch, capsys):
    # A store at the same path as the last test's would use that one's connection daemon.
    path = small_disk / "home" / tmp_path.name
    monkeypatch.setenv("JUPYTER_PREEMPT_HOME", str(path))
    return Home(small_disk, path, capsys)


def running(gated):
    """A job that writes nothing new for a while, which would free and take space by turns."""
    job = gated.queue(every="1h")
    terminal.reaches(job, step=3)
    assert workers(job)
    return job


@contextmanager
def supervisor_paused():
    supervisor = psutil.Process(Lease(Store()).holder() or pytest.fail("No supervisor runs."))
    supervisor.suspend()
    try:
        yield
    finally:
        supervisor.resume()


def is_cancelled_for_good(job):
    until(lambda: not record_of(job).active, 90, job.status)
    assert (record_of(job).state, len(job.status()["attempts"])) == ("cancelled", 1)
    assert not workers(job)


@pytest.mark.parametrize("trouble", ["no_blocks", "read_only", *soak("no_inodes", "no_permission")])
def test_a_cancel_holds_and_the_job_can_be_resumed(home, gated, trouble, monkeypatch):
    monkeypatch.setattr(base, "CANCEL_GRACE", 0.3)  # The job tries to save for all of it.
    job = running(gated)
    if trouble == "no_inodes":  # For the others, a supervisor watches the job end.
        shut_the_laptop()
    # Only the command has the disk read-only, so the supervisor could record the cancel first.
    with home.having(trouble), supervisor_paused() if trouble == "read_only" else nullcontext():
        if trouble == "no_blocks":
            for command in ("list", "show job", "why job", "logs job", "metrics job"):
                said = home.preempt(*command.split())
                assert "nothing new is recorded" in said and home.is_named_in(said)
            assert home.preempt("wait", "job", "--timeout", "0.7").count("nothing new is") == 1
        said = home.preempt("cancel", "job")
        assert not workers(job)
        assert "its record does not say so" in said and home.is_named_in(said)
        assert ": cancelled" in said
        assert home.is_named_in(home.preempt("resume", "job", fails=True))
    is_cancelled_for_good(job)
    job.resume()
    gated.open(job)
    draws, generator = terminal.succeeds(job).pull("draws")["draws"], random.Random(3)
    assert draws == [generator.random() for _ in draws]


@on_backends("ssh", soak=["slurm", "far", "runpod", "kubernetes"])
def test_a_cancel_holds_on_every_backend(home, backend, gated, request):
    job = running(gated)
    with home.having("no_blocks"):
        said = home.preempt("cancel", "job")
        assert home.is_named_in(said)
        until(lambda: not workers(job), 5)
        if backend == "slurm":
            assert not request.getfixturevalue("cluster").run("squeue", "--noheader").strip()
        if backend == "ssh":
            assert "has the only copy" in said and not request.getfixturevalue("cloud").released
        if record_of(job).spec.away and backend != "runpod":  # Whose pod is stopped by now.
            assert len(job.pull("draws")["draws"]) >= 3
    is_cancelled_for_good(job)
    if backend == "ssh":
        cloud = request.getfixturevalue("cloud")
        assert cloud.released == cloud.pods and len(cloud.pods) == 1
        assert job.status()["checkpoint"]["safe"]["step"] >= 3


@on_backends("local", soak=["slurm", "far", "ssh", "runpod", "kubernetes"])
@pytest.mark.parametrize("trouble", ["no_inodes", *soak("read_only")])
def test_rm_ends_the_job_and_says_what_stays(home, backend, gated, trouble, request):
    job = running(gated)
    shut_the_laptop()
    with home.having(trouble):
        said = home.preempt("rm", "--force", "job", fails=trouble == "read_only")
        until(lambda: not workers(job), 15)
    if backend == "ssh":
        assert request.getfixturevalue("cloud").released
    if trouble == "read_only":
        assert "has ended, but is not removed" in said and home.is_named_in(said)
        home.preempt("rm", "--force", "job")
    assert not [path for path in home.path.rglob("*") if job.id in path.name]
    assert not os.listdir(home.path / "staging")


@on_backends(soak=["ssh", "far", "kubernetes"])
def test_results_that_have_no_room_in_the_store_are_pulled(home, backend, gated, folder):
    job = queue(f"{gated.code}\nopen('out.txt', 'w').write('all of it')", every="1h")
    terminal.reaches(job)
    with home.having("no_blocks"):
        gated.open(job)
        until(lambda: not workers(job))
        assert len(job.pull("draws")["draws"]) % 50 == 0
    assert (folder / "out.txt").read_text() == "all of it"
    terminal.succeeds(job)


def test_a_finished_job_is_pulled_and_a_new_one_is_refused(home, folder, monkeypatch, capsys):
    job = terminal.succeeds(queue("x = 7\nopen('out.txt', 'w').write('new' * 9999)"))
    shut_the_laptop()
    for trouble in ("no_blocks", "no_inodes", "no_permission"):
        before = sorted(home.path.rglob("*"))
        with home.having(trouble):
            assert job.pull() == {"x": 7}
            said = home.preempt("submit", "--", "true", fails=True)
            assert home.is_named_in(said) and "Nothing was queued" in said
        assert sorted(home.path.rglob("*")) == before
        (folder / "out.txt").unlink()

    (full := home.path / "notebooks").mkdir()
    (full / "out.txt").write_text("mine")
    monkeypatch.chdir(full)
    with home.having("no_blocks"):
        said = home.preempt("pull", "job", fails=True)
        assert job.pull("x") == {"x": 7}
        assert "Not all of the job's files are pulled" in capsys.readouterr().err
    assert home.is_named_in(said) and "another disk" in said
    (mine,) = full.iterdir()
    assert mine.read_text() == "mine" and mine.name in f"out.txt {said}"
    assert folder_of(job).checkpoints.finished()


@pytest.mark.soak
def test_a_cancel_just_after_space_is_freed_is_an_ordinary_one(home, cloud, gated):
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    with home.having("no_blocks"):
        until(lambda: "the pod keeps its checkpoints" in str(job.status()["warnings"]))
    assert "only copy" not in home.preempt("cancel", "job")
    assert record_of(job).state == "cancelled" and cloud.released == cloud.pods


@pytest.mark.soak
def test_the_sidebar_and_the_magics_cancel_too(home, gated, new_server, new_kernel):
    jobs = [running(gated), queue(f"{gated.code}\n#", name="other", every="1h")]
    terminal.reaches(jobs[1])
    server, kernel = new_server(), new_kernel()
    with home.having("no_blocks"):
        (note,) = server.api.post(f"jobs/{jobs[0].id}/cancel").json()["notes"]
        assert home.is_named_in(note)
        assert home.is_named_in(server.api.post(f"jobs/{jobs[0].id}/resume").json()["message"])
    with home.having("no_permission"):
        kernel.run("%preempt cancel other")
        assert [job["state"] for job in server.api.get("jobs").json()] == ["cancelled"] * 2
    assert not any(map(workers, jobs)) and Store().ids()
