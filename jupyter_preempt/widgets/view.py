"""The card and the panel as outputs of a cell.

Each has three forms. JupyterLab's extension draws the first from the server, so it outlives the
kernel. Other front ends draw the widget. The text is for a saved notebook.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from ..api.job import Job
from ..api.sweep import Sweep, member_statuses, store_of
from ..capture.kernel import recorder
from ..formats.errors import PreemptError
from ..store.jobs import Store
from ..views import requests
from ..views.board import Board, summary
from ..views.feed import TICK, Feed
from ..views.messages import Message, Subject
from ..views.sweeps import sweep_summary
from .calls import answer

MIME = "application/vnd.jupyter-preempt.view+json"
_STATIC = Path(__file__).parents[1] / "static"
# A page renews its topics well within this, but is heard only while the kernel is idle.
_LEASE = 75.0


class View(anywidget.AnyWidget):  # type: ignore[misc]
    """The widget of a card or the panel. It gets its news from a thread in the kernel."""

    subject = traitlets.Dict().tag(sync=True)
    # What to show until the kernel has time to answer.
    first: Any = traitlets.List().tag(sync=True)

    def __init__(self, board: Board, job: str | None, kind: str, others: list[str]) -> None:
        self._board = board
        self._feed = Feed(board)
        topics = {
            "job": [f"job/{job}", f"tail/{job}", f"outputs/{job}"],
            "sweep": [f"sweep/{job}"],
            "comparison": [f"job/{job_id}" for job_id in (job, *others)],
            "panel": ["jobs"],
        }
        self._leases = dict.fromkeys(topics[kind], _LEASE)
        self._feed.follow(self._leases)
        subject: Subject = {
            **_subject(board.store, job, kind, others),
            "notebook": recorder.this_notebook(),
        }
        self._esm = (_STATIC / "widget.js").read_text(encoding="utf-8")
        super().__init__(subject=subject, first=self._feed.news())
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.on_msg(self._on_message)
        self._follow(list(self._leases), [])

    def _on_message(self, _: Any, given: Any, buffers: Any) -> None:
        if "call" not in given:
            asked = requests.parsed(requests.Follow, given)
            self._follow(asked.follow, asked.afresh)
            self.send(Message(hello={"now": time.time()}))
        elif given["ask"] == "pull":  # It binds variables, so no cell may start meanwhile.
            self._answer(given)
        else:
            threading.Thread(target=self._answer, args=(given,), daemon=True).start()

    def _answer(self, given: dict[str, Any]) -> None:
        try:
            value, buffers = answer(self._board.store, given["ask"], given["with"])
            self.send(Message(call=given["call"], value=value), buffers)
        except (PreemptError, OSError) as error:
            self.send(Message(call=given["call"], error=self._board.store.explain(error)))

    def _follow(self, keys: list[str], afresh: list[str]) -> None:
        """Renew these topics.

        Several pages may show one widget, so a topic ends when none renews it.
        """
        with self._lock:
            self._leases.update(dict.fromkeys(keys, _LEASE))
            self._feed.follow(self._leases, afresh)
            if self._thread is None:
                self._thread = threading.Thread(target=self._send_news, name="preempt", daemon=True)
                self._thread.start()

    def _send_news(self) -> None:
        """Send news until nobody looks: any message from a kernel keeps a hub from culling it."""
        before = time.monotonic()
        while True:
            time.sleep(TICK)
            passed = time.monotonic() - before
            before = time.monotonic()
            with self._lock:
                if not (recorder.active and recorder.active.running):
                    left = {key: lease - passed for key, lease in self._leases.items()}
                    self._leases = {key: lease for key, lease in left.items() if lease > 0}
                    self._feed.follow(self._leases)
                if not self._leases or self.comm is None:
                    self._thread = None
                    return
            if news := self._feed.news():
                self.send(Message(news=news))


@functools.cache
def _board(store_root: Path) -> Board:
    return Board(Store(store_root))


def _subject(store: Store, job: str | None, kind: str, others: Sequence[str] = ()) -> Subject:
    subject = Subject(job=job, home=str(store.root))
    if kind == "sweep":
        subject["sweep"] = True
    if others:
        subject["others"] = list(others)
    return subject


def _mime_bundle(
    store: Store, job: str | None, kind: str, text: str, others: Sequence[str] = ()
) -> dict[str, Any]:
    forms: dict[str, Any] = {MIME: _subject(store, job, kind, others), "text/plain": text}
    if (_STATIC / "widget.js").exists():
        forms = {
            **View(_board(store.root), job, kind, list(others))._repr_mimebundle_()[0],
            **forms,
        }
    return forms


def card(job: Job | Sweep) -> dict[str, Any]:
    """The MIME bundle that shows a job or a sweep as a cell's output."""
    try:
        if isinstance(job, Sweep):
            return _mime_bundle(store_of(job), job.id, "sweep", sweep_summary(member_statuses(job)))
        return _mime_bundle(store_of(job), job.id, "job", summary(job.status()))
    except PreemptError as error:
        return {"text/plain": str(error)}


def show_panel() -> None:
    """Display the panel of all jobs as the running cell's output."""
    text = "The panel of jupyter-preempt. Run this cell to see your jobs, or use %preempt list."
    display(_mime_bundle(Store(), None, "panel", text), raw=True)


def show_comparison(jobs: Sequence[Job], text: str) -> None:
    """Display in what these jobs differ, and their curves. `text` is for a saved notebook."""
    first, *others = (job.id for job in jobs)
    display(_mime_bundle(store_of(jobs[0]), first, "comparison", text, others), raw=True)


def show_link(job: Job, port: int, path: str) -> None:
    """Display a link to a forwarded port.

    Only JupyterLab's extension knows the server's address, so the text has just the path.
    """
    address = os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "/") + path
    text = f"Port {port} of job {job.id} is at {address} on this Jupyter server."
    subject: Subject = {**_subject(store_of(job), job.id, "job"), "port": port}
    display({MIME: subject, "text/plain": text}, raw=True)
