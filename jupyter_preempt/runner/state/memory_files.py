"""Puts back the content of a `BytesIO` or `StringIO` that a resume cannot replace."""

from __future__ import annotations

import io
from typing import Any

from .open_files import FileAdapter, adapts
from .packing import Packer


def _base(file: Any) -> Any:
    return io.BytesIO if isinstance(file, io.BytesIO) else io.StringIO


@adapts(io.BytesIO, io.StringIO, pickles=False)
class _File(FileAdapter):
    is_plain = True

    def is_at_rest(self, file: Any) -> bool:
        return True

    def is_in_memory(self, file: Any) -> bool:
        return True

    def state(self, packer: Packer, file: Any) -> Any:
        return _base(file).__getstate__(file)[:-1]  # Without its attributes.

    def restore(self, file: Any, state: Any) -> None:
        # A `BytesIO` cannot be resized while an array points into it.
        if state != _base(file).__getstate__(file)[:-1]:
            _base(file).__setstate__(file, (*state, None))
