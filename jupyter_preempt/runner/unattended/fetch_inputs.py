"""Gets a new pod what its job needs: the bundle, the newest checkpoint, packages and data."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...formats.errors import PreemptError
from ...formats.inputs import short_digest
from ...formats.json_files import read_json
from ...formats.launch_events import Preparing
from ...formats.run_settings import RunSettings
from ..pod.bucket import PERMANENT_ERRORS
from ..pod.folder import PodFolder, Role
from ..remote.programs import THIS_RUNTIME, module_arguments, module_command
from .head_start import HeadStart
from .pod_config import READY, PodConfig

_PAUSES = (2, 10, 30, 60, 120, 300)  # Seconds between the tries of an installation.


class FetchInterruptedError(Exception):
    """The pod has to leave, or the job was cancelled."""


class NoClientError(Exception):
    """The pod has waited in vain for the client to send it the job."""


class InputFetcher:
    """Fetches and builds what the job needs, in steps that a notice or a cancel can interrupt."""

    def __init__(self, pod: PodFolder, config: PodConfig, must_stop: Callable[[], bool]) -> None:
        self._pod = pod
        self._config = config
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
        """Run a command in the attempt's role, so that whatever stops an attempt stops it too."""
        self._pause(0)
        with tempfile.TemporaryFile() as said:
            child = self._pod.spawn(Role.ATTEMPT, command, stdin=subprocess.PIPE, output=said)
            child.communicate(json.dumps(request).encode() + b"\n")
            self._pause(0)
            said.seek(0)
            return child.returncode, said.read().decode(errors="replace").strip()

    def from_bucket(self, do: str, url: str, patient: bool = True, **request: Any) -> Any:
        request.update(do=do, url=url, environment=read_json(Path(self._config.secrets))["storage"])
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
            if last.startswith(PERMANENT_ERRORS):
                raise PreemptError(
                    f"The pod cannot use {url}: {last}. Check the address and the credentials."
                )
            self._tell(f"The pod cannot reach {url}, and tries again: {last}")
            self._pause(pause := min(2 * pause, 60))

    def _builder(self) -> list[str]:
        root = f"{self._config.root}/environments/{short_digest(self._config.image)}"
        return [sys.executable, "-I", *module_arguments(THIS_RUNTIME, "environments.builder"), root]

    @contextlib.contextmanager
    def building_meanwhile(self) -> Iterator[None]:
        """Build the job's environment while the rest is fetched."""
        with contextlib.ExitStack() as stack:
            if packages := self._config.packages:
                stack.callback(HeadStart(self._builder(), {**packages, "reuse": "yes"}).end)
            yield

    def _interpreter(
        self, packages: dict[str, str], what: str, is_for_the_bucket: bool = False
    ) -> str:
        """The image's own, if that has the packages. On a claim, later pods find it built."""
        self._tell(f"Preparing {what}.")
        # What has been installed before can be again. Until the bucket is read, that is not known.
        may_have_worked = is_for_the_bucket or self._pod.layout.attempt_numbers()
        for pause in (*(_PAUSES if may_have_worked else ()), None):
            status, said = self._call(self._builder(), {**packages, "reuse": "yes"})
            if not status or pause is None:
                break
            self._tell(f"Preparing {what} has failed, and is tried again: {said[-300:]}")
            self._pause(pause)
        if status:
            raise PreemptError(
                f"Cannot prepare {what} in the pod:\n{said[-1200:]}\nList the packages in a file "
                "for --requirements, or name an image that has them with --image."
            )
        return str(json.loads(said.splitlines()[-1]))

    def job_folder(self) -> int | None:
        """Get the job's folder: from the bucket, the claim or the client.

        Returns the pod's number in the bucket (0 with none), or None if a later launch has begun.
        """
        config = self._config
        if config.storage_packages:
            self.storage_python = self._interpreter(
                config.storage_packages, "the storage's client", is_for_the_bucket=True
            )
        if config.storage:
            self._tell(f"Restoring the job from {config.storage}.")
            place: dict[str, Any] = {"folder": str(config.folder), "parcel": config.parcel}
            return self.from_bucket(
                "restore", config.storage, launch=config.number, tag=config.tag, **place
            )
        if not config.on_claim:
            self._tell("Waiting for the job to be sent to its pod.")
            self._wait_for_client()
        elif not (config.folder / "bundle/job.py").exists():
            raise PreemptError(
                f"The job's folder, {config.folder}, is not on the volume any more. Put it back and "
                "resume the job, or submit it anew."
            )
        return 0

    def _wait_for_client(self) -> None:
        began = time.time()
        while not (self._config.folder / READY).exists():
            heard = self._pod.heard.stat().st_mtime if self._pod.heard.exists() else began
            if time.time() - heard > self._config.linger:
                raise NoClientError
            self._pause(0.1)

    def packages_and_data(self) -> str:
        """Fetch the data, build the environment and write `run.json`. Returns the interpreter."""
        config, python = self._config, sys.executable
        settings = RunSettings(**config.settings)
        inputs = dict(settings.inputs)
        for name, url in config.downloads.items():
            self._tell(f"Fetching {url}.")
            if name not in inputs:
                inputs[name] = self.from_bucket("bring", url, root=config.root)
                continue
            command = module_command(None, "runner.remote.transfer_server")
            status, said = self._call(command, {"do": "download", "url": url, "path": inputs[name]})
            if status:
                raise PreemptError(f"Cannot fetch --data {url}: {said}. Check the address.")
        if config.packages:
            python = self._interpreter(config.packages, "the job's environment")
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
