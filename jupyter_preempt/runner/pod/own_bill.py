"""Ends the bill of the RunPod pod that this runs on, with the key that RunPod gives the pod.

A pod's start command holds this file's text and runs it as a program, so it imports nothing of ours.
RunPod does not say which of its interfaces accept that key, so each is tried in turn.
"""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

_FAILURES = (OSError, KeyError, ValueError, http.client.HTTPException, subprocess.SubprocessError)
_NOT_VALID_NOW = 409


class OwnPod:
    """This pod. `variables` are the container's, which a session that sshd starts does not have."""

    def __init__(self, api: str, variables: Mapping[str, str]) -> None:
        self._api = api
        self._variables = variables

    def end(self, may_delete: bool) -> list[str]:
        """Terminate or stop the pod. Returns what went wrong, if no way has worked."""
        failures = []
        for action in ("terminate", "stop") if may_delete else ("stop",):
            if not (failures := self._try_each_way(action)):
                break
        return failures

    def prove(self) -> list[str]:
        """Find out, with no effect on the pod, whether it may end itself. Returns why it may not."""
        return self._try_each_way(None)

    def _try_each_way(self, action: str | None) -> list[str]:
        ways: dict[str, Callable[[str, str | None], None]] = {
            "REST": self._by_rest,
            "runpodctl": self._by_runpodctl,
            "GraphQL": self._by_graphql,
        }
        failures = []
        for name, way in ways.items():
            try:
                way(self._variables["RUNPOD_POD_ID"], action)
            except _FAILURES as error:
                failures.append(f"{name}: {error}")
            else:
                return []
        return failures

    def _post(self, path: str, body: Any) -> bytes:
        headers = {
            "Authorization": f"Bearer {self._variables['RUNPOD_API_KEY']}",
            "Content-Type": "application/json",
            "User-Agent": "jupyter-preempt",
        }
        request = urllib.request.Request(self._api + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=20) as reply:
            return bytes(reply.read())

    def _by_rest(self, pod: str, action: str | None) -> None:
        try:
            self._post(f"/v2/pods/{pod}/action", {"action": action or "start"})
        except urllib.error.HTTPError as error:
            # A key with the right is told that a running pod cannot be started.
            if action or error.code != _NOT_VALID_NOW:
                raise

    def _by_runpodctl(self, pod: str, action: str | None) -> None:
        verb = {"terminate": "delete", "stop": "stop", None: "get"}[action]
        command = ["runpodctl", "pod", verb, pod]
        subprocess.run(command, env=self._variables, capture_output=True, timeout=20, check=True)

    def _by_graphql(self, pod: str, action: str | None) -> None:
        query = {
            "terminate": "mutation { podTerminate(input: {podId: %s}) }",
            "stop": "mutation { podStop(input: {podId: %s}) { id } }",
            None: "query { pod(input: {podId: %s}) { id } }",
        }[action]
        answer = json.loads(self._post("/graphql", {"query": query % json.dumps(pod)}))
        if answer.get("errors") or not (action or answer["data"]["pod"]):
            raise ValueError(str(answer)[:200])


if __name__ == "__main__":
    address, volume, kind_of_volume = sys.argv[1:]
    is_empty = not set(os.listdir(volume)) - {"lost+found"}
    OwnPod(address, os.environ).end(may_delete=is_empty or kind_of_volume == "network")
