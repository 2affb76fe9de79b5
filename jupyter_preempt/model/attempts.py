"""What the runner's events say about an attempt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Attempt:
    number: int
    launch: str | None = None
    host: str | None = None
    pid: int | None = None
    started: float | None = None
    last_seen: float | None = None
    is_command: bool = False
    resumed_at: int | None = None  # The step at which the job's own code began to run.
    logged_before: int = 0
    step: int | None = None
    total: int | None = None
    saving: tuple[int, int] | None = None  # The step and size of a checkpoint being written.
    saved_step: int | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    exit: str | None = None  # None while it runs, and if it was killed along with its guard.
    code: int | None = None

    @property
    def running(self) -> bool:
        return self.resumed_at is not None or self.is_command

    @property
    def seconds(self) -> float:
        return self.last_seen - self.started if self.last_seen and self.started else 0.0

    def apply(self, event: dict[str, Any]) -> None:
        """Events come from the worker, so a field of the wrong type counts as absent."""

        def get(name: str, kind: type) -> Any:
            return event.get(name) if type(event.get(name)) is kind else None

        self.last_seen = event["time"]
        match event.get("event"):
            case "start":
                self.started = event["time"]
                self.launch, self.host, self.pid = (
                    get("launch", str),
                    get("host", str),
                    get("pid", int),
                )
            case "process":
                self.is_command = bool(event.get("command"))
            case "running":
                self.resumed_at = self.step = get("step", int)
                self.logged_before = get("logged", int) or 0
            case "progress":
                self.step, self.total = get("step", int), get("total", int) or self.total
            case "saving":
                self.saving = get("step", int) or 0, get("bytes", int) or 0
            case "checkpoint":
                self.saving, self.saved_step = None, get("step", int)
            case "unsaved":
                self.saving = None
            case "warning" if get("text", str):
                self.warnings.append(event["text"])
            case "error":
                place = get("place", str)
                self.error = (get("message", str) or "") + (f" ({place})" if place else "")
            case "exit":
                self.exit, self.code, self.saving = get("reason", str), get("code", int), None
