"""A SIGKILL at each write, rename and outside call that a job's life has in any process of ours."""

import inspect
import random
import re

import pytest
from rigs import bundles
from rigs.crashes import Crashes
from rigs.jobs import on_backends
from rigs.seed import SEED
from rigs.waiting import until

from jupyter_preempt.store.jobs import Store

SHARES = 4  # Of a backend's points, so that they can be run side by side.
# The points of other code are all reached on `local`.
OWN = {"slurm": "slurm/|transport/", "ssh": "pods?/|ssh|sync/|transport/|machines|pieces"}


@pytest.fixture
def crashes(tmp_path, monkeypatch):
    return Crashes(tmp_path, monkeypatch)


def test_a_few_points(crashes):
    points = crashes.points()
    assert all(any(part in p for p in points) for part in ("store/", "supervisor/", "runner/"))
    for point in random.Random(SEED).sample([p for p in points if p.startswith("os.rename")], 2):
        crashes.live(point=point)


@pytest.mark.soak
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("share", range(SHARES))
@on_backends("local", "slurm", "ssh")
def test_every_point(crashes, backend, share, request):
    chance, crashed, faults = random.Random(SEED), 0, []
    points = [point for point in crashes.points() if re.search(OWN.get(backend, ""), point)]
    points = [point for point in points if sum(point.encode()) % SHARES == share]
    for point in points:
        # A point that a process reaches only once is tried again, at that first time.
        for skip in [chance.randint(1, 2), 0] if chance.random() < 0.2 else [0]:
            try:
                crashes.live(point=point, skip=skip)
                if backend == "ssh":
                    cloud = request.getfixturevalue("cloud")
                    until(
                        lambda c=cloud: set(c.released) == set(c.pods),
                        20,
                        lambda p=point: f"a pod is left: {p}",
                    )
            except AssertionError as error:
                faults.append(str(error)[:1500])
                crashes.clear()
                break
            if crashes.has_crashed:
                crashed += 1
                break
    print(f"{backend}: {crashed} crashes at {len(points)} points")
    assert not faults, "\n\n".join(faults)
    assert crashed >= 0.8 * len(points) > 0


def test_without_the_atomic_rename_a_job_is_lost(crashes):
    lines, first = inspect.getsourcelines(Store.write)
    line = first + next(n for n, text in enumerate(lines) if "write_json" in text)
    (point,) = [p for p in crashes.points() if re.fullmatch(f"open < .* store/jobs.py:{line}", p)]
    with pytest.raises(AssertionError, match="is damaged"):
        crashes.live(
            point=point, skip=1, without="the atomic rename"
        )  # Opened, and not yet written.


def test_without_the_fence_an_old_attempt_commits(crashes, cells):
    crashes.plan(without="the attempt fence", point=None)
    with pytest.raises(AssertionError, match="the old attempt has committed"):
        bundles.assert_an_old_attempt_cannot_commit(cells)
