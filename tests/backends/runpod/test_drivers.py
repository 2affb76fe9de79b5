"""RunPod is asked only for machines whose driver runs the job's torch."""

import pytest
from rigs.jobs import configure
from rigs.torches import add_torch
from rigs.wheels import install

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.api.targets import placement
from jupyter_preempt.backends import backend_named
from jupyter_preempt.backends.pods.provider import NoMachineError
from jupyter_preempt.model.machines import Machine
from jupyter_preempt.supervisor.targets import client_of


@pytest.fixture
def rent(runpod, tmp_path, monkeypatch):
    """Returns the `gpu` of the request. No pod is started."""
    requests = []
    runpod.create = lambda request, price: requests.append(request) or {"id": "pod1"}

    def ask(version, cuda, code="import torch"):
        install(add_torch(tmp_path / "wheels", version, cuda), tmp_path / "site-packages")
        monkeypatch.syspath_prepend(tmp_path / "site-packages")
        job = prepare.prepare_text(prepare.SubmitOptions(), code, "<cell 1>")
        job.store.prepare()
        client = client_of(job.store, placement.inherited_environment())
        provider = backend_named("runpod").provider(job.record, tmp_path, client)
        provider.obtain(Machine(name="preempt-1", number=1))
        return requests[0]["gpu"]

    return ask


@pytest.mark.parametrize("spot", ["true", "false"])
def test_pypis_build_needs_cuda_13(rent, spot):
    configure(f"spot = {spot}")
    assert rent("2.13.0+cpu", None)["allowedCudaVersions"] == ["13.0", "13.2"]


def test_the_users_own_build_widens_the_choice_as_far_as_the_image_allows(rent):
    assert rent("2.13.0+cu126", "12.6")["allowedCudaVersions"] == ["12.8", "13.0", "13.2"]


def test_where_no_machine_has_cuda_13_an_older_build_is_planned_for(rent, runpod):
    runpod.cuda_versions = ["12.4", "12.9"]
    assert rent("2.13.0+cpu", None)["allowedCudaVersions"] == ["12.9"]


def test_nothing_is_rented_for_a_named_build_that_no_machine_runs(rent, runpod):
    runpod.cuda_versions = ["12.9"]
    configure('torch-build = "cu130"')
    with pytest.raises(NoMachineError, match="suits the job's torch"):
        rent("2.13.0+cpu", None)


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("", {"minCudaVersion": "12.8"}),
        ("spot = true", {"allowedCudaVersions": ["12.8", "13.0", "13.2"]}),
        ('image = "runpod/pytorch:1.0.2-cu1300-torch280"', {"minCudaVersion": "13.0"}),
        ('image = "nvidia/cuda:12.4.1-devel-ubuntu22.04"', {"minCudaVersion": "12.4"}),
        ('image = "my/image:1"', {}),
    ],
)
def test_a_job_without_torch_takes_any_machine_that_starts_its_image(rent, line, limit):
    configure(line)
    wish = rent("2.13.0+cpu", None, "x = 1")
    assert wish == {"id": "NVIDIA A100 80GB PCIe", "count": 1, **limit}
