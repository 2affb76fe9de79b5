"""The supervisor dies at the worst instants. Here it is a reconciler that the test drives."""

import pytest
from rigs import terminal
from rigs.jobs import on_backends
from rigs.waiting import until

from jupyter_preempt.backends import backend_named
from jupyter_preempt.model import rules
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor.reconcile import Reconciler


class Death(BaseException):
    pass


@on_backends("local", "slurm")
@pytest.mark.parametrize("submitted", [False, True])
def test_a_crash_around_the_submit_neither_loses_nor_doubles_a_job(
    backend, gated, monkeypatch, submitted
):
    store = Store()
    store.prepare()
    assert Lease(store).take()  # So that no other supervisor starts.
    job = gated.queue()
    real = backend_named(backend).submit

    def submit_and_die(target):
        if submitted:
            real(target)
        raise Death

    with monkeypatch.context() as patched, pytest.raises(Death):
        patched.setattr(backend_named(backend), "submit", submit_and_die)
        Reconciler(store).run_once()
    assert store.read(job.id).launch.handle is None

    monkeypatch.setattr(rules, "LOST_REQUEST", 1)
    successor = Reconciler(store)
    until(lambda: successor.run_once() and store.read(job.id).state == "running")
    Lease(store).release()
    terminal.reaches(job)
    assert len(gated.assert_exact(job)) == 1
    assert len(store.read(job.id).launches) == (1 if submitted else 2)
