"""Moves a storage's bytes between a device and a checkpoint, a piece at a time."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ....formats.parallel import in_parallel
from ....formats.pieces import PIECE_BYTES
from ...state.memory import OWN_PART, OnDevice, Region, checksums_of
from ...state.registry import DEVICE_WAITS, UnsaveableError

_ROW = 4096  # Words of four bytes.
# The bytes that are worked on at a time. Their products, twice as large, fit in a device's cache.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 20, 4 << 20
_READERS = 8


def bytes_of(storage: Any) -> Any:
    """A storage as a flat tensor of bytes, with no copy."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@functools.cache
def _weights(device: Any) -> tuple[Any, Any]:
    """The same in every process, and drawn from none of the job's generators."""
    noise = bytearray(hashlib.shake_128(b"checksum").digest(8 * (2 * _ROW + 8)))
    with torch.inference_mode(False):
        both = torch.frombuffer(noise, dtype=torch.int64).to(device)
    return both[:_ROW], both[_ROW:]


def _checksum(piece: Any, scratch: Any) -> Any:
    """The sum of the piece's 32-bit words, each times a random 64-bit weight, in two levels.

    Two different contents get the same sum with a chance of about 2**-55, and of 2**-32 at the very
    worst, where they differ only in the highest bits of words. Integers add up exactly in any
    order, so every device gives the same sum. `scratch` holds the products of some rows at a time.
    """
    within_rows, of_rows = _weights(piece.device)
    in_rows, in_words = len(piece) // (4 * _ROW) * 4 * _ROW, len(piece) // 4 * 4
    rows = piece[:in_rows].view(torch.int32).view(-1, _ROW)
    sums = [
        scratch[: len(block)].copy_(block).mul_(within_rows).sum(1)
        for block in rows.split(len(scratch))
    ]
    for rest in (piece[in_rows:in_words].view(torch.int32), piece[in_words:]):
        if len(rest):
            sums.append((rest * within_rows[: len(rest)]).sum(0, keepdim=True))
    words = (torch.cat(sums) if len(sums) > 1 else sums[0]).view(torch.int32)
    return (words * of_rows[: len(words)]).sum()


def sums_of(tensors: Sequence[Any]) -> list[list[bytes]]:
    """A checksum for each piece of each of these tensors of bytes, computed on its own device."""
    # The block is small beside the tensors, since the device may be nearly full.
    block = min(max(sum(map(len, tensors)) // 64, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    found: list[list[bytes]] = [[] for _ in tensors]
    for device in {tensor.device for tensor in tensors}:
        scratch = torch.empty(block // (4 * _ROW), _ROW, dtype=torch.int64, device=device)
        pieces = [
            (number, _checksum(piece, scratch))
            for number, tensor in enumerate(tensors)
            if tensor.device == device
            for piece in tensor.split(PIECE_BYTES)
        ]
        for (number, _), value in zip(pieces, torch.stack([s for _, s in pieces]).tolist()):
            found[number].append(struct.pack("<q", value))
    return found


class DeviceStorage(OnDevice):
    """A torch storage on an accelerator, as a part of a pack."""

    def __init__(self, storage: Any) -> None:
        self.owner, self.address, self.size = storage, storage.data_ptr(), storage.nbytes()

    def read(self, start: int, target: memoryview) -> None:
        source = bytes_of(self.owner)[start : start + len(target)]
        torch.frombuffer(target, dtype=torch.uint8).copy_(source)

    @classmethod
    def sums(cls, parts: Sequence[DeviceStorage]) -> list[list[bytes]] | None:
        try:
            return sums_of([bytes_of(part.owner) for part in parts])
        except torch.cuda.OutOfMemoryError:  # Then all is copied, which takes no memory there.
            return None


def fill(storage: Any, region: Region, is_new: bool) -> None:
    """Give a storage on a device this content. Pieces that it has already are not read."""
    target, part, known = bytes_of(storage), DeviceStorage(storage), region.pieces.by_checksum
    if region.size < OWN_PART:
        target.copy_(torch.frombuffer(region.view, dtype=torch.uint8))
        return
    before = [None] * len(region.digests) if is_new else checksums_of([part])[id(part)]
    lacking = [
        n for n, digest in enumerate(region.digests) if known.get(before[n] or b"") != digest
    ]
    saved = torch.frombuffer(region.mapped(), dtype=torch.uint8).split(PIECE_BYTES)
    pieces = target.split(PIECE_BYTES)
    inference = torch.is_inference_mode_enabled()

    def upload(number: int) -> None:
        with torch.inference_mode(inference):
            pieces[number].copy_(saved[number])

    in_parallel(upload, lacking, _READERS)
    after = checksums_of([part])[id(part)] if lacking else before
    known.update({checksum: digest for checksum, digest in zip(after, region.digests) if checksum})


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured on the current stream."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _wait() -> None:
    """Wait for each GPU in use: side streams and `non_blocking` copies may still be writing."""
    if is_capturing():
        raise UnsaveableError("a CUDA graph is being captured", ready=lambda: not is_capturing())
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch.cuda.memory_reserved(index):  # Waiting for any other would start it up.
            torch.cuda.synchronize(index)


DEVICE_WAITS.append(_wait)
