"""Finds which of a checkpoint's tensors some of its values need, without reading any of them.

The values are loaded twice. At first tensors get memory but no content, which shows whose each is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .memory import OWN_PART, Region
from .packing import Packer, Packing

_OF_A_TENSOR = "torch.allocate"


class Selection:
    """The tensors whose content is to be read. All others are loaded hollow."""

    def __init__(self) -> None:
        self._needed: set[tuple[str, ...]] = set()
        self._hollow: list[tuple[Region, tuple[str, ...]]] = []

    def leaves_out(self, allocator: str, digests: Sequence[str]) -> bool:
        """Whether the content of this region is not to be read."""
        return allocator == _OF_A_TENSOR and tuple(digests) not in self._needed

    def note(self, region: Region, digests: Sequence[str]) -> None:
        """Remember the pieces of a region that has been loaded hollow."""
        self._hollow.append((region, tuple(digests)))

    def add_those_of(self, values: Any, namespace: dict[str, Any]) -> bool:
        """Select the tensors in `values`. False if one is a copy that was made on loading."""
        hollow = {region.owner.data_ptr(): digests for region, digests in self._hollow}
        self._hollow.clear()
        for span in Packer(Packing(namespace, lenient=True, trial=True)).add(values).spans:
            if span.allocator == _OF_A_TENSOR and span.size >= OWN_PART:
                if span.address not in hollow:
                    return False
                self._needed.add(hollow[span.address])
        return True
