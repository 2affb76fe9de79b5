"""What a widget may ask of its kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..api.results.logs import LogReader
from ..api.results.pull import pull_into
from ..capture.kernel import recorder
from ..formats.errors import PreemptError
from ..model.units import format_size
from ..store.jobs import Store
from ..views import files, requests
from ..views.feed import checked_id
from ..views.nodes import free_nodes

_LARGEST = 32 << 20  # It is sent as one message.


def answer(store: Store, what: str, given: Any) -> tuple[Any, list[bytes]]:
    """Answer a widget's call with a JSON value, and any binary buffers that go with it."""
    if what == "nodes":
        return free_nodes(store, requests.parsed(requests.NodesQuery, given).profile, None), []
    if what == "lines":
        return requests.earlier_lines(store, requests.parsed(requests.LinesQuery, given)), []
    if what in requests.ABOUT_JOBS:
        return requests.ABOUT_JOBS[what](store, requests.parsed(requests.JobsQuery, given)), []
    if what == "act":
        return {"notes": requests.act(store, requests.parsed(requests.Action, given))}, []
    if what == "table":
        found = requests.table(store, given.get("job"), str(given.get("which")))
        return None, _at_most(found, "Save it with `!preempt metrics JOB > metrics.csv`.")
    job = store.read_or_salvage(checked_id(given.get("job")))
    if what == "pull":
        if not recorder.active or recorder.active.running:
            raise PreemptError("The kernel is running a cell. Pull when that has ended.")
        pulled = pull_into(recorder.active, store, job.id, ())
        return {"notes": [pulled.as_text(job.name), *pulled.notes]}, []
    if given.get("name") is None:
        log = (text.encode() for text in LogReader(store.folder(job.id).layout).read())
        return None, _at_most(log, f"Save it with `!preempt logs {job.id} > {job.id}.log`.")
    blocks = files.content(store, job.id, str(given["name"]))
    return None, _at_most(blocks, f"Fetch it with `%preempt pull {job.id}`.")


def _at_most(blocks: Iterable[bytes], instead: str) -> list[bytes]:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > _LARGEST:
            raise PreemptError(f"A widget can carry at most {format_size(_LARGEST)}. {instead}")
    return [bytes(data)]
