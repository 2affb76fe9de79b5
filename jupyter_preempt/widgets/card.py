"""The live card under a submitted cell."""

from __future__ import annotations

import html
import threading
import time
from typing import Any

import ipywidgets

from ..api import Job, status
from ..model import records
from ..runner.formats import PreemptError

_LOG_LINES = 6
_COLOURS = {
    records.RUNNING: "#1976d2",
    records.SUCCEEDED: "#2e7d32",
    records.FAILED: "#c62828",
    records.RECOVERING: "#b45309",
    records.STOPPED: "#b45309",
}
_DIM = "color:var(--jp-ui-font-color2,#666)"
_SHADE = "background:var(--jp-layout-color2,#eee)"


def _text(value: object) -> str:
    # JupyterLab typesets what stands between two dollar signs of one text node.
    return html.escape(status.plain_text(str(value))).replace("$", "<span>$</span>")


def render(now: dict[str, Any], log: list[str]) -> str:
    colour = _COLOURS.get(now["state"], "#6b7280")
    step, total = now["progress"]["step"], now["progress"]["total"]
    share = 1.0 if now["state"] == records.SUCCEEDED else step / total if total else 0.0
    count = status.evictions(now)
    facts = [f"step {status.progress_text(now)}", f"safe checkpoint: {status.checkpoint_text(now)}"]
    facts += [f"{count} eviction{'s' * (count != 1)}"] * bool(count)
    facts += filter(None, [status.queue_text(now)])
    messages = [now["message"], *now["warnings"][-3:]]
    if now["state"] == records.SUCCEEDED:
        messages.append(f"Fetch the results with: %preempt pull {now['id']}")
    return "".join(
        [
            '<div class="preempt-card tex2jax_ignore mathjax_ignore" '
            'style="border:1px solid var(--jp-border-color2,#ddd);'
            f"border-left:4px solid {colour};border-radius:4px;padding:8px 12px;max-width:760px;"
            'line-height:1.5;color:var(--jp-ui-font-color1,#222)">',
            f"<b>{_text(now['name'])}</b> "
            f'<span role="status" style="background:{colour};color:#fff;'
            f'border-radius:9px;padding:1px 8px;margin:0 6px">{_text(now["state"])}</span>',
            f'<span style="{_DIM}">{_text(now["id"])} on {_text(now["profile"])}</span>',
            f'<div role="progressbar" aria-valuenow="{share * 100:.0f}" style="{_SHADE};height:6px;'
            f'border-radius:3px;margin:8px 0 4px"><div style="background:{colour};height:6px;'
            f'border-radius:3px;width:{share:.1%}"></div></div>',
            f'<div style="{_DIM}">{_text(" · ".join(facts))}</div>',
            f'<div style="{_DIM}">{_text(status.sync_text(now))}</div>',
            *(
                f'<div style="white-space:pre-wrap;margin-top:4px">{_text(m)}</div>'
                for m in messages
                if m
            ),
            f'<pre style="{_SHADE};margin:6px 0 0;padding:6px 8px;border-radius:3px;line-height:1.35;'
            f'font-size:12px;white-space:pre;overflow-x:auto">{_text(chr(10).join(log))}</pre>'
            * bool(log),
            "</div>",
        ]
    )


class _Cards:
    """One widget for each job, and one thread that keeps them all up to date."""

    def __init__(self) -> None:
        self._cards: dict[Job, tuple[ipywidgets.HTML, object]] = {}
        self._thread: threading.Thread | None = None

    def card(self, job: Job) -> ipywidgets.HTML:
        widget = self._cards[job][0] if job in self._cards else ipywidgets.HTML()
        self._cards[job] = widget, None
        self._refresh(job)
        if self._thread is None:
            self._thread = threading.Thread(target=self._follow, name="preempt cards", daemon=True)
            self._thread.start()
        return widget

    def _refresh(self, job: Job) -> None:
        widget, shown = self._cards[job]
        try:
            record = job._record()
            if record.active or record != shown:  # One that has ended may be resumed.
                widget.value = render(job._status(), job._last_lines(_LOG_LINES))
                self._cards[job] = widget, record
        except PreemptError as error:
            widget.value = _text(error)
            del self._cards[job]
        except OSError:  # A network file system that is away for a moment.
            return

    def _follow(self) -> None:
        while True:
            time.sleep(1)
            for job in list(self._cards):
                self._refresh(job)


_CARDS = _Cards()


def mime_bundle(job: Job) -> dict[str, Any]:
    """The widget, and the text that is shown where widgets are not."""
    bundle: dict[str, Any] = _CARDS.card(job)._repr_mimebundle_()
    return {**bundle, "text/plain": repr(job)}
