"""Makes one cell out of a saved notebook."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..formats.errors import PreemptError
from ..runner.cell import shell
from .kernel.translate import capture_calls

# In a job, the cells under these magics simply run in their turn. A backslash continues the line.
_TRANSPARENT = re.compile(r"\s*%%(preempt_submit|preempt_setup|time|capture)\b((?:.*\\\n)*.*)")
_OF_OURS = re.compile(
    r"^([ \t]*)(?:%preempt|%(?:re)?load_ext +jupyter_preempt)\b(?:.*\\\n)*.*", re.MULTILINE
)
# In a cell of one line, IPython takes a magic with no percent sign.
_BARE_MAGIC = re.compile(
    rf"\s*({'|'.join([*shell.SUPPORTED, *shell.IGNORED, 'preempt'])})"
    r"(?: +(?![\s=(\[,]|[-+*/|&]=).*)?\s*"
)


class NotebookCode(NamedTuple):
    """A notebook's code as one cell, and what the user should know of that."""

    text: str
    notes: list[str]


def notebook_as_cell(path: Path) -> NotebookCode:
    """Join a notebook's code cells into one. Line numbers in errors count through all of them."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except OSError as error:
        raise PreemptError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise PreemptError(f"{path} is not a notebook that Jupyter has saved (format 4).") from None
    parts: list[str] = []
    notes: list[str] = []
    for number, text in enumerate(texts, 1):
        if parts:  # In Jupyter, a figure ends with its cell.
            parts.append("_job.end_cell()" if text.strip() else "")
        code = _as_python(text, f"Code cell {number} of {path}", "\n".join(parts), notes)
        parts.append(f"# Code cell {number}\n{code.strip(chr(10))}")
    return NotebookCode("\n".join(parts), notes)


def _as_python(text: str, place: str, earlier: str, notes: list[str]) -> str:
    """One cell as IPython would run it. Line magics stay, for the job's own stand-ins."""
    text = _dedented(text.replace("\r\n", "\n"))
    bare = _BARE_MAGIC.fullmatch(text)
    if bare and not re.search(rf"^\s*{bare[1]} *=|\b(import|as|def) +{bare[1]}\b", earlier, re.M):
        text = f"%{text.strip()}"
    around: tuple[str, ...] = ()
    while magic := _TRANSPARENT.match(text):
        around = capture_calls(magic[2]) if magic[1] == "capture" else around
        text, options = _dedented(text[magic.end() :]), magic[2].replace("\\\n", " ").split()
        if magic[1] == "preempt_submit" and options:
            notes.append(
                f"{place} runs in its turn, without the options of its magic: {' '.join(options)}. "
                "Give those that the notebook needs to `submit`."
            )
        if "--shell" in options:
            text = f"%%bash\n{text}"
    if magic := re.match(r"\s*%%(\w+)(.*)\n?", text):
        text = _cell_magic(magic[1], magic[2].split(), text[magic.end() :], place)
    else:
        text = _OF_OURS.sub(r"\1pass", text)
    return "\n".join([*around[:1], text.strip("\n"), *around[1:]])


def _dedented(text: str) -> str:
    """IPython takes the first line's indent off every line that has it."""
    indent = re.match(r"(?:[ \t]*\n)*([ \t]*)", text)
    assert indent
    return re.sub(f"^{indent[1]}", "", text, flags=re.MULTILINE)


def _cell_magic(name: str, words: list[str], body: str, place: str) -> str:
    if name in ("bash", "sh") and not words:
        return f"__import__('subprocess').run([{name!r}, '-c', {body!r}], check=True);"
    if name == "writefile" and words and words[:-1] in ([], ["-a"], ["--append"]):
        mode, content = "a" if words[:-1] else "w", body.removesuffix("\n") + "\n"
        opening = f"open({words[-1]!r}, {mode!r}, encoding='utf-8')"
        return f"with {opening} as _file: _file.write({content!r})"
    if name in ("html", "HTML", "markdown", "latex", "javascript", "js", "svg", "preempt_exec"):
        return "pass"  # It only shows something, or is about another job.
    raise PreemptError(
        f"{place} uses %%{name}, which cannot run in a job. Write it as plain Python."
    )
