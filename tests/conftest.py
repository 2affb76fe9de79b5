import contextlib
import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from jupyter_preempt.api.lifecycle import control
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

pytest.register_assert_rewrite("rigs")

# Fixtures import the rigs that need more libraries, which `scripts/test-gpu` does without.
from rigs import confine, parts, tiny_library  # noqa: E402
from rigs.bundles import Cells  # noqa: E402
from rigs.cloud import Cloud  # noqa: E402
from rigs.jobs import Gated, configure  # noqa: E402
from rigs.kernel import Kernel  # noqa: E402
from rigs.laptop import environment as laptop_environment  # noqa: E402
from rigs.login import Login  # noqa: E402
from rigs.runpod import KEY, RunPod  # noqa: E402
from rigs.s3 import s3_server  # noqa: E402
from rigs.slurm import Cluster  # noqa: E402

# A shell's `&` makes a program ignore Ctrl-C, and all that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def site_packages(tmp_path_factory):
    """Jobs treat `fate` as a library. The state of a module of the user's would be restored."""
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    folder.mkdir()
    rigs = Path(__file__).with_name("rigs")
    libraries = ("fate.py", "file_programs.py", "forgetful.py", "slow_library.py")
    for path in (*(rigs / name for name in libraries), *rigs.glob("gpu/*.*")):
        shutil.copy(path, folder)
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
            store.prepare()  # An earlier call may have given up on it.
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


@pytest.fixture
def own_cluster(tmp_path_factory, folder, monkeypatch):
    """Starts a cluster with other settings, or one that the test may break."""
    with contextlib.ExitStack() as stack:

        def start(kind=Cluster, **settings):
            cluster = stack.enter_context(kind(tmp_path_factory.mktemp("s"), **settings))
            monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
            stack.callback(cluster.run, "scancel", "--me", check=False)
            stack.callback(_end_jobs, Store())
            return cluster

        yield start


@pytest.fixture
def login(cluster, tmp_path, folder, laptop, monkeypatch):
    """The cluster's login node, as `cluster` in the SSH config of a laptop that has no Slurm."""
    monkeypatch.setenv("SLURM_CONF", "/dev/null")
    with Login(tmp_path, cluster) as server:
        (folder / "jupyter_preempt.toml").write_text(
            'default = "far"\n[profiles.far]\nbackend = "slurm"\nhost = "cluster"\n'
        )
        yield server
        _end_jobs(Store())


@pytest.fixture
def laptop(tmp_path, folder, monkeypatch):
    """Also for `setup`, whose login shell would read the real home's profile, which may be slow."""
    for name, value in laptop_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture
def cloud(tmp_path, laptop):
    """The default profile rents its pods."""
    with contextlib.closing(Cloud(tmp_path)) as cloud:
        configure('default = "pod"', "[profiles.pod]", *cloud.profile())
        yield cloud
        _end_jobs(Store())


@pytest.fixture
def runpod(tmp_path, laptop, monkeypatch):
    with contextlib.closing(RunPod(tmp_path)) as api:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", api.url)
        monkeypatch.setenv("RUNPOD_API_KEY", KEY)
        configure(
            'default = "runpod"', "[profiles.runpod]", 'backend = "runpod"', 'gpus = "a100:1"'
        )
        yield api
        _end_jobs(Store())


@pytest.fixture(scope="session")
def running_s3(tmp_path_factory):
    if reason := confine.why_not_confined():
        parts.missing(f"MinIO is not started, because {reason}")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(running_s3, monkeypatch):
    for name, value in running_s3[0].items():
        monkeypatch.setenv(name, value)
    return running_s3[1]


@pytest.fixture(scope="session")
def running_skypilot(tmp_path_factory):
    from rigs.skypilot import SkyPilot

    with SkyPilot(tmp_path_factory.mktemp("sky")) as server:
        yield server


@pytest.fixture
def skypilot(running_skypilot, s3, tmp_path, laptop, monkeypatch):
    """The default profile runs on a team's API server, with `sky` in an environment of its own."""
    for name, value in running_skypilot.as_a_teams.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("rigs.terminal.PATIENCE", 3)
    (tmp_path / "laptop/bin/sky").symlink_to(parts.tool("sky"))
    configure('default = "sky"', "[profiles.sky]", 'backend = "skypilot"', "cpus = 1", 'mem = "1G"')
    configure(f'storage = "s3://jobs/{tmp_path.name}"')
    yield running_skypilot
    _end_jobs(Store())
    print(running_skypilot.logs())


