"""What surrounds the tensors in a `torch.save` archive: a pickle and a ZIP64 frame.

`zipfile` would checksum every byte as it is written, and `pickle` would import torch to name its classes.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from unstall.emulate.checkpoints.sizes import File, Tensor
from unstall.emulate.config.workload import Datatype

_ROOT = "unstall"
_STORAGES: dict[Datatype, str] = {
    "int8": "Char", "uint8": "Byte", "fp16": "Half", "bf16": "BFloat16", "fp32": "Float", "fp64": "Double",
}  # fmt: skip
_HEADER_BYTES, _ALIGNMENT = 30, 64
_ZIP64, _SEE_EXTRA, _FIRST_OF_1980 = 45, 0xFFFFFFFF, 0x21
_END = b"PK\x05\x06"
END_BYTES = 22
HEAD_BYTES = _HEADER_BYTES + len(f"{_ROOT}/data.pkl")


def layout(file: File, checksum: Callable[[Tensor], int]) -> list[bytes | Tensor]:
    """The archive from start to end. A tensor stands for its bytes."""
    records: dict[str, bytes | Tensor] = {"data.pkl": _pickled(file.tensors), "byteorder": b"little", "version": b"3\n"}
    records |= {f"data/{number}": tensor for number, tensor in enumerate(file.tensors)}
    parts: list[bytes | Tensor] = []
    pending, directory, offset = b"", bytearray(), 0
    for name, record in records.items():
        size, crc = (len(record), zlib.crc32(record)) if isinstance(record, bytes) else (record.bytes, checksum(record))
        header, entry = _headers(f"{_ROOT}/{name}".encode(), size, crc, offset)
        directory += entry
        offset += len(header) + size
        if isinstance(record, bytes):
            pending += header + record
        else:
            parts += [pending + header, record]
            pending = b""
    return [*parts, bytes(directory) + _end(len(records), len(directory), offset)]


def is_own(head: bytes) -> bool:
    """Whether a file that starts so was begun by unstall. torch names its root folder `archive`, or after the file."""
    return head[:4] == b"PK\x03\x04" and head[_HEADER_BYTES:HEAD_BYTES] == f"{_ROOT}/data.pkl".encode()


def is_whole(tail: bytes) -> bool:
    """Whether these last `END_BYTES` are those of an archive."""
    return len(tail) == END_BYTES and tail.startswith(_END)


def _headers(name: bytes, size: int, crc: int, offset: int) -> tuple[bytes, bytes]:
    """The one before the record, and its entry in the directory."""
    shared = struct.pack("<5H3IH", _ZIP64, 0, 0, 0, _FIRST_OF_1980, crc, _SEE_EXTRA, _SEE_EXTRA, len(name))
    extra = struct.pack("<2H2Q", 1, 16, size, size)
    padding = -(offset + _HEADER_BYTES + len(name) + len(extra) + 4) % _ALIGNMENT  # for torch.load(mmap=True)
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    place = struct.pack("<2H3Q", 1, 24, size, size, offset)
    rest = struct.pack("<4H2I", len(place), 0, 0, 0, 0, _SEE_EXTRA)
    return (
        b"PK\x03\x04" + shared + struct.pack("<H", len(extra)) + name + extra,
        b"PK\x01\x02" + struct.pack("<H", _ZIP64) + shared + rest + name + place,
    )


def _end(records: int, size: int, offset: int) -> bytes:
    """From the directory's size and place."""
    wide = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, _ZIP64, _ZIP64, 0, 0, records, records, size, offset)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, offset + size, 1)
    short = min(records, 0xFFFF)
    return wide + locator + _END + struct.pack("<4H2IH", 0, 0, short, short, size, min(offset, _SEE_EXTRA), 0)


def _pickled(tensors: Iterable[Tensor]) -> bytes:
    tree: dict[str, Any] = {}
    for number, tensor in enumerate(tensors):
        branch = tree
        for key in tensor.keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[tensor.keys[-1]] = _tensor(number, tensor)
    return pickle.PROTO + b"\x02" + _opcodes(tree) + pickle.STOP


def _tensor(number: int, tensor: Tensor) -> bytes:
    kind = _named("torch", f"{_STORAGES[tensor.datatype]}Storage")
    storage = _opcodes(("storage", kind, str(number), "cpu", tensor.elements)) + pickle.BINPERSID
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = storage, 0, (tensor.elements,), (1,), pickle.NEWFALSE, hooks  # offset, shape, stride, requires_grad
    return _named("torch._utils", "_rebuild_tensor_v2") + _opcodes(arguments) + pickle.REDUCE


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _opcodes(value: bytes | str | int | tuple[Any, ...] | dict[str, Any]) -> bytes:
    """Those that build the value. Bytes are opcodes already."""
    if isinstance(value, dict):
        items = b"".join(_opcodes(key) + _opcodes(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_opcodes, value)) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return value if isinstance(value, bytes) else pickle.dumps(value, 2)[2:-1]
