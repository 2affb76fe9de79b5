"""Makes one cell out of a saved notebook."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ..formats.errors import PreemptError

# In a job, the cells under these magics simply run in their turn.
_OURS = re.compile(
    r"^[ \t]*(%%preempt_(submit|setup)|%preempt|%(re)?load_ext +jupyter_preempt"
    r"|%%time|%%capture)\b.*",
    re.MULTILINE,
)


def notebook_as_cell(path: Path) -> str:
    """Join a notebook's code cells into one. Line numbers in errors count through all of them."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except OSError as error:
        raise PreemptError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise PreemptError(f"{path} is not a notebook that Jupyter has saved (format 4).") from None
    parts = []
    for number, text in enumerate(texts, 1):
        text = _OURS.sub("", text.replace("\r\n", "\n"))
        if magic := re.match(r"\s*(%%\w+)", text):
            raise PreemptError(
                f"Code cell {number} of {path} uses {magic[1]}, which cannot run in a job. Write "
                "it as plain Python."
            )
        parts.append(f"# Code cell {number}\n{text.strip(chr(10))}")
    return "\n\n".join(parts)
