import pytest

from jupyter_preempt.runner.process import oom_kills


@pytest.mark.parametrize(
    ("groups", "file", "text"),
    [
        ("0::/job_7/step_0\n", "job_7/step_0/memory.events", "oom 5\noom_kill 2\noom_group_kill 0\n"),
        ("5:cpu,cpuacct:/x\n4:memory:/job_7\n0::/\n", "memory/job_7/memory.oom_control", "oom_kill_disable 0\noom_kill 2\n"),
    ],
)  # fmt: skip
def test_the_kernels_count_of_kills_is_read_for_either_kind_of_control_group(
    tmp_path, groups, file, text
):
    assert oom_kills(tmp_path) == 0
    for path, content in (("proc/self/cgroup", groups), (f"sys/fs/cgroup/{file}", text)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(content)
    assert oom_kills(tmp_path) == 2
