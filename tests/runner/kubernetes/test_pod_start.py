"""What a pod does before its first attempt."""

import types

import pytest

from jupyter_preempt import PreemptError
from jupyter_preempt.runner.kubernetes import boot
from jupyter_preempt.runner.pod.folder import PodFolder
from jupyter_preempt.runner.unattended import fetch_inputs


def test_the_driver_that_gke_mounts_is_put_on_the_paths_once(tmp_path):
    variables = {"PATH": "/bin"}
    boot.find_the_driver(variables, tmp_path)
    assert variables == {"PATH": "/bin"}
    for name in ("lib64", "bin"):
        (tmp_path / name).mkdir()
        boot.find_the_driver(variables, tmp_path)
    assert variables == {"PATH": f"/bin:{tmp_path}/bin", "LD_LIBRARY_PATH": f"{tmp_path}/lib64"}


@pytest.mark.parametrize("has_run", [True, False])
def test_a_failed_install_is_tried_again_if_the_job_has_run(tmp_path, monkeypatch, has_run):
    monkeypatch.setattr(fetch_inputs, "_PAUSES", (0, 0))
    pod = PodFolder(tmp_path)
    if has_run:
        pod.layout.attempt(1).mkdir(parents=True)
    fetcher = fetch_inputs.InputFetcher(
        pod, types.SimpleNamespace(image="i", root="/r"), lambda: False
    )
    answers = [(0, '"/env/python"'), (1, "Connection reset")]
    monkeypatch.setattr(fetcher, "_call", lambda *_: answers.pop())
    if has_run:
        assert fetcher._interpreter({}, "it") == "/env/python"
    else:
        with pytest.raises(PreemptError, match="Connection reset"):
            fetcher._interpreter({}, "it")
