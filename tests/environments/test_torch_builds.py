"""Which build of torch a job gets. The builds and `nvidia-smi` are stand-ins."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import configure, queue
from rigs.torches import add_models, add_nvidia_smi, add_torch
from rigs.wheels import add_wheel, install

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.backends.slurm import fit
from jupyter_preempt.environments import cards, cuda, site, torch_install, wanted
from jupyter_preempt.environments.cuda import Build, Hardware
from jupyter_preempt.formats.bundle import BundleManifest
from jupyter_preempt.formats.errors import PreemptError
from jupyter_preempt.model.inventory import GpuCount, Inventory, Node, Partition
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.model.spec import Spec
from jupyter_preempt.runner.remote.programs import program_source


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{add_nvidia_smi(tmp_path / 'bin')}:{os.environ['PATH']}")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """What a kernel with that torch asks for."""

    def ask(version, its_cuda, backend="slurm", types=(), **options):
        packages = tmp_path / f"kernel-{version}"
        install(add_torch(tmp_path / "kernel", version, its_cuda), packages)
        monkeypatch.syspath_prepend(packages)
        spec = Spec(backend=backend, **parse_options({"gpus": 1, **options}))
        return wanted.for_job(spec, BundleManifest({}, imports=["torch"]), lambda: types)

    return ask


@pytest.mark.parametrize(
    ("version", "its_cuda", "gpu", "first"),
    [
        ("2.13.0+cpu", None, "8.0 13.0", "pypi"),
        ("2.13.0+cpu", None, "7.0 13.0", "cu126"),
        ("2.13.0+cpu", None, "8.0 11.4", "cu118"),
        ("2.11.0+cpu", None, "12.0 12.8", "cu129"),
        ("2.9.0+cpu", None, "7.0 12.2", "pypi"),
        ("2.9.0+cpu", None, "6.0 12.2", "cu126"),
        ("2.6.0+cpu", None, "10.0 13.0", "cu132"),
        ("2.13.0+cu126", "12.6", "9.0 13.0", "cu126"),
        ("2.13.0+cu126", "12.6", "10.0 13.0", "pypi"),
        ("2.13.0+oursite", "12.6", "9.0 13.0", "oursite"),
    ],
)
def test_the_first_build_that_a_pod_tries(plan, monkeypatch, version, its_cuda, gpu, first):
    monkeypatch.setenv("STAND_IN_GPU", gpu)
    request = plan(version, its_cuda, "ssh").request()
    assert torch_install.builds_for(request, torch_install.hardware_for(request))[0].name == first


@pytest.mark.parametrize(
    ("types", "driver", "first", "note"),
    [
        (["a100"], 13, "pypi", ""),
        (["a100"], None, "cu129", ""),
        (["a100", "v100"], 13, "cu126", ""),
        (["v100", "b200"], 13, "pypi", "No one build of torch suits all"),
        (["v100", "bigmem"], None, "pypi", "--torch-build cu126"),
        ([], 12, "cu129", "--torch-build cu126"),
    ],
)
def test_the_first_build_that_a_login_node_tries(plan, types, driver, first, note):
    packages = plan("2.13.0+cpu", None, types=types)
    hardware = Hardware(driver, tuple(packages.cards))
    assert torch_install.builds_for(packages.request(), hardware)[0].name == first
    assert len(packages.notes) == (2 if note else 1) and note in packages.notes[-1]


def test_on_slurm_the_kernels_torch_is_replaced_only_for_a_reason(plan):
    assert plan("2.13.0", "13.0", gpus="a100:1") is None
    assert plan("2.13.0", "13.0", torch_build="cu130") is None
    assert "no kernels for the v100" in plan("2.13.0", "13.0", gpus="v100:1").notes[0]
    named = plan("2.13.0", "13.0", torch_build="cu126")
    assert (named.own_build, named.other_builds) == ("cu126", [])
    assert plan("2.9.0", "12.8", gpus="v100:1") is None


def test_the_cards_that_a_slurm_job_may_get():
    def node(kind, *features):
        return Node("n", True, 8, 8, 1 << 30, 0, [GpuCount(kind, 2, 2)], list(features))

    first = Partition(
        "a", [node("a100_3g.20gb"), node(None, "ib", "V100-32G"), node("v100l")], default=True
    )
    cluster = Inventory([first, Partition("b", [node("rtx_2080_ti"), node("mi250")])])

    def found(**options):
        spec = Spec(**parse_options({"gpus": 1, **options}))
        return set(map(cards.capability, fit.gpu_types(spec, cluster)))

    assert found() == {8.0, 7.0}
    assert found(constraint="ib") == {7.0}
    assert found(partition="b") == {7.5, None}
    assert found(partition="a,b", gpus="rtx_2080_ti:1") == {7.5}


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        ("12.6", "such as cu126"),
        ("cuda12.6", "such as cu126"),
        ("cu126; true", "such as cu126"),
        ("https://me:hunter2@mirror.example/cu126", "no password"),
    ],
)
def test_a_build_that_cannot_be_read_is_refused(value, fix):
    with pytest.raises(PreemptError) as refusal:
        parse_options({"torch-build": value})
    said = str(refusal.value)
    assert "--torch-build" in said and fix in said and "hunter2" not in said


def test_a_named_build_that_has_no_effect_is_said_to_have_none():
    order = prepare.SubmitOptions(parse_options({"torch-build": "cu126", "python": sys.executable}))
    assert "--torch-build has no effect" in str(
        prepare.prepare_command(order, ["true"]).record.notes
    )


@pytest.mark.parametrize(
    ("config", "is_own"),
    [
        ("global.extra-index-url='https://mirror.example/simple'", False),
        ("global.index-url='https://pypi.org/simple'", False),
        ("global.index-url='https://mirror.example/simple'", True),
        (":env:.no-index='1'", True),
    ],
)
def test_pytorchs_index_is_not_added_to_a_sites_own(config, is_own):
    assert torch_install.names_own_index(f"global.cert='x'\n{config}\n") == is_own


def build(tmp_path, packages, python=sys.executable):
    """As on a pod. Returns the builder's status and output."""
    done = subprocess.run(
        [python, "-I", "-c", program_source(*site.BUILDER), tmp_path / "environments"],
        input=json.dumps({**packages.request(), "reuse": "yes"}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def on_a_pod(requirements="torch===2.13.0\n", **fields):
    return wanted.PackageRequest(requirements, on_card=True, **fields)


def version_in(said, module="torch"):
    code = f"import {module}; print({module}.__version__, end='')"
    return subprocess.check_output([json.loads(said.splitlines()[-1]), "-Ic", code], text=True)


@pytest.fixture
def image(tmp_path):
    """A pod's Python that has PyPI's torch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "image"], check=True)
    (packages,) = tmp_path.glob("image/lib/*/site-packages")
    install(add_torch(tmp_path / "wheels", "2.13.0", "13.0"), packages)
    return tmp_path / "image/bin/python"


def test_a_pods_torch_is_used_only_where_it_works(index, image, tmp_path, monkeypatch):
    add_torch(index, "2.13.0+cu126", "12.6")
    add_wheel(index, "handy", "1.0")
    packages = on_a_pod(other_builds=["pypi", "cu126"])
    monkeypatch.setenv("STAND_IN_GPU", "8.0 13.0")
    assert build(tmp_path, packages, image) == (0, f'"{image}"\n')

    monkeypatch.setenv("STAND_IN_GPU", "7.0 13.0")
    packages = on_a_pod(other_builds=["pypi", "cu126"], optional="handy==1.0\nunbuilt==1.0\n")
    _, said = build(tmp_path, packages, image)
    assert (version_in(said), version_in(said, "handy")) == ("2.13.0+cu126", "1.0")
    assert "the `cu126` build" in said and "lacks unbuilt==1.0," in said
    assert build(tmp_path, packages, image) == (0, said.removeprefix("building\n"))

    # The next pod shares the folder, and no build suits its card and driver.
    monkeypatch.setenv("STAND_IN_GPU", "12.0 12.8")
    status, said = build(tmp_path, packages, image)
    assert status == 1 and "Traceback" not in said
    assert "for a driver for CUDA 12 and compute capability 12.0" in said
    assert "--torch-build" in said


@pytest.mark.soak
def test_a_build_that_fails_on_the_card_gives_way_to_the_next(index, tmp_path, monkeypatch):
    add_torch(index, "2.13.0", "13.0", kernels=[80, 120])
    add_torch(index, "2.13.0+cu126", "12.6")
    monkeypatch.setenv("STAND_IN_GPU", "7.5 13.0")
    _, said = build(tmp_path, on_a_pod(own_build="cu130", other_builds=["pypi", "cu126"]))
    assert version_in(said) == "2.13.0+cu126" and "Yours, `cu130`, cannot be had" in said


@pytest.mark.soak
def test_a_build_that_pips_own_index_lacks_comes_from_pytorchs(index, tmp_path, monkeypatch):
    """Here, folders stand in for both."""
    for name, its_cuda in (("cu126", "12.6"), ("cu130", None)):
        wheel = add_torch(tmp_path / "whl" / name / "torch", f"2.13.0+{name}", its_cuda)
        wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">torch</a>')
    index.mkdir()
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", index.as_uri())
    monkeypatch.setattr(cuda, "PYTORCH_INDEX", (tmp_path / "whl").as_uri())
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "made"], check=True)
    python, pin = tmp_path / "made/bin/python", "torch===2.13.0\n"

    fetcher = torch_install.TorchFetcher(python)
    with pytest.raises(torch_install.UnfitError, match="name their own index"):
        fetcher.fetch(Build("cu126", "2.13.0"), pin)
    with pytest.raises(torch_install.UnfitError, match="it is a CPU build"):
        fetcher.fetch(Build.parse(f"{cuda.PYTORCH_INDEX}/cu130", "2.13.0"), pin)

    monkeypatch.setattr(torch_install, "names_own_index", lambda config: False)
    options = torch_install.TorchFetcher(python).fetch(Build("cu126", "2.13.0"), pin)
    assert options == ["--extra-index-url", f"{cuda.PYTORCH_INDEX}/cu126"]
    assert version_in(json.dumps(str(python))) == "2.13.0+cu126"


@pytest.mark.soak
def test_a_pod_that_can_install_nothing_still_serves_if_it_has_what_is_required(
    index, image, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_GPU", "8.0 13.0")
    _, said = build(tmp_path, on_a_pod(other_builds=["pypi"], optional="handy==1.0\n"), image)
    assert said.endswith(f'uses the pod\'s own Python.\n"{image}"\n')
    assert build(tmp_path, on_a_pod(own_build="cu126"), image)[0] == 1


@pytest.mark.confined
def test_a_library_that_only_a_setup_cell_imports_gets_a_torch_for_the_clusters_card(
    cluster, index, new_kernel, tmp_path, monkeypatch
):
    packages = tmp_path / "kernel/site-packages"
    install(add_models(index, imports="import torch, quantizer"), packages)
    install(add_wheel(index, "quantizer", "1.0", requires=["torch"]), packages)
    install(add_torch(index, "2.13.0+cpu", cuda=None), packages)
    add_wheel(index, "numpy", metadata.version("numpy"))
    add_torch(index, "2.13.0", "13.0")
    add_torch(index, "2.13.0+cu129", "12.9")
    monkeypatch.setenv("STAND_IN_GPU", "8.0 12.2")
    kernel = new_kernel(env={"PYTHONPATH": f"{packages}:{os.environ['PYTHONPATH']}"})
    kernel.run("%%preempt_setup\nimport models")
    cell = "from importlib.metadata import version\nmodels\nresult = version('torch'), version('quantizer')"
    job = kernel.finish(cell, "--on slurm --gpus 1")
    assert result_in(job.logs()) == "('2.13.0+cu129', '1.0')"
    assert not kernel.value("'torch' in __import__('sys').modules")


@pytest.mark.confined
@pytest.mark.soak
def test_a_pod_with_a_v100_gets_a_build_for_it(cloud, index, tmp_path, monkeypatch):
    packages = tmp_path / "kernel/site-packages"
    install(add_models(index), packages)
    install(add_torch(index, "2.13.0+cpu", cuda=None), packages)
    add_wheel(index, "numpy", metadata.version("numpy"))
    add_torch(index, "2.13.0", "13.0")
    add_torch(index, "2.13.0+cu126", "12.6")
    monkeypatch.syspath_prepend(packages)
    pip = f"PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 PIP_FIND_LINKS={index}"
    configure(f"setup = [\"export {pip} PATH={tmp_path}/bin:$PATH STAND_IN_GPU='7.0 13.0'\"]")
    job = queue(
        "import importlib.metadata, models\nversion = importlib.metadata.version('torch')", gpus=1
    )
    assert terminal.succeeds(job).pull("version")["version"] == "2.13.0+cu126"
