import pytest
from rigs import terminal
from rigs.jobs import configure, on_backends

import jupyter_preempt as preempt
from jupyter_preempt.formats.attempt_report import AttemptReport
from jupyter_preempt.model import costs
from jupyter_preempt.model.machines import Machine
from jupyter_preempt.model.records import JobRecord
from jupyter_preempt.model.spec import Spec

HOUR = 3600.0


def test_the_sums_of_two_pods_and_an_eviction():
    """Saved at 2 h and evicted at 3 h. The next pod is had at 5 h, and runs from 5.5 h to 8 h."""
    first = AttemptReport(1, started=HOUR, running_since=HOUR, last_seen=3 * HOUR, saved_step=7)
    first.saved_at[7] = 2 * HOUR
    second = AttemptReport(2, started=5 * HOUR, running_since=5.5 * HOUR, resumed_at=7)
    pods = [
        Machine.model_construct(since=since * HOUR, until=until, price=2.0, on_demand=5.0)
        for since, until in ((1, 3 * HOUR), (5, None))
    ]
    job = JobRecord.model_construct(spec=Spec(backend="runpod"), launches=[])
    cost = costs.cost_of(job, [first, second], pods, now=8 * HOUR)
    assert (cost.spent, cost.lost, cost.saved) == (10, 3, 3.5 * 5 - 10)
    assert cost.projected(2 * HOUR) == 14


@on_backends("local", soak=["ssh"])
def test_max_cost_saves_stops_and_releases_and_the_job_goes_on(backend, gated, request):
    with pytest.raises(preempt.PreemptError, match="has no price"):
        gated.queue(max_cost=1)
    configure("price = 3600", "on-demand-price = 7200")
    limit = 4 if backend == "local" else 25
    job = gated.queue(max_cost=limit, every="1h")
    assert job.wait(100) == "stopped"
    now = job.status()
    assert f"--max-cost {limit}" in now["message"]
    assert now["checkpoint"]["safe"]["step"] == now["progress"]["step"]
    assert now["cost"]["spent"] >= 0.8 * limit and now["cost"]["saved"] == now["cost"]["spent"]
    if backend == "ssh":
        cloud = request.getfixturevalue("cloud")
        assert cloud.released == cloud.pods
    job.resume(max_cost=500)
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]
    assert "saved against on-demand" in terminal.preempt("show", job.id)
