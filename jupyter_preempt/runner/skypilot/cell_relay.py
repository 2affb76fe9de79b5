"""Passes a cell from `preempt exec` on from the bucket to the attempt, and its reply back."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time

from ...formats import bucket_mail as mail
from ...formats.bucket_mail import SentCell
from ..pod.bucket import Bucket
from ..pod.folder import PodFolder
from ..remote.programs import source_of

_ABANDONED_AFTER = 30.0  # The client writes its cell again every few seconds.


class CellRelay:
    """Runs `send_exec` for the cell in the bucket, once, and for as long as its client waits."""

    def __init__(self, pod: PodFolder, bucket: Bucket) -> None:
        self._pod, self._bucket = pod, bucket
        self._output = pod.path / "cell-reply"
        self._cell: SentCell | None = None
        self._heard = 0.0
        self._sender: subprocess.Popen[bytes] | None = None

    def look(self, first_attempt: int) -> None:
        """Call about once a second. `first_attempt` is the first that has run on this machine."""
        # To a key that may not list the whole bucket, S3 may show a missing file as forbidden.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            cell = SentCell(**mail.fields_of(SentCell, self._bucket.get(mail.CELL).decode()))
            if cell != self._cell:
                self._heard = time.monotonic()
            if not self._cell or cell.name != self._cell.name or not cell.request:
                self._withdraw()
                if cell.request and cell.attempt >= first_attempt:
                    self._send(cell)
            self._cell = cell
        if self._sender and self._cell and self._sender.poll() is not None:
            self._bucket.put(mail.reply_to(self._cell.name), self._output.read_bytes().strip())
            self._sender = None
        elif time.monotonic() - self._heard > _ABANDONED_AFTER:
            self._withdraw()

    def _send(self, cell: SentCell) -> None:
        if (sent := self._pod.path / f"cell-{cell.name}").exists():  # By an earlier mailbox.
            return
        sent.write_text(cell.request)
        folder = self._pod.layout.exec_requests(cell.attempt)
        command = [sys.executable, "-I", "-c", source_of("runner.remote.send_exec"), str(folder)]
        with open(sent, "rb") as request, open(self._output, "wb") as output:
            self._sender = subprocess.Popen(command, stdin=request, stdout=output)

    def _withdraw(self) -> None:
        if self._sender:
            self._sender.terminate()
            self._sender.wait()
            self._sender = None
