import os
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
from rigs import parts, terminal
from rigs.bundles import result_in
from rigs.jobs import queue
from rigs.torches import add_torch
from rigs.wheels import add_wheel, install

from jupyter_preempt.environments import installers, site, wanted
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.transport import RefusedError
from jupyter_preempt.transport.processes import LocalTransport


def built(root):
    return [path for path in root.glob("environments/*") if path.is_dir() and not path.is_symlink()]


@pytest.mark.confined
def test_the_cluster_gets_the_kernels_versions_built_on_its_login_node(
    login, index, new_kernel, tmp_path
):
    packages = tmp_path / "kernel/site-packages"
    for version in ("1.0", "2.0"):
        wheels = [add_wheel(index, "outer", version, "import inner\nclass Thing: pass", ["inner"])]
        wheels.append(add_wheel(index, "inner", version))
        for wheel in wheels * (version == "1.0"):
            install(wheel, packages)
    with open(login.home / ".bash_profile", "a") as profile:  # Compute nodes reach no index.
        profile.write(
            f"export PIP_NO_INDEX=1; [ $SLURM_JOB_ID ] || export PIP_FIND_LINKS={index}\n"
        )
    kernel = new_kernel(env={"PYTHONPATH": f"{packages}:{os.environ['PYTHONPATH']}"})
    kernel.run("import outer; thing = outer.Thing()")
    cell = "import sys; thing\nresult = [sys.modules[n].__version__ for n in ('outer', 'inner')]"
    assert "outer==1.0" in kernel.submit(cell, "--dry-run").text
    assert not built(login.home / ".jupyter-preempt")
    for name in ("a", "b"):
        assert result_in(kernel.finish(cell, f"--name {name}").logs()) == "['1.0', '1.0']"
    assert len(built(login.home / ".jupyter-preempt")) == 1


def test_two_jobs_build_one_environment_at_once(index, folder):
    add_wheel(index, "tiny", "1.0")
    add_wheel(index, "tiny", "2.0")
    (folder / "requirements.txt").write_bytes(
        "# Ours\r\ntiny\r\n-c pins/all.txt\r\n".encode("utf-16")
    )
    (folder / "pins").mkdir()
    (folder / "pins/all.txt").write_text("tiny<2")

    def run(name):
        code = "import tiny; print('tiny', tiny.__version__)"
        options = ["--name", name, "--requirements", "requirements.txt", "--wait"]
        return terminal.preempt("submit", *options, "--", "python", "-c", code)

    with ThreadPoolExecutor() as pool:
        assert ["tiny 1.0" in said for said in pool.map(run, "ab")] == [True, True]
    assert len(built(Store().root)) == 1


def test_uv_builds_it_from_pips_sources_where_it_is_installed(index, folder, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/uv").symlink_to(parts.tool("uv"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    for name in os.environ.keys() - {"PIP_CONFIG_FILE", "PIP_NO_INDEX", "PIP_FIND_LINKS"}:
        if name.startswith("PIP_"):
            monkeypatch.delenv(name)
    add_wheel(index, "tiny", "1.0")
    (folder / "r.txt").write_text("tiny")
    code = (
        "import importlib.metadata as m; print('by', m.distribution('tiny').read_text('INSTALLER'))"
    )
    said = terminal.preempt(
        "submit", "--requirements", "r.txt", "--wait", "--", "python", "-c", code
    )
    assert "by uv" in said


def test_uv_gets_the_settings_that_hold_for_pip_or_is_not_used():
    config = ":env:.index-url='https://b'\nglobal.index-url='https://a'\nglobal.timeout='9'\n"
    config += "install.find-links='\\n/c\\n/d'\ndownload.no-index='1'\n"
    assert installers.uv_options(config)[2:] == [
        *("--index-url=https://b", "--find-links=/c", "--find-links=/d")
    ]
    assert installers.uv_options(f"{config}global.no-binary='mpi4py'") is None


def test_a_build_that_fails_queues_nothing_and_leaves_nothing(index, folder):
    (folder / "r.txt").write_text("absent==9")
    said = terminal.preempt("submit", "--requirements", "r.txt", "--", "true", status=1)
    assert "absent==9" in said and "--python" in said
    assert not built(Store().root) and not Store().all()


def test_a_slow_setup_on_a_login_node_is_named():
    class Impatient(LocalTransport):
        def run(self, script):
            return super().run(script, silence=0.2 if "sleep" in script else 60)

    with pytest.raises(RefusedError, match=r"`setup` does not end.*SLURM_JOB_ID"):
        site.find_python(Impatient(dict(os.environ)), ["sleep 60"], None)


def test_a_conda_file(folder):
    parts.program("micromamba")
    (folder / "environment.yml").write_text("channels: [conda-forge]\ndependencies: [python=3.9]\n")
    job = queue("import sys; version = sys.version_info[:2]", requirements="environment.yml")
    assert terminal.succeeds(job).pull("version")["version"] == (3, 9)


def test_a_cpu_torch_is_asked_for_as_the_gpu_build():
    version = metadata.version("torch").partition("+")[0]
    assert f"torch==={version}\n" in wanted.from_imports(["torch", "json"], gpu=True).requirements
    assert "sympy==" in wanted.from_imports(["torch"], gpu=False).constraints


@pytest.mark.confined
@pytest.mark.soak
def test_a_gpu_job_from_a_kernel_with_a_cpu_torch_gets_the_other_build(
    cluster, index, folder, tmp_path, monkeypatch
):
    """These two packages stand in for torch's builds, of which the GPU one is gigabytes."""
    install(add_torch(index, "9.0+cpu", cuda=None), tmp_path / "site-packages")
    add_torch(index, "9.0", cuda="13.0")
    monkeypatch.setenv("STAND_IN_GPU", "8.0 13.0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    (folder / "train.py").write_text("import torch; print('version', torch.__version__, '.')")
    said = terminal.preempt(
        "submit", "--on", "slurm", "--gpus", 1, "--wait", "--", "python", "train.py"
    )
    assert "version 9.0 ." in said


def test_a_gpu_job_whose_framework_sees_none_fails_before_its_first_step(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = queue("import torch\nfor i in range(3): print('step', i)", gpus=1)
    assert job.wait(100) == "failed"
    assert "torch sees none here" in job.status()["message"] and "step 0" not in job.logs()
