"""Tells a profile's webhook that a job has ended."""

from __future__ import annotations

import html
import time
from collections import Counter
from typing import Any

from ..model import records
from ..model.records import Announcement, JobRecord, changed
from ..store.jobs import Store

_TRIES = 8
_FIRST_PAUSE = 2.0  # It doubles.


def announce(store: Store, job: JobRecord) -> None:
    """Call an ended job's webhook, if a try is due.

    A crash may repeat the call, but never lose it.
    """
    due = job.announcement
    url = store.private_or_none(job.id).webhook
    if not due or time.time() < due.not_before:
        return
    content = _content(store, job)
    trouble = _post(url, content) if url and content else None
    with store.holding(job.id) as current:
        if current.active or current.announcement != due:  # It has been resumed meanwhile.
            return
        if trouble and due.tries + 1 < _TRIES:
            later = time.time() + _FIRST_PAUSE * 2**due.tries
            store.write(
                changed(current, announcement=Announcement(tries=due.tries + 1, not_before=later))
            )
        else:
            notes = [f"The webhook was not told of the job's end: {trouble}."] if trouble else []
            store.write(changed(current, announcement=None, notes=[*current.notes, *notes]))


def _content(store: Store, job: JobRecord) -> dict[str, Any] | None:
    """The JSON to post.

    A sweep posts for each member that failed or stopped, and once at its end.
    """
    lines = []
    content = {"job": job.model_dump(include={"id", "name", "state", "message", "profile"})}
    if not job.sweep or job.state in (records.FAILED, records.STOPPED):
        lines.append(
            f"Job {job.name} ({job.id}) on {job.profile}: {job.state}. {job.message[:1000]}"
        )
    members = store.members(job.sweep.id) if job.sweep else []
    others = [member for member in members if member.id != job.id]
    # Of members that end together, only the one with the highest id reports the sweep.
    if job.sweep and not any(m.active or (m.announcement and m.id > job.id) for m in others):
        states = Counter(member.state for member in members)
        content["sweep"] = {"id": job.sweep.id, "name": job.sweep.name, "states": dict(states)}
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        lines.append(f"Sweep {job.sweep.name} ({job.sweep.id}) has ended: {counts}.")
    # Slack and its likes read <...> as a link or a mention.
    return (
        {"text": html.escape("\n".join(lines).strip(), quote=False), **content} if lines else None
    )


def _post(url: str, content: dict[str, Any]) -> str | None:
    """Post to the webhook. Returns what went wrong, in words that do not reveal its address."""
    import httpx

    try:
        reply = httpx.post(url, json=content, timeout=10)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        return f"it cannot be reached ({type(error).__name__})"
    return None if reply.is_success else f"it answers with status {reply.status_code}"
