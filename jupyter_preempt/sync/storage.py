"""Calls on a bucket. Each call is a process, which has the job's credentials and nobody else's."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ..runner.pod.bucket import PERMANENT_ERRORS
from ..runner.remote.programs import THIS_RUNTIME, module_arguments
from ..transport import NoAnswerError, RefusedError, Transport


def modules_for(url: str) -> list[str]:
    """The modules that are needed to reach this URL. Raises if they are not installed."""
    try:
        import fsspec

        return [
            "fsspec",
            fsspec.get_filesystem_class(url.partition("://")[0]).__module__.partition(".")[0],
        ]
    except (ImportError, ValueError) as error:
        raise RefusedError(
            f"Cannot use {url}: {error}. For S3, install jupyter-preempt[s3]. There are the "
            "extras `gcs` and `azure` too. For other storage, install fsspec and its package."
        ) from None


class Storage:
    """Runs `runner.pod.bucket`: by default here, or on a pod with its interpreter and runner."""

    def __init__(
        self,
        transport: Transport,
        variables: Mapping[str, str] | None = None,
        python: str = sys.executable,
        runtime: str = THIS_RUNTIME,
    ) -> None:
        self._transport = transport
        self._environment = dict(variables or {})
        self._script = (
            f"exec {shlex.join([python, *module_arguments(runtime, 'runner.pod.bucket')])}"
        )

    def use(self, variables: Mapping[str, str]) -> None:
        """Make later calls with these variables."""
        self._environment = dict(variables)

    def ask(self, do: str, url: str, **request: Any) -> Any:
        """Call the function `do` of `runner.pod.bucket`, and return its result."""
        request.update(do=do, url=url, environment=self._environment)
        done = self._transport.run(self._script, [json.dumps(request).encode()], silence=None)
        if done.status:
            said = (done.err.splitlines() or ["it was cut off"])[-1]
            raise (RefusedError if said.startswith(PERMANENT_ERRORS) else NoAnswerError)(
                f"Cannot use {url} from {self._transport.name}: {said}. Check the address, and the "
                "credentials in the environment."
            )
        return json.loads(done.out)
