"""Sends a cell from `preempt exec` through the job's bucket. `runner.skypilot.cell_relay` takes it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import uuid
from collections.abc import Generator

from ...formats import bucket_mail as mail
from ...formats.bucket_mail import SentCell
from ...formats.errors import PreemptError
from ...model.records import JobRecord
from ..base import Client


def send(
    job: JobRecord, client: Client, attempt: int, request: bytes
) -> Generator[bytes, None, None]:
    """See `Backend.send_cell`. The bucket has room for one cell at a time."""
    storage, url = client.storage(), str(job.worker.storage)
    cell = SentCell(uuid.uuid4().hex, attempt, request.decode())
    try:
        for count in itertools.count():
            text = mail.as_text(dataclasses.replace(cell, count=count))
            answer = mail.reply_to(cell.name)
            reply = storage.ask("exchange", url, name=mail.CELL, text=text, answer=answer)
            if reply is not None:
                yield reply.encode()
                return
            yield b""
    finally:
        with contextlib.suppress(PreemptError):  # The machine drops a cell that is not renewed.
            withdrawn = mail.as_text(dataclasses.replace(cell, request=""))
            storage.ask("put_text", url, name=mail.CELL, text=withdrawn)
