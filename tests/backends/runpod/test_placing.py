"""RunPod's table of errors for a create, and the choice of storage. No pod is started."""

import pytest
from rigs.jobs import configure

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.api.targets import placement
from jupyter_preempt.backends import backend_named
from jupyter_preempt.backends.pods.provider import NoMachineError
from jupyter_preempt.model.machines import Machine
from jupyter_preempt.model.records import Worker
from jupyter_preempt.supervisor.targets import client_of
from jupyter_preempt.transport import RefusedError

CHEAP, DEAR = "NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-80GB"


@pytest.fixture
def rent(runpod, tmp_path):
    requests = []
    runpod.create = lambda request, price: requests.append(request) or {"id": "pod1"}

    def ask(has_run=False):
        job = prepare.prepare_text(prepare.SubmitOptions(), "x = 1", "<cell 1>")
        job.store.prepare()
        client = client_of(job.store, placement.inherited_environment())
        provider = backend_named("runpod").provider(job.record, tmp_path, client)
        if has_run:
            provider.machines.save(Machine(name="old", number=1, kind=CHEAP, worker=Worker()))
        provider.obtain(Machine(name="preempt-2", number=2))
        return requests[0]

    return ask


@pytest.mark.parametrize("refusal", [(400, "Something in new words."), (403, "No such pool.")])
def test_a_refused_candidate_is_passed_over_and_leaves_no_volume(rent, runpod, refusal):
    runpod.refusals[CHEAP] = refusal
    request = rent()
    assert request["gpu"]["id"] == DEAR
    assert list(runpod.volumes) == ["vol1", request["mounts"]["network"][0]["volumeId"]]


def test_the_same_refusal_of_all_is_final_only_for_a_request_that_has_never_worked(rent, runpod):
    runpod.refusals = dict.fromkeys((CHEAP, DEAR), (400, "Something in new words."))
    with pytest.raises(RefusedError, match="new words"):
        rent()
    with pytest.raises(NoMachineError, match=r"new words.*tried again"):
        rent(has_run=True)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [((402, "Low balance"), "Add funds"), ((422, "Invalid.", "disk: too big"), "disk: too big")],
)
def test_some_refusals_end_the_search(rent, runpod, refusal, message):
    runpod.refusals[CHEAP] = refusal
    with pytest.raises(RefusedError, match=message):
        rent(has_run=True)
    assert list(runpod.volumes) == ["vol1"]


def test_a_volume_on_the_host_is_the_last_choice(rent, runpod):
    runpod.full_centres = {"EU-RO-1"}
    request = rent()
    assert (request["gpu"]["id"], list(request["mounts"])) == (CHEAP, ["persistent"])


def test_without_graphql_only_spot_pods_are_refused(rent, runpod):
    runpod.has_graphql = False
    assert rent()["gpu"]["id"] == CHEAP
    configure("spot = true")
    with pytest.raises(RefusedError, match="Take `spot` out"):
        rent()
