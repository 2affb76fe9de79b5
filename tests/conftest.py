import contextlib
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from jupyter_preempt.api import control
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

pytest.register_assert_rewrite("rigs")

from rigs.bundles import Cells  # noqa: E402
from rigs.jobs import Gated  # noqa: E402
from rigs.kernel import Kernel  # noqa: E402
from rigs.slurm import Cluster  # noqa: E402


@pytest.fixture(scope="session")
def site_packages(tmp_path_factory):
    """Jobs treat `fate` as a library. The state of a module of the user's would be restored."""
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("rigs") / "fate.py", folder)
    sys.path.append(str(folder))
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, site_packages):
    """The notebook's folder. All state and config of a test are beside it."""
    folder = tmp_path / "notebooks"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in ("JUPYTER_PREEMPT_CONFIG", "JUPYTER_CONFIG_PATH", "JPY_SESSION_NAME", "SLURM_CONF"):
        monkeypatch.delenv(name, raising=False)
    for name in ("JUPYTER_PREEMPT_HOME", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("PYTHONPATH", str(site_packages))
    monkeypatch.setenv(
        "PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield folder
    _end_jobs(Store())


def _end_jobs(store):
    for record in store.all():
        if record.active:
            control.cancel(store, record.id)
    shutil.rmtree(store.active_folder, ignore_errors=True)  # The supervisor leaves at that.
    if (pid := Lease(store).holder()) not in (None, os.getpid()):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, folder, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(running_cluster.conf))
    yield running_cluster
    _end_jobs(Store())
    running_cluster.clear()


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.confined)])
def backend(request, folder):
    """Each backend in turn is the default profile."""
    if request.param == "slurm":
        request.getfixturevalue("cluster")
    (folder / "jupyter_preempt.toml").write_text(f'default = "{request.param}"')
    return request.param


@pytest.fixture
def cells(tmp_path):
    return Cells(tmp_path)


@pytest.fixture
def gated(tmp_path):
    return Gated(tmp_path / "gate")


@pytest.fixture
def new_kernel(folder):
    kernels = []

    def start(cwd=folder, **options):
        kernels.append(Kernel(cwd, **options))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.shut_down()


@pytest.fixture
def kernel(new_kernel):
    return new_kernel()
