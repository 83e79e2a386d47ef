"""Checkpoint files that `torch.load` reads, streamed from a few MiB of memory and without torch.

A file is a ZIP64 archive of a pickle and the tensors' bytes. Both are encoded here, because `zipfile` would compute
the CRC of every byte during the timed save, and `pickle` would import torch to name its classes.
"""

from __future__ import annotations

import io
import os
import pickle
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints.base import CheckpointFormat, stored_tensor_bytes
from unstall.emulate.checkpoints.layout import CheckpointFile, Tensor
from unstall.emulate.config.workload import Checkpoint, Datatype
from unstall.emulate.storage import Store, explain_errors

PIECE_BYTES = 1 << 20  # A piece stays in a core's cache, where XOR is several times as fast.
_S3_REQUEST_BYTES = 64 << 20

_ROOT_FOLDER = "unstall"  # torch calls its own `archive`, or names it after the file.
_STORAGE_CLASSES: dict[Datatype, str] = {
    "int8": "Char", "uint8": "Byte", "fp16": "Half", "bf16": "BFloat16", "fp32": "Float", "fp64": "Double",
}  # fmt: skip
_ENCODED_ONE: dict[Datatype, bytes] = {
    "int8": b"\x01", "uint8": b"\x01", "bf16": struct.pack("<f", 1)[2:],
    "fp16": struct.pack("<e", 1), "fp32": struct.pack("<f", 1), "fp64": struct.pack("<d", 1),
}  # fmt: skip

_ENTRY_SIGNATURE = b"PK\x03\x04"
_ENTRY_HEADER_BYTES = 30
_END_SIGNATURE = b"PK\x05\x06"
_END_RECORD_BYTES = 22
_ZIP64_VERSION = 45
_SEE_ZIP64_FIELD = 0xFFFFFFFF
_FIRST_DAY_OF_1980 = 0x21
_TENSOR_ALIGNMENT = 64  # `torch.load(mmap=True)` needs it.

# These are polynomials modulo that of CRC-32, in zlib's bit order.
_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONE = 0x80000000
_CRC_SHIFT_BY_PIECE = zlib.crc32(bytes(PIECE_BYTES), _CRC_ONE) ^ zlib.crc32(bytes(PIECE_BYTES))


class TorchFormat(CheckpointFormat):
    """The format of `torch.save`. A save only copies bytes, because the pickle and the CRCs are prepared before."""

    def __init__(self, store: Store, settings: Checkpoint) -> None:
        super().__init__(store, settings)
        self._buffer = memoryview(bytearray(PIECE_BYTES if store.is_local else _S3_REQUEST_BYTES))

    def file_name(self, file: CheckpointFile) -> str:
        return f"{file.name}.{'pt' if self.store.is_local else 'pts3'}"  # These are DLIO's extensions.

    def check_stored(self, path: str, file: CheckpointFile) -> None:
        stored_tensor_bytes(path, file, self.store.size(path))

    def prepare(self, files: Sequence[CheckpointFile]) -> None:
        self._content = TensorContent(random=self.settings.randomize_tensor)
        self._archives = {file.name: plan_archive(file, self._content.crc) for file in files}

    def save(self, path: str, file: CheckpointFile) -> None:
        with explain_errors("write", path), self.store.create(path) as stream:
            for part in self._archives[file.name]:
                for piece in (part,) if isinstance(part, bytes) else self._content.pieces(part):
                    stream.write(piece)
            if self.settings.fsync and self.store.is_local:
                stream.flush()
                os.fsync(stream.fileno())

    def load(self, path: str, file: CheckpointFile) -> int:
        size, tail = 0, b""
        with explain_errors("read", path), self.store.open(path) as stream:
            while count := cast(io.BufferedIOBase, stream).readinto(self._buffer):
                size += count
                tail = (tail + self._buffer[:count][-_END_RECORD_BYTES:])[-_END_RECORD_BYTES:]
        tensor_bytes = stored_tensor_bytes(path, file, size)
        if len(tail) < _END_RECORD_BYTES or not tail.startswith(_END_SIGNATURE):
            raise UnstallError(f"{path} is cut short, or no torch.save archive. Write the checkpoint again.")
        return tensor_bytes


