"""Inputs that change between two attempts."""

import os

import pytest
from rigs.bundles import result_in

from jupyter_preempt.formats.exits import LEFT_ON_NOTICE


def summing(name):
    """A cell that adds up a file, whose name it computes, ten times."""
    return f"""
        result = 0
        for step in range(10):
            result += int(open(bytes.fromhex({os.fsencode(name).hex()!r}).decode()).read())
            tick()
    """


def evicted(cells, code):
    job = cells.bundle(code, every=2)
    assert job.attempt("6s") == LEFT_ON_NOTICE
    return job


@pytest.fixture
def large(folder):
    """A folder that is too large to copy."""
    (folder / "large").mkdir()
    with open(folder / "large" / "weights", "wb") as file:
        file.truncate(33 << 20)
    return folder / "large"


def test_a_small_file_stays_as_it_was_at_the_submit(cells, folder):
    (folder / "fold1").write_text("1")
    job = evicted(cells, summing("fold1"))
    (folder / "fold1").write_text("2")
    assert result_in(job.finish()) == "10" and not job.warnings


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_changed_input_stops_the_job_until_it_is_put_back(cells, large, is_absolute):
    name = str(large / "fold") if is_absolute else "large/fold"
    (large / "fold").write_text("1")
    job = evicted(cells, summing(name))
    (large / "fold").write_text("2")
    assert job.attempt() == 1
    assert job.events("error")[-1]["message"].startswith(
        f"{name} has changed since the job read it"
    )
    (large / "fold").write_text("1")
    assert result_in(job.finish()) == "10" and not job.warnings


def test_a_link_that_leads_to_other_data_now_stops_the_job(cells, tmp_path):
    for version in "12":
        (tmp_path / version).mkdir()
        (tmp_path / version / "fold").write_text(version)
    (tmp_path / "current").symlink_to("1")
    job = evicted(cells, summing(str(tmp_path / "current/fold")))
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("2")
    assert job.attempt() == 1
    assert "current/fold has changed" in job.events("error")[-1]["message"]


def test_an_input_that_has_gone_is_named(cells, tmp_path):
    (tmp_path / "weight").write_text("5")
    code = f"""
        import os
        for step in range(10):
            result = open("{tmp_path}/weight").read() if os.path.exists("{tmp_path}/weight") else 1
            tick()
    """
    job = evicted(cells, code)
    (tmp_path / "weight").unlink()
    job.finish()
    assert job.warnings[0].startswith(f"{tmp_path}/weight, which the job has read, has gone.")


def test_the_user_may_go_on_with_the_new_one(cells, large, monkeypatch):
    (large / "fold").write_text("1")
    job = evicted(cells, summing("large/fold"))
    (large / "fold").write_text("2")
    monkeypatch.setenv("JUPYTER_PREEMPT_IGNORE_FILES", "large/fold")
    assert result_in(job.finish()) == "16" and not job.warnings


def test_files_that_are_first_read_after_a_change_are_named(cells, large):
    for number in range(10):
        (large / f"part{number}").write_text("1")
    job = evicted(
        cells,
        """
        import os
        result = 0
        for step in range(10):
            folder = "lar" + chr(103) + "e"
            result += len(os.listdir(folder)) * int(open(folder + chr(47) + "trap"[::-1] + str(step)).read())
            tick()
        """,
    )
    (large / "part8").write_text("2")
    (large / "another").touch()
    job.finish()
    assert job.warnings[0].startswith("Files have come or gone in large since")
    assert job.warnings[1].startswith("large/part8 has changed since the job was submitted")


def test_a_file_that_made_the_job_fail_can_be_mended(cells, tmp_path):
    (tmp_path / "labels").write_text("broken")
    code = f"for step in range(3): pass\nresult = int(open('{tmp_path}/labels').read())"
    job = cells.bundle(code)
    assert job.attempt() == 1
    (tmp_path / "labels").write_text("7")
    assert result_in(job.finish()) == "7"


def test_a_cache_and_a_file_that_is_polled_may_change(cells, tmp_path):
    (tmp_path / "token_cache").mkdir()
    cached, polled = tmp_path / "token_cache" / "index", tmp_path / "rate"
    cached.write_text("1"), polled.write_text("1")
    os.mkfifo(tmp_path / "go"), os.mkfifo(tmp_path / "done")
    user = os.posix_spawnp(
        "sh", ["sh", "-c", f"cd {tmp_path}; read _ < go; echo 22 > rate; echo > done"], os.environ
    )
    job = evicted(
        cells,
        f"""
        for step in range(10):
            result = int(open("{cached}").read()), int(open("{polled}").read())
            if step == 1:
                open("{tmp_path}/go", "w").write("\\n"); open("{tmp_path}/done").read()
            tick()
        """,
    )
    os.waitpid(user, 0)
    cached.write_text("3"), polled.write_text("3")
    assert result_in(job.finish()) == "(3, 3)" and not job.warnings
