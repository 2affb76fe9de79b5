import pytest
from rigs import terminal
from rigs.jobs import configure, queue, record_of

from jupyter_preempt import PreemptError


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    (tmp_path / "jupyter_preempt.toml").write_text(
        '[limits]\ngpus = 1\nmem = "8G"\nmax-time = "2h"\nactive-jobs = 1\nbackends = ["local"]\n'
    )


def test_a_users_own_file_cannot_lift_the_sites_limits(gated):
    configure("[limits]", "gpus = 8", "cpus = 2", "[profiles.pod]", 'backend = "runpod"')
    for options, said in [
        ({"gpus": "a100:2"}, "--gpus 2 is above the limit of 1"),
        ({"mem": "9G"}, "--mem 9.0 GB is above the limit of 8.0 GB"),
        ({"cpus": 3}, "limit of 2"),
        ({"on": "pod"}, "only these backends: local"),
    ]:
        with pytest.raises(PreemptError, match=said):
            queue("x = 1", **options)
    job = gated.queue()
    assert record_of(job).spec.max_time == 7200
    with pytest.raises(PreemptError, match="as many active jobs"):
        queue("x = 1")
    job.cancel()
    with pytest.raises(PreemptError, match="above the limit of 2h"):
        job.resume(max_time="3h")


@pytest.mark.parametrize(("line", "said"), [("gpu = 1", "`gpus`"), ("mem = 8", "its unit")])
def test_a_mistyped_limit_is_not_ignored(line, said):
    configure("[limits]", line)
    assert said in terminal.preempt("submit", "--", "true", status=1)
