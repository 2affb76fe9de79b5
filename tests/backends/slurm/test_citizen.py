"""Few calls, and no job lost or doubled when Slurm does not answer."""

import pytest
from rigs import terminal
from rigs.jobs import command, folder_of, record_of, shut_the_laptop
from rigs.waiting import until

from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor.reconcile import Reconciler

pytestmark = pytest.mark.confined
TIMED_OUT = 'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'


def test_one_call_a_poll_however_many_jobs(cluster, wrap):
    logs = [wrap(name) for name in ("squeue", "scontrol", "sacct", "sinfo", "scancel")]
    store = Store()
    store.prepare()
    assert Lease(store).take()  # So that no other supervisor starts.
    jobs = [command("echo", str(n), on="slurm", sbatch="--begin=now+1hour") for n in range(12)]
    reconciler = Reconciler(store)
    reconciler.run_once()
    for log in logs:
        log.write_text("")
    reconciler.run_once(urgent=True)
    assert [len(log.read_text().splitlines()) for log in logs] == [1, 0, 0, 0, 0]
    assert {store.read(job.id).queue.reason for job in jobs} == {"BeginTime"}
    Lease(store).release()


def test_other_users_jobs_are_listed_only_for_a_viewer(cluster, wrap):
    cluster.take_all_nodes(100)
    until(lambda: cluster.in_state("RUNNING"))
    calls, store = wrap("squeue"), Store()
    store.prepare()
    assert Lease(store).take()
    job, reconciler = command("true", on="slurm"), Reconciler(store)

    def polled():
        reconciler.run_once(urgent=True)
        return store.read(job.id).queue

    until(lambda: (queue := polled()) and queue.reason != "None")
    assert all("--me" in call for call in calls.read_text().splitlines())
    job.status()
    assert [polled().position, polled().position] == [1, 1]
    assert sum("--me" not in call for call in calls.read_text().splitlines()) == 1
    Lease(store).release()


@pytest.mark.soak
def test_a_refusal_that_passes_is_waited_out(cluster, wrap, tmp_path):
    said = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    wrap("sbatch", f'[[ -e {tmp_path}/room ]] || {{ echo "{said}" >&2; exit 1; }}')
    job = command("true", on="slurm")
    until(lambda: "refuses for now" in job.status()["message"])
    assert job.state == "queued"
    (tmp_path / "room").touch()
    terminal.succeeds(job)


def test_a_job_that_slurm_has_requeued_and_held_is_submitted_anew(cluster, gated):
    job = gated.queue(on="slurm", every=5)
    terminal.is_safe(job, 5)
    running = record_of(job).queue.id
    cluster.run("scontrol", "update", f"JobId={running}", "Requeue=1")
    cluster.run("scontrol", "requeuehold", running)
    terminal.reaches(job, attempt=2)
    assert running not in cluster.queue() and len(gated.assert_exact(job)) == 2


def test_a_controller_restart(own_cluster, gated):
    cluster = own_cluster(MessageTimeout=2)
    before = gated.queue(on="slurm", name="before")
    terminal.reaches(before)
    cluster.stop("slurmctld")
    during = gated.queue(on="slurm", name="during")
    until(lambda: "does not answer" in before.status()["message"])
    assert before.state == "running"
    cluster.start("slurmctld")
    terminal.reaches(during, timeout=200)
    assert [len(gated.assert_exact(job)) for job in (before, during)] == [1, 1]


@pytest.mark.parametrize("which", ["--parsable /*", "*afternotok*"])
def test_an_sbatch_that_times_out_after_it_was_accepted(cluster, gated, wrap, tmp_path, which):
    which = which.replace(" ", "\\ ")
    wrap(
        "sbatch",
        f'[[ $* == {which} ]] && mkdir {tmp_path}/once 2>&- && {{ $REAL "$@" >/dev/null; {TIMED_OUT}; }}',
    )
    job = gated.queue(on="slurm")
    terminal.reaches(job, 300)
    assert (tmp_path / "once").exists() and len(cluster.queue()) == 2
    assert len(gated.assert_exact(job)) == len(record_of(job).launches) == 1


def test_an_sbatch_that_arrives_after_it_was_given_up_starts_no_attempt(
    cluster, gated, wrap, tmp_path
):
    wrap(
        "sbatch", f"[[ $* == --parsable\\ /* ]] && mkdir {tmp_path}/once 2>&- && {{ {TIMED_OUT}; }}"
    )
    job = gated.queue(on="slurm")
    terminal.reaches(job)
    lost = folder_of(job).path / "launches" / record_of(job).launches[0].tag
    shut_the_laptop()  # Or the supervisor may cancel the late job while it waits.
    cluster.run("sbatch", "--wait", f"{lost}.sh")
    assert "submitted anew" in lost.with_suffix(".log").read_text()
    assert len(gated.assert_exact(job)) == 1