@pytest.fixture
def sky_cloud(tmp_path, s3, laptop):
    """The default profile rents spot machines from a stand-in for SkyPilot."""
    from rigs.sky_stand_in import StandIn

    with contextlib.closing(StandIn(tmp_path)) as cloud:
        configure('default = "spot"', "[profiles.spot]", 'backend = "skypilot"', "spot = true")
        configure(f'storage = "s3://jobs/{tmp_path.name}"', f'notice-url = "{cloud.url}"')
        yield cloud
        _end_jobs(Store())
        print(*(job.output for job in cloud.jobs))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """One for all of pytest's workers. It ends with the namespaces that they run in."""
    from rigs.kube import plane

    own = tmp_path_factory.getbasetemp()
    return plane.shared(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


@pytest.fixture
def kube(request, tmp_path, folder, gated, monkeypatch):
    """The default profile is `k8s`: a namespace with a claim, as a user with the shipped Role."""
    from rigs.kube import spaces

    if spaces.GIVEN in os.environ:
        space = spaces.Given()
    else:
        space = spaces.Own(request.getfixturevalue("control_plane"), tmp_path)
    with contextlib.closing(space):
        monkeypatch.setenv("KUBECONFIG", str(space.kubeconfig))
        configure('default = "k8s"', "[profiles.k8s]", *space.profile)
        gated.move_into_the_job(space.open_gate)
        yield space
        _end_jobs(Store())


@pytest.fixture(
    params=[
        "local",
        *(pytest.param(n, marks=pytest.mark.confined) for n in ("slurm", "ssh", "kubernetes")),
        *(
            pytest.param(
                n, marks=[pytest.mark.confined, pytest.mark.soak, pytest.mark.timeout(900)]
            )
            for n in ("far", "runpod", "skypilot", "sky_cloud")
        ),
    ]
)
def backend(request, folder):
    """Each way to run a job is the default profile in turn. Add a new backend here."""
    if request.param == "far":
        request.getfixturevalue("login")
        configure(f'python = "{sys.executable}"')
        return "slurm"
    if request.param in ("ssh", "runpod", "kubernetes", "skypilot", "sky_cloud"):
        request.getfixturevalue(
            {"ssh": "cloud", "kubernetes": "kube"}.get(request.param, request.param)
        )
        return request.param
    if request.param == "slurm":
        request.getfixturevalue("cluster")
    (folder / "jupyter_preempt.toml").write_text(
        f'default = "{request.param}"\n[profiles.{request.param}]\n'
    )
    return request.param


@pytest.fixture
def wrap(tmp_path, folder, monkeypatch):
    """Runs shell lines before a real program, which they know as $REAL. Returns a log of its calls."""
    programs = tmp_path / "wrappers"
    programs.mkdir()
    real = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{programs}:{real}")

    def add(name, lines=""):
        calls = programs / f"{name}.calls"
        calls.touch()
        (programs / name).write_text(
            f'#!/bin/bash\nREAL={shutil.which(name, path=real)}\necho "${{SLURM_JOB_ID:-outside}} $*" >> {calls}\n'
            f'{lines}\nexec $REAL "$@"\n'
        )
        (programs / name).chmod(0o755)
        return calls

    return add


@pytest.fixture
def small_disk():
    """A file system of 48 MB, for one test at a time."""
    disk = Path(os.environ["TMPDIR"], "small")
    with open(disk.with_name("small.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield disk
        _end_jobs(Store())
        shutil.rmtree(disk / "home", ignore_errors=True)


@pytest.fixture
def cells(tmp_path):
    return Cells(tmp_path)


@pytest.fixture
def tinylib(tmp_path, site_packages, monkeypatch):
    with tiny_library.installed(tmp_path, site_packages, monkeypatch):
        yield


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


@pytest.fixture
def new_server(folder):
    from rigs.server import Server

    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(folder, **options))


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def browser():
    from rigs.lab import chromium

    with chromium() as running:
        yield running
