"""Builds a job's environment and imports its frameworks, while the pod fetches its checkpoint."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading

from ..remote.programs import source_of


class HeadStart:
    """Nothing depends on it: the builder is asked again later, and then finds its work done."""

    def __init__(self, builder: list[str], request: dict[str, str]) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._is_over = False
        self._starting = threading.Lock()
        threading.Thread(target=self._run, args=(builder, request), daemon=True).start()

    def _run(self, builder: list[str], request: dict[str, str]) -> None:
        with contextlib.suppress(OSError, ValueError, IndexError):
            python = json.loads(self._call(builder, json.dumps(request)).splitlines()[-1])
            program = source_of("runner.remote.import_ahead")
            self._call([python, "-I", "-c", program, request["requirements"]], "")

    def _call(self, command: list[str], given: str) -> bytes:
        with self._starting:
            if self._is_over:
                return b""
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return self._child.communicate(given.encode())[0]

    def end(self) -> None:
        """Stop whatever it is doing."""
        with self._starting, contextlib.suppress(ProcessLookupError):
            self._is_over = True
            if self._child and self._child.returncode is None:
                os.killpg(self._child.pid, signal.SIGKILL)
