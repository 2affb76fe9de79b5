"""Reads text files that people have written, such as config files."""

from __future__ import annotations

import codecs
from pathlib import Path

from ..formats.errors import PreemptError


def read_text(path: Path) -> str:
    """Read a text file, whatever byte order mark and line endings its editor has given it."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return (
            data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError:
        raise PreemptError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise PreemptError(f"Cannot read {path}: {error.strerror}. Check its path.") from None
