"""The bytes of tensors, from a few MiB of memory, and their CRC-32 without a pass over them.

Each piece is one random block with a key of its own XORed into every 8-byte word. The keys are multiples of the
CRC's polynomial, so all pieces have the block's checksum.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from unstall.emulate.checkpoints.sizes import Tensor
from unstall.emulate.config.workload import Datatype

PIECE_BYTES = 1 << 20  # stays in a core's cache, where XOR is several times as fast

_ONE: dict[Datatype, bytes] = {
    "int8": b"\x01", "uint8": b"\x01", "bf16": struct.pack("<f", 1)[2:],
    "fp16": struct.pack("<e", 1), "fp32": struct.pack("<f", 1), "fp64": struct.pack("<d", 1),
}  # fmt: skip
# Polynomials modulo that of CRC-32, in zlib's bit order.
_POLYNOMIAL, _UNIT = 0xEDB88320, 0x80000000
_PAST_PIECE = zlib.crc32(bytes(PIECE_BYTES), _UNIT) ^ zlib.crc32(bytes(PIECE_BYTES))


class Content:
    """That of one rank's part of one checkpoint: fresh noise, or ones."""

    def __init__(self, random: bool) -> None:
        self._noise = np.random.default_rng().bytes(PIECE_BYTES) if random else None
        self._words = np.frombuffer(self._noise or b"", "<u8")
        self._whole, self._part = self._words.copy(), self._words.copy()
        self._keys, self._whole_key = _keys(), 0
        self._ones: dict[Datatype, bytes] = {}
        self._checksums: dict[tuple[int, Datatype], int] = {}

    def pieces(self, tensor: Tensor) -> Iterator[memoryview]:
        """Each holds until the next is asked for."""
        block = memoryview(self._block(tensor.datatype))
        for start in range(0, tensor.bytes, PIECE_BYTES):
            size = min(PIECE_BYTES, tensor.bytes - start)
            if self._noise is None:
                yield block[:size]
            elif size == PIECE_BYTES:
                key = next(self._keys)
                self._whole ^= np.uint64(key ^ self._whole_key)
                self._whole_key = key
                yield self._whole.data.cast("B")
            else:
                words, part = size // 8, self._part.data.cast("B")
                np.bitwise_xor(self._words[:words], np.uint64(next(self._keys)), out=self._part[:words])
                part[8 * words : size] = block[8 * words : size]  # part of a key would change the checksum
                yield part[:size]

    def checksum(self, tensor: Tensor) -> int:
        """The CRC-32 that its pieces will have."""
        kind = tensor.elements, tensor.datatype
        if kind not in self._checksums:
            block, (pieces, rest) = self._block(tensor.datatype), divmod(tensor.bytes, PIECE_BYTES)
            self._checksums[kind] = zlib.crc32(memoryview(block)[:rest], _repeated(block, pieces))
        return self._checksums[kind]

    def _block(self, datatype: Datatype) -> bytes:
        if self._noise is None and datatype not in self._ones:
            self._ones[datatype] = _ONE[datatype] * (PIECE_BYTES // len(_ONE[datatype]))
        return self._noise or self._ones[datatype]


def _keys() -> Iterator[int]:
    """2**32 different ones: four bytes and their own remainder."""
    nothing, low = zlib.crc32(bytes(4)), 0
    while True:
        low = (low + 0x9E3779B1) & 0xFFFFFFFF
        yield low | (zlib.crc32(low.to_bytes(4, "little")) ^ nothing) << 32


def _repeated(block: bytes, times: int) -> int:
    """The CRC-32 of `block * times`, by doubling."""
    total, checksum, past = 0, zlib.crc32(block) if times else 0, _PAST_PIECE
    while times:
        if times & 1:
            total = _multiply(total, past) ^ checksum
        checksum, past, times = _multiply(checksum, past) ^ checksum, _multiply(past, past), times >> 1
    return total


def _multiply(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & _UNIT >> power:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
