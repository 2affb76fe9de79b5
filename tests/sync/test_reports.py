"""What a poll of a remote site downloads. The site is a folder here, behind the real server."""

import os

from jupyter_preempt.model.records import Site
from jupyter_preempt.sync import jobs as sync
from jupyter_preempt.sync.transfer_client import TransferClient
from jupyter_preempt.transport.processes import LocalTransport


def add_attempt(folder, number):
    (attempt := folder / f"attempts/{number}").mkdir(parents=True)
    for name in ("output.log", "rank-1.log", "step"):
        (attempt / name).write_text(f"{name} {number}\n")


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.glob("attempts/*/*")}


def test_a_poll_sends_nothing_of_old_attempts_and_misses_nothing_of_new_ones(tmp_path, monkeypatch):
    there, here = tmp_path / "site/jobs/abc", tmp_path / "store/abc"
    here.mkdir(parents=True)
    client = TransferClient(LocalTransport(dict(os.environ)), Site(root=str(tmp_path / "site")))
    for number in range(1, 51):
        add_attempt(there, number)
    sync.fetch_reports(client, [here])
    assert contents(here) == contents(there)

    sent, write_report = [], sync.write_report

    def noting(folder, line, stream):
        sent.append(line["name"])
        write_report(folder, line, stream)

    monkeypatch.setattr(sync, "write_report", noting)
    sync.fetch_reports(client, [here])
    assert sent == ["attempts/49/step", "attempts/50/step"]

    for number in (49, 50):  # A replaced attempt may write after its successor has started.
        with open(there / f"attempts/{number}/output.log", "a") as log:
            log.write("last words\n")
    for number in range(51, 56):
        add_attempt(there, number)
    sync.fetch_reports(client, [here])
    assert contents(here) == contents(there)
