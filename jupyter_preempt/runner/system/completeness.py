"""Whether a file that another program writes is whole."""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path
from typing import IO


def is_whole(path: Path) -> bool | None:
    """Whether a safetensors or zip file (as `torch.save` writes) is whole. None for other kinds."""
    with open(path, "rb") as file:
        return is_whole_file(file, path.suffix)


def is_whole_file(file: IO[bytes], suffix: str) -> bool | None:
    """The same for one that has just been opened."""
    head, size = file.read(9), os.fstat(file.fileno()).st_size
    if head.startswith(b"PK\3\4"):
        return zipfile.is_zipfile(file)
    if suffix != ".safetensors":
        return None
    length = int.from_bytes(head[:8], "little")
    if size and head[8:] != b"{" and size >= 9:
        return None  # It is named `.safetensors`, but has no such header.
    try:
        file.seek(8)
        tensors = json.loads(file.read(min(length, size)))
        ends = [
            entry["data_offsets"][1] for name, entry in tensors.items() if name != "__metadata__"
        ]
    except (ValueError, KeyError, TypeError):
        return False
    return bool(size == 8 + length + max(ends, default=0))
