"""Records the calls on an object that hides its state, so that a resume can make them again."""

from __future__ import annotations

import io
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from ....formats.folder_plan import WRITERS
from ...checkpointing import attempt
from ...state.registry import UnsaveableError, stored

_CHUNK = 4 << 20


@stored("calls.log")
class CallLog:
    """The newest records are in memory. Older ones are in files that never change once written."""

    def __init__(self) -> None:
        self._folder = ""
        self._chunks = 0
        self._recent = bytearray()
        self._flaw = ""

    def __getstate__(self) -> dict[str, Any]:
        if self._flaw:
            raise UnsaveableError(self._flaw)
        return {**vars(self), "_recent": bytes(self._recent)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recent=bytearray(state["_recent"]))

    def __bool__(self) -> bool:
        return bool(self._chunks or self._recent or self._flaw)

    @property
    def is_spoiled(self) -> bool:
        """Whether some call is missing from it."""
        return bool(self._flaw)

    def add(self, *record: Any) -> None:
        """Record some values, as they are now."""
        if self._flaw:
            return
        try:
            self._recent += pickle.dumps(record, 4)
            if len(self._recent) >= _CHUNK:
                self._write_chunk()
        except Exception as error:  # The call itself is not to fail, whatever its arguments are.
            self.spoil(f"holds a writer whose calls could not be recorded ({error})")

    def _write_chunk(self) -> None:
        job = attempt.of_this_process()
        if job is None:
            self.spoil("holds a writer that another process has used")
            return
        self._folder = self._folder or str(job.workdir.root / WRITERS / uuid.uuid4().hex)
        os.makedirs(self._folder, exist_ok=True)
        with open(os.path.join(self._folder, str(self._chunks)), "wb") as file:
            file.write(self._recent)
        self._chunks += 1
        self._recent = bytearray()

    def spoil(self, reason: str) -> None:
        """Note that the calls cannot be made again. `reason` completes "it ..."."""
        self._flaw = reason
        self._recent = bytearray()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for number in range(self._chunks):
            with open(os.path.join(self._folder, str(number)), "rb") as file:
                yield from _records(file.read())
        yield from _records(bytes(self._recent))

    def clear(self) -> None:
        """Forget the calls, and delete their files."""
        if self._folder and attempt.of_this_process():
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder, self._chunks, self._recent, self._flaw = "", 0, bytearray(), ""


def _records(data: bytes) -> Iterator[tuple[Any, ...]]:
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        yield pickle.load(stream)
