"""Clears the mark that HDF5's newer format puts on a file while it is open, as `h5clear -s` does."""

from __future__ import annotations

import struct

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VERSION, _ADDRESS_SIZE, _STATUS = 8, 9, 11  # Places in the superblock.
_WORD = 0xFFFFFFFF


def clear_status(path: str, start: int) -> None:
    """Mark a file that was flushed and copied as closed. Its superblock is at `start`."""
    with open(path, "r+b") as file:
        file.seek(start)
        block = bytearray(file.read(256))
        if not block.startswith(_SIGNATURE) or block[_VERSION] < 3 or not block[_STATUS]:
            return
        block[_STATUS] = 0
        del block[_STATUS + 1 + 4 * block[_ADDRESS_SIZE] :]
        file.seek(start)
        file.write(block + struct.pack("<I", _checksum(bytes(block))))


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD


def _checksum(data: bytes) -> int:
    """Bob Jenkins's lookup3 hash, which the format prescribes."""
    words = [(0xDEADBEEF + len(data)) & _WORD] * 3
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for number, block in enumerate(blocks, 1):
        words = [(word + added) & _WORD for word, added in zip(words, block)]
        for turn, bits in enumerate((4, 6, 8, 16, 19, 4) if number < len(blocks) else ()):
            a, b, c = turn % 3, (turn + 1) % 3, (turn + 2) % 3
            words[a] = ((words[a] - words[c]) & _WORD) ^ _rotated(words[c], bits)
            words[c] = (words[c] + words[b]) & _WORD
    for turn, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
        b, c = (turn + 1) % 3, (turn + 2) % 3
        words[c] = ((words[c] ^ words[b]) - _rotated(words[b], bits)) & _WORD
    return words[2]