def is_own_archive(store: Store, path: str) -> bool:
    """Return whether unstall wrote the file. An empty file counts, since a save that is killed at once leaves one."""
    first_name = f"{_ROOT_FOLDER}/data.pkl".encode()
    with explain_errors("read", path), store.open(path) as stream:
        start = stream.read(_ENTRY_HEADER_BYTES + len(first_name))
    return not start or (start.startswith(_ENTRY_SIGNATURE) and start[_ENTRY_HEADER_BYTES:] == first_name)


class TensorContent:
    """The bytes of one rank's tensors for one checkpoint, as fresh noise or as ones, with CRCs known in advance.

    Each piece of noise is one random block with a key of its own XORed into every 8-byte word. The keys are
    multiples of the CRC's polynomial, so no piece repeats, and yet every piece has the block's CRC.
    """

    def __init__(self, *, random: bool) -> None:
        self._noise = np.random.default_rng().bytes(PIECE_BYTES) if random else None
        self._noise_words = np.frombuffer(self._noise or b"", "<u8")
        self._full_piece, self._full_piece_key = self._noise_words.copy(), 0
        self._last_piece = self._noise_words.copy()
        self._keys = _generate_keys()
        self._blocks_of_ones: dict[Datatype, bytes] = {}
        self._crcs: dict[tuple[int, Datatype], int] = {}

    def pieces(self, tensor: Tensor) -> Iterator[memoryview]:
        """Yield the tensor's bytes. Each piece is valid until the next is asked for."""
        block = memoryview(self._block(tensor.datatype))
        for start in range(0, tensor.bytes, PIECE_BYTES):
            size = min(PIECE_BYTES, tensor.bytes - start)
            if self._noise is None:
                yield block[:size]
            elif size == PIECE_BYTES:
                key = next(self._keys)
                self._full_piece ^= np.uint64(key ^ self._full_piece_key)
                self._full_piece_key = key
                yield self._full_piece.data.cast("B")
            else:
                words, piece = size // 8, self._last_piece.data.cast("B")
                np.bitwise_xor(self._noise_words[:words], np.uint64(next(self._keys)), out=self._last_piece[:words])
                piece[8 * words : size] = block[8 * words : size]  # Part of a key would change the CRC.
                yield piece[:size]

    def crc(self, tensor: Tensor) -> int:
        """Return the CRC-32 that the tensor's pieces will have, without a pass over them."""
        key = tensor.elements, tensor.datatype
        if key not in self._crcs:
            block, (full_pieces, remainder) = self._block(tensor.datatype), divmod(tensor.bytes, PIECE_BYTES)
            self._crcs[key] = zlib.crc32(memoryview(block)[:remainder], _repeated_crc(block, full_pieces))
        return self._crcs[key]

    def _block(self, datatype: Datatype) -> bytes:
        if self._noise is None and datatype not in self._blocks_of_ones:
            self._blocks_of_ones[datatype] = _ENCODED_ONE[datatype] * (PIECE_BYTES // len(_ENCODED_ONE[datatype]))
        return self._noise or self._blocks_of_ones[datatype]


def _generate_keys() -> Iterator[int]:
    """Yield 2**32 different words that leave a CRC unchanged: four bytes, followed by their own remainder."""
    crc_of_zeros, low_half = zlib.crc32(bytes(4)), 0
    while True:
        low_half = (low_half + 0x9E3779B1) & 0xFFFFFFFF
        yield low_half | (zlib.crc32(low_half.to_bytes(4, "little")) ^ crc_of_zeros) << 32


def _repeated_crc(block: bytes, times: int) -> int:
    """Return the CRC-32 of `block * times` by repeated doubling."""
    total, crc, shift = 0, zlib.crc32(block) if times else 0, _CRC_SHIFT_BY_PIECE
    while times:
        if times & 1:
            total = _multiply_polynomials(total, shift) ^ crc
        crc = _multiply_polynomials(crc, shift) ^ crc
        shift = _multiply_polynomials(shift, shift)
        times >>= 1
    return total


def _multiply_polynomials(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & _CRC_ONE >> power:
            product ^= right
        right = right >> 1 ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product


def plan_archive(file: CheckpointFile, get_crc: Callable[[Tensor], int]) -> list[bytes | Tensor]:
    """Return the parts of the archive from start to end. A tensor stands for its bytes."""
    state = pickle.PROTO + b"\x02" + _pickle_value(file.build_state_dict(_pickle_tensor)) + pickle.STOP
    entries: dict[str, bytes | Tensor] = {"data.pkl": state, "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{position}": tensor for position, tensor in enumerate(file.tensors)}
    parts: list[bytes | Tensor] = []
    pending, directory, offset = b"", bytearray(), 0
    for name, entry in entries.items():
        size, crc = (len(entry), zlib.crc32(entry)) if isinstance(entry, bytes) else (entry.bytes, get_crc(entry))
        header, directory_entry = _encode_headers(f"{_ROOT_FOLDER}/{name}".encode(), size, crc, offset)
        directory += directory_entry
        offset += len(header) + size
        if isinstance(entry, bytes):
            pending += header + entry
        else:
            parts += [pending + header, entry]
            pending = b""
    return [*parts, bytes(directory) + _encode_end_records(len(entries), len(directory), offset)]


def _encode_headers(name: bytes, size: int, crc: int, offset: int) -> tuple[bytes, bytes]:
    """Return the header that comes before an entry, and the entry's record in the central directory."""
    common = struct.pack("<5H", _ZIP64_VERSION, 0, 0, 0, _FIRST_DAY_OF_1980)
    common += struct.pack("<3IH", crc, _SEE_ZIP64_FIELD, _SEE_ZIP64_FIELD, len(name))
    extra = struct.pack("<2H2Q", 1, 16, size, size)
    padding = -(offset + _ENTRY_HEADER_BYTES + len(name) + len(extra) + 4) % _TENSOR_ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    directory_extra = struct.pack("<2H3Q", 1, 24, size, size, offset)
    directory_fields = struct.pack("<4H2I", len(directory_extra), 0, 0, 0, 0, _SEE_ZIP64_FIELD)
    return (
        _ENTRY_SIGNATURE + common + struct.pack("<H", len(extra)) + name + extra,
        b"PK\x01\x02" + struct.pack("<H", _ZIP64_VERSION) + common + directory_fields + name + directory_extra,
    )


def _encode_end_records(entries: int, directory_bytes: int, directory_offset: int) -> bytes:
    zip64_end = b"PK\x06\x06" + struct.pack("<Q2H2I", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0)
    zip64_end += struct.pack("<4Q", entries, entries, directory_bytes, directory_offset)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, directory_offset + directory_bytes, 1)
    short_count, short_offset = min(entries, 0xFFFF), min(directory_offset, _SEE_ZIP64_FIELD)
    end = _END_SIGNATURE + struct.pack("<4H2IH", 0, 0, short_count, short_count, directory_bytes, short_offset, 0)
    return zip64_end + locator + end


def _pickle_tensor(position: int, tensor: Tensor) -> bytes:
    storage_class = _pickle_global("torch", f"{_STORAGE_CLASSES[tensor.datatype]}Storage")
    storage = _pickle_value(("storage", storage_class, str(position), "cpu", tensor.elements)) + pickle.BINPERSID
    hooks = _pickle_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    offset, shape, stride, requires_grad = 0, (tensor.elements,), (1,), pickle.NEWFALSE
    arguments = _pickle_value((storage, offset, shape, stride, requires_grad, hooks))
    return _pickle_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _pickle_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickle_value(value: bytes | str | int | tuple[Any, ...] | dict[str, Any]) -> bytes:
    """Return the pickle opcodes that build the value. Bytes are taken to be opcodes already."""
    if isinstance(value, dict):
        items = b"".join(_pickle_value(key) + _pickle_value(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_pickle_value, value)) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return value if isinstance(value, bytes) else pickle.dumps(value, 2)[2:-1]
