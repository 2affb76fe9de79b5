"""Makes a worker's rich output safe to put on a page that has the user's login."""

from __future__ import annotations

import base64
import html
import re
from collections.abc import Mapping
from typing import Any

import mistune
import nh3

from ..api.status.status_text import plain_text

PLAIN, HTML = "text/plain", "text/html"
PICTURES = ("image/png", "image/jpeg", "image/gif")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
# Cleaning would leave too little of these. pandas' own style sheet is scoped, and not needed.
_NEEDS_A_FRAME = re.compile(r"<(script|svg|video|audio|iframe|style(?! scoped))", re.IGNORECASE)
_STYLES = {
    "color",
    "background-color",
    "text-align",
    "vertical-align",
    "font-weight",
    "width",
    "height",
}
# A sandbox with no `allow-same-origin` has an origin of its own: no cookies, no storage, no parent.
# The policy also stops it from sending requests to this server, or to anything on this network.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' https://cdn.plot.ly "
    "https://cdn.bokeh.org https://cdn.jsdelivr.net; style-src 'unsafe-inline'; img-src data: blob:; "
    "media-src data:; font-src data:; form-action 'none'"
)
_TELLS_ITS_HEIGHT = (
    "addEventListener('message', () => new ResizeObserver(() => parent.postMessage("
    "document.documentElement.offsetHeight, '*')).observe(document.documentElement), {once: true})"
)
_TAKES_ITS_HEIGHT = (
    "window.addEventListener('message', e => e.source === this.contentWindow && "
    "typeof e.data === 'number' && (this.height = Math.min(e.data, 1000))); "
    "this.contentWindow.postMessage(0, '*')"
)


def safe_forms(forms: Mapping[str, Any]) -> dict[str, str]:
    """An output as plain text, with one picture or with HTML that can run nothing on the page."""
    given = {kind: data for kind, data in forms.items() if isinstance(data, str)}
    found = {PLAIN: plain_text(given.get(PLAIN, ""))}
    picture = next((kind for kind in PICTURES if _BASE64.fullmatch(given.get(kind, ""))), None)
    if HTML in given:
        found[HTML] = _safe_html(given[HTML])
    elif "text/markdown" in given:
        found[HTML] = _safe_html(str(mistune.html(given["text/markdown"])))
    elif "image/svg+xml" in given:  # As an image, it runs no script.
        data = base64.b64encode(given["image/svg+xml"].encode(errors="replace")).decode()
        found[HTML] = f'<img alt="A figure" src="data:image/svg+xml;base64,{data}">'
    elif picture:
        found[picture] = given[picture]
    return found


def _safe_html(text: str) -> str:
    text = text.encode(errors="replace").decode()
    if not _NEEDS_A_FRAME.search(text):
        return nh3.clean(
            text,
            tags=nh3.ALLOWED_TAGS | {"progress", "tfoot"},
            attributes={**nh3.ALLOWED_ATTRIBUTES, "*": {"style"}, "progress": {"value", "max"}},
            attribute_filter=_without_requests,
            url_schemes={"http", "https", "data"},
            filter_style_properties=_STYLES,
        )
    page = (
        f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<script>{_TELLS_ITS_HEIGHT}</script><body style="font: 13px system-ui, sans-serif">{text}'
    )
    return (
        '<iframe title="An output of the job" sandbox="allow-scripts" height="300" '
        f'style="width: 100%; border: 0; background: white" onload="{_TAKES_ITS_HEIGHT}" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def _without_requests(tag: str, attribute: str, value: str) -> str | None:
    """A picture must be in the page itself, and a link must name its host."""
    if attribute == "src":
        return value if value.startswith("data:image/") else None
    if attribute == "href":
        return value if re.match(r"https?://", value) else None
    return value
