"""Asks a value how it wants to be shown, by IPython's protocol, and makes text of the answer."""

from __future__ import annotations

import base64
import contextlib
import re
from html.parser import HTMLParser
from typing import Any

PLAIN, HTML, PNG = "text/plain", "text/html", "image/png"
_METHODS = {
    HTML: "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    PNG: "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_KINDS = (PLAIN, *_METHODS, "image/gif")
_BREAKS = {"br", "p", "div", "tr", "li", "table", "pre", "h1", "h2", "h3", "h4"}


def of(value: Any) -> dict[str, str]:
    """A value's forms by their MIME types. Pictures are in base64. There is always plain text."""
    forms = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = dict(forms) if isinstance(forms, dict) else {}
    for kind, method in _METHODS.items():
        if kind not in forms:
            forms[kind] = _ask(value, method)
    if type(value).__module__.startswith("IPython"):  # Its `repr` names only its class.
        data = getattr(value, "data", None)
        forms[PLAIN] = data if isinstance(data, str) and not forms[HTML] else None
    elif PLAIN not in forms:
        forms[PLAIN] = repr(value)
    return checked(forms)


def checked(forms: dict[str, Any]) -> dict[str, str]:
    """Keep the forms that can be shown, and add plain text if there is none."""
    found = {}
    for kind in _KINDS:
        data = forms.get(kind)
        if isinstance(data, (bytes, str)):
            found[kind] = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    if PLAIN not in found:
        found[PLAIN] = _text_in(found[HTML]) if HTML in found else "[A picture]" if found else ""
    return found


def _ask(value: Any, method: str, **options: Any) -> Any:
    """As in IPython, a method that raises only leaves its form out. It may add metadata."""
    with contextlib.suppress(Exception):
        if hasattr(type(value), method):
            answer = getattr(value, method)(**options)
            return answer[0] if isinstance(answer, tuple) else answer
    return None


class _TextOfHtml(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self.parts.append("\n" if tag in _BREAKS else "\t" if tag in ("td", "th") else "")

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:  # Inside a script or a style.
            self.parts.append(re.sub(r"\s+", " ", data))


def _text_in(html: str) -> str:
    parser = _TextOfHtml()
    parser.feed(html)
    parser.close()
    lines = (re.sub(r" *\t *", "  ", line).strip() for line in "".join(parser.parts).split("\n"))
    return "\n".join(filter(None, lines))
