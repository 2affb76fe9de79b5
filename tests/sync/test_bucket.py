import os

from jupyter_preempt.runner.pod.bucket import PART, Bucket, catch_up

LOG = "attempts/1/output.log"


def test_a_long_log_is_sent_once_and_comes_home_whole(tmp_path):
    bucket, log, text = Bucket(f"file://{tmp_path}/bucket"), tmp_path / "log", b""
    put, sent, stored = bucket.put, [], 0
    bucket.put = lambda name, data: (sent.append(len(data)), put(name, data))
    for more in (0, 5, PART - 5, 2 * PART + 7, 3):
        log.write_bytes(text := text + os.urandom(more))
        sent.clear()
        stored = bucket.put_growing(f"1/{LOG}", log, stored)
        catch_up(bucket, str(tmp_path / "home"), 1)
        assert (tmp_path / "home" / LOG).read_bytes() == text
    assert sent == [10]


def test_a_long_log_that_is_one_object_still_comes_home(tmp_path):
    bucket, text = Bucket(f"file://{tmp_path}/bucket"), os.urandom(PART + 9)
    bucket.put(f"1/{LOG}", text)
    catch_up(bucket, str(tmp_path / "home"), 1)
    assert (tmp_path / "home" / LOG).read_bytes() == text


def test_an_attempts_end_comes_home_after_its_other_reports_and_before_the_next(
    tmp_path, monkeypatch
):
    bucket, home, arrived, replace = (
        Bucket(f"file://{tmp_path}/b"),
        tmp_path / "home",
        [],
        os.replace,
    )
    names = [f"attempts/{n}/{name}" for n in (2, 10) for name in ("step", "events.jsonl")]
    for name in names:
        bucket.put(f"1/{name}", b"12345678")
    monkeypatch.setattr(os, "replace", lambda old, new: (arrived.append(new), replace(old, new)))
    catch_up(bucket, str(home), None)
    assert [path for path in arrived if "attempts" in path.parts] == [home / name for name in names]
    assert os.listdir(home) == ["attempts"]
