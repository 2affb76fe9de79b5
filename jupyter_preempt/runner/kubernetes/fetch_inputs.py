"""Gets a new pod what its job needs: the bundle, the newest checkpoint, packages and data."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats.errors import PreemptError
from ...formats.inputs import short_digest
from ...formats.json_files import read_json
from ...formats.launch_events import Preparing
from ...formats.run_settings import RunSettings
from ..pod.bucket import LASTING
from ..pod.folder import PodFolder
from ..remote.programs import module_arguments, module_command
from .pod_config import READY, ROOT, RUNTIME, SECRETS, PodConfig


class FetchInterruptedError(Exception):
    """The pod has to leave, or the job was cancelled."""


class NoClientError(Exception):
    pass


class InputFetcher:
    def __init__(self, pod: PodFolder, order: PodConfig, must_stop: Callable[[], bool]) -> None:
        self._pod = pod
        self._order = order
        self._must_stop = must_stop
        self.storage_python: str | None = None

    def _tell(self, text: str) -> None:
        self._pod.note(Preparing(text=text))

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._must_stop():
            if time.monotonic() >= deadline:
                return
            time.sleep(0.05)
        raise FetchInterruptedError

    def _call(self, command: list[str], request: dict[str, Any]) -> tuple[int, str]:
        """In the guard's place, so that whatever stops a guard stops this too."""
        self._pause(0)
        with tempfile.TemporaryFile() as said:
            child = self._pod.spawn("guard", command, stdin=subprocess.PIPE, output=said)
            child.communicate(json.dumps(request).encode() + b"\n")
            self._pause(0)
            said.seek(0)
            return child.returncode, said.read().decode(errors="replace").strip()

    def from_bucket(self, do: str, url: str, patient: bool = True, **request: Any) -> Any:
        request.update(do=do, url=url, environment=read_json(Path(SECRETS))["storage"])
        pause = 1.0
        while True:
            status, said = self._call(
                module_command(self.storage_python, "runner.pod.bucket"), request
            )
            last = (said.splitlines() or ["it was cut off"])[-1]
            if not status:  # A library may print warnings after it.
                return json.loads(next(s for s in said.splitlines()[::-1] if _is_json(s)))
            if not patient:
                return None
            if last.startswith(LASTING):
                raise PreemptError(
                    f"The pod cannot use {url}: {last}. Check the address and the credentials."
                )
            self._tell(f"The pod cannot reach {url}, and tries again: {last}")
            self._pause(pause := min(2 * pause, 60))

    def _interpreter(self, packages: dict[str, str], what: str) -> str:
        """The image's own, if that has the packages. On a claim, later pods find it built."""
        self._tell(f"Preparing {what}.")
        root = f"{ROOT}/environments/{short_digest(self._order.image)}"
        builder = module_arguments(RUNTIME, "environments.builder")
        command = [sys.executable, "-I", *builder, root]
        status, said = self._call(command, {**packages, "reuse": "yes"})
        if status:
            raise PreemptError(
                f"Cannot prepare {what} in the pod:\n{said[-1200:]}\nList the packages in a file "
                "for --requirements, or name an image that has them with --image."
            )
        return str(json.loads(said.splitlines()[-1]))

    def job_folder(self) -> int | None:
        """Returns the pod's number in the bucket, or None if a later launch has begun there."""
        order = self._order
        if order.storage_packages:
            self.storage_python = self._interpreter(order.storage_packages, "the storage's client")
        if order.storage:
            self._tell(f"Restoring the job from {order.storage}.")
            place: dict[str, Any] = {"folder": str(order.folder), "parcel": order.parcel}
            return self.from_bucket(
                "restore", order.storage, launch=order.number, tag=order.tag, **place
            )
        if not order.on_claim:
            self._tell("Waiting for the job to be sent to its pod.")
            self._wait_for_client()
        elif not (order.folder / "bundle/job.py").exists():
            raise PreemptError(
                f"The job's folder, {order.folder}, is not on the volume any more. Put it back and "
                "resume the job, or submit it anew."
            )
        return 0

    def _wait_for_client(self) -> None:
        began = time.time()
        while not (self._order.folder / READY).exists():
            heard = self._pod.heard.stat().st_mtime if self._pod.heard.exists() else began
            if time.time() - heard > self._order.linger:
                raise NoClientError
            self._pause(0.1)

    def the_rest(self) -> str:
        """Writes the run's settings. Returns the interpreter."""
        order, python = self._order, sys.executable
        settings = RunSettings(**order.settings)
        if order.packages:
            python = self._interpreter(order.packages, "the job's environment")
        inputs = dict(settings.inputs)
        for name, url in order.downloads.items():
            self._tell(f"Fetching {url}.")
            if name not in inputs:
                inputs[name] = self.from_bucket("bring", url, root=ROOT)
                continue
            command = module_command(None, "runner.remote.transfer_server")
            status, said = self._call(command, {"do": "download", "url": url, "path": inputs[name]})
            if status:
                raise PreemptError(f"Cannot fetch --data {url}: {said}. Check the address.")
        built, folder = python != sys.executable, os.path.dirname(python)
        settings = dataclasses.replace(settings, inputs=inputs, isolated=built, bin=folder)
        settings.write(self._pod.layout.settings)
        return python


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
