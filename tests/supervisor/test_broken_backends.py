"""A backend that is missing or faulty. The supervisor is a reconciler that the test drives."""

import pytest
from rigs import terminal
from rigs.jobs import configure
from rigs.waiting import until

from jupyter_preempt.backends import backend_named
from jupyter_preempt.formats.errors import PreemptError
from jupyter_preempt.model import rules
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor import reconcile


def faulty(*arguments):
    raise KeyError("a fault")


def missing(name):
    raise PreemptError(f"There is no backend `{name}`.")


@pytest.mark.parametrize("broken", ["submit", "poll", "loading"])
def test_the_job_says_what_is_wrong_and_goes_on_once_that_is_fixed(broken, gated, monkeypatch):
    store = Store()
    store.prepare()
    assert Lease(store).take()  # So that no other supervisor starts.
    job = gated.queue()
    with monkeypatch.context() as patched:
        if broken == "loading":
            patched.setattr(reconcile, "backend_named", missing)
        else:
            patched.setattr(backend_named("local"), broken, faulty)
        supervisor = reconcile.Reconciler(store)
        for _ in range(3):
            supervisor.run_once()
    cause = "There is no backend" if broken == "loading" else "KeyError('a fault')"
    assert f"cannot use the local backend: {cause}" in job.status()["message"]

    monkeypatch.setattr(rules, "LOST_REQUEST", 1)
    successor = reconcile.Reconciler(store)
    until(lambda: successor.run_once() and store.read(job.id).state == "running")
    assert "backend" not in job.status()["message"]
    Lease(store).release()
    assert len(gated.assert_exact(job)) == 1


def test_an_entry_point_that_leads_nowhere_is_named(tmp_path, monkeypatch):
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jupyter_preempt.backends]\ntoy = json:Nope\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    configure("[profiles.toy]", 'backend = "toy"')
    said = terminal.preempt("submit", "--on", "toy", "--", "true", status=1)
    assert "`toy` cannot be loaded from `json:Nope`" in said
