"""Puts a job's status into words, for the terminal and for saved notebooks."""

from __future__ import annotations

import re
import sys
import time

from ...formats.exits import CRASHED, EVICTED
from ...model.status import CostSummary, JobStatus, Usage
from ...model.units import format_duration, format_size

_CONTROL = re.compile(
    r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_HARMLESS = bytes([*b"\t\n\r", *range(0x20, 0x7F)])


def plain_text(text: str) -> str:
    """Remove the control codes from text, so that a worker's output cannot steer a terminal."""
    encoded = text.encode(errors="replace")
    # Most of a log has none, and this finds that out many times as fast as the pattern.
    has_more = encoded.translate(None, _HARMLESS)
    return _CONTROL.sub("", encoded.decode()) if has_more else encoded.decode()


def tell(text: str) -> None:
    """Print a note for the user on standard error."""
    print(f"Note: {plain_text(text)}", file=sys.stderr, flush=True)


def queue_text(status: JobStatus) -> str:
    """Say what the scheduler reports: the job's id, its place in line, and its time left."""
    if not (queue := status["queue"]):
        return ""
    parts = [f"{status['backend'].title()} job {queue['id']}"]
    if queue["position"]:
        parts.append(f"number {queue['position']} in line")
    if queue["expected_start"] and (wait := queue["expected_start"] - time.time()) > 0:
        parts.append(f"expected to start in {format_duration(wait)}")
    if queue["time_left"] is not None:
        parts.append(f"{format_duration(queue['time_left'])} left in this attempt")
    return ", ".join(parts)


def sync_text(status: JobStatus) -> str:
    """Say what is not safe yet: a newer checkpoint, bytes on their way, and the work at risk."""
    sync = status["sync"]
    latest = status["checkpoint"]["latest"]
    parts = []
    if latest and status["checkpoint"]["is_ahead"]:
        parts.append(f"latest: step {latest['step']}")
    if sync["bytes_in_flight"]:
        rate = f" at {format_size(sync['rate'])}/s" if sync["rate"] else ""
        parts.append(f"{format_size(sync['bytes_in_flight'])} in flight{rate}")
    if risk := sync["at_risk"]:
        unit = "step" if risk["steps"] == 1 else "steps"
        parts.append(f"at risk: {risk['steps']} {unit}, {format_duration(risk['seconds'])}")
    return " · ".join(parts)


def cost_text(cost: CostSummary) -> str:
    """List the sums of a cost that are known, in dollars."""
    saved = cost["saved"]
    sums = [
        (cost["spent"], "spent"),
        (cost["projected"], "projected"),
        (cost["lost"], "lost to evictions"),
        (saved, "saved against on-demand" if (saved or 0) >= 0 else "more than on-demand"),
    ]
    return ", ".join(
        f"${abs(dollars):.2f} {words}" for dollars, words in sums if dollars is not None
    )


def _usage_text(usage: Usage) -> str:
    parts = [f"{format_size(usage['memory'] or 0)} of memory"]
    parts += [f"{usage['cpus']:.1f} cores"] if usage["cpus"] is not None else []
    parts += [f"{format_size(usage['gpu_memory'])} on the GPU"] if usage["gpu_memory"] else []
    return ", ".join(parts)


def progress_text(status: JobStatus) -> str:
    """The job's step, as in "120/500"."""
    step, total = status["progress"]["step"], status["progress"]["total"]
    return f"{step}/{total}" if total else str(step)


def evictions(status: JobStatus) -> int:
    """Count the job's attempts that ended by eviction."""
    return sum(attempt["reason"] == EVICTED for attempt in status["attempts"])


def crashes(status: JobStatus) -> int:
    """Count the job's attempts whose process has died by itself."""
    return sum(attempt["reason"] == CRASHED for attempt in status["attempts"])


def failure_lines(status: JobStatus) -> list[str]:
    """A job's message. If its code has raised, the user's own line comes first, and the way on last."""
    if not (failure := status["failure"]):
        return status["message"].splitlines()
    lines = [f"> {failure['line']}", *status["message"].splitlines()]
    if safe := status["checkpoint"]["safe"]:
        lines.append(
            f"To go on from step {safe['step']} with the mended code, submit it with --from "
            f"{status['id']}."
        )
    return lines


def checkpoint_text(status: JobStatus) -> str:
    """The step and size of the job's safe checkpoint."""
    safe = status["checkpoint"]["safe"]
    return f"step {safe['step']} ({format_size(safe['bytes'])})" if safe else "none yet"


def headline(status: JobStatus) -> str:
    """One line with the job's name, id, profile, state and step."""
    text = f"Job {status['name']} ({status['id']}) on {status['profile']}: {status['state']}"
    return plain_text(
        text + (f", step {progress_text(status)}" if status["progress"]["step"] else "")
    )


def _details(status: JobStatus) -> dict[str, str]:
    """The labelled lines of `preempt show`. Those with nothing to say are empty."""
    usage = status["usage"]
    stale_since = status["stale_since"]
    return {
        "last heard": f"{format_duration(time.time() - stale_since)} ago" if stale_since else "",
        "queue": queue_text(status),
        "safe checkpoint": checkpoint_text(status),
        "sync": sync_text(status),
        "cost": cost_text(status["cost"]) if status["cost"] else "",
        "peak use": _usage_text(usage) if usage["memory"] else "",
        "next time": " ".join(f"--{name} {value}" for name, value in usage["suggested"].items()),
        "falls back to": ", ".join(status["fallbacks"]),
        "folder": status["dir"],
    }


def as_text(status: JobStatus) -> str:
    """The whole status, as `preempt show` prints it."""
    lines = [headline(status), *failure_lines(status)]
    lines += [f"{status['protection']}."] if status["protection"] else []
    lines += [f"  {label:<16} {text}" for label, text in _details(status).items() if text]
    verdicts = {resume["attempt"]: resume["text"] for resume in status["resumes"]}
    for attempt in status["attempts"]:
        first, last = attempt["first_step"], attempt["last_step"]
        steps = "" if first is None else f", steps {first} to {last}"
        lines.append(
            f"  attempt {attempt['number']:<8} {attempt['reason'] or 'under way'} on "
            f"{attempt['host']}, {format_duration(attempt['seconds'])}{steps}"
        )
        if verdict := verdicts.get(attempt["number"]):
            lines.append(f"  {'':<16} {verdict}")
    for steer in status["steered"]:
        head, *more = steer["code"].splitlines() or [""]
        lines.append(f"  {'exec':<16} after step {steer['step']}: {head}{' ...' if more else ''}")
    if any(not finding["past"] for finding in status["why"]):
        lines.append(f"`preempt why {status['id']}` has the evidence and the fix.")
    lines += [f"Note: {text}" for text in status["notes"]]
    lines += [f"Warning: {text}" for text in (*status["warnings"], status["unprotected"]) if text]
    return plain_text("\n".join(lines))
