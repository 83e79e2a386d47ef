"""TFRecord files of `tf.train.Example`s, without TensorFlow."""

from __future__ import annotations

import contextlib
import math
import os
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from unstall.common import extras
from unstall.emulate.data import sizes
from unstall.emulate.data.content import Draft
from unstall.emulate.data.formats.base import Index, OpenFile

_HEAD, _LENGTH, _CRC = struct.Struct("<QI"), struct.Struct("<Q"), struct.Struct("<I")
_FRAMING = _HEAD.size + _CRC.size
_DELIMITED = 2


@cache
def _crc32c() -> Any:
    return extras.need("google_crc32c", "formats", "A TFRecord dataset").extend


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, start: bytes, more: int = 0) -> bytes:
    """The start of a protobuf field, of which `more` bytes are still to come."""
    return bytes([number << 3 | _DELIMITED]) + _varint(len(start) + more) + start


def _example_start(length: int) -> bytes:
    """An Example up to the bytes of its image, which come last."""
    size = _field(1, _field(1, b"size") + _field(2, _field(3, _field(1, _varint(length)))))
    image = _field(1, _field(1, b"image") + _field(2, _field(1, _field(1, b"", length), length), length), length)
    return _field(1, size + image, length)


def write_tfrecord(draft: Draft) -> None:
    """Streamed, with the index that DALI reads."""
    extend, out, dtype = _crc32c(), draft.out, sizes.element(draft.dataset)
    length = math.prod(draft.shape) * dtype.itemsize
    start = _example_start(length)
    payload = len(start) + length
    head = _HEAD.pack(payload, _masked(extend(0, _LENGTH.pack(payload)))) + start
    start_crc, record = extend(0, start), payload + _FRAMING
    for row in range(draft.dataset.num_samples_per_file):
        out.write(head)
        crc = start_crc
        for piece in draft.content.pieces(length):
            crc = extend(crc, piece)
            out.write(piece.data)
        out.write(_CRC.pack(_masked(crc)))
        draft.indexes[0].write(b"%d %d\n" % (row * record, record))


def is_whole_record(data: memoryview) -> bool:
    """Whether it holds all of the record that it starts with."""
    return len(data) >= _FRAMING and _LENGTH.unpack_from(data)[0] + _FRAMING <= len(data)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a record is not a tf.train.Example")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        length, at = _read_varint(message, at)
        if tag & 7 != _DELIMITED:
            raise ValueError("a record is not a tf.train.Example")
        yield tag >> 3, message[at : at + length]
        at += length


def decode_tfrecord(record: memoryview) -> memoryview:
    """Check both CRCs, and find the image's bytes."""
    extend, (length, length_crc) = _crc32c(), _HEAD.unpack_from(record)
    payload = record[_HEAD.size : _HEAD.size + length]
    found = _masked(extend(0, record[:8].tobytes())), _masked(extend(0, np.frombuffer(payload, np.uint8)))
    if found != (length_crc, *_CRC.unpack_from(record, _HEAD.size + length)):
        raise ValueError("a record's CRC is wrong")
    for _, features in _fields(payload):
        for entry in (dict(_fields(entry)) for _, entry in _fields(features)):
            if bytes(entry[1]) == b"image":
                return dict(_fields(dict(_fields(entry[2]))[1]))[1]
    raise ValueError("a record has no feature named image")


class TfrecordFile(OpenFile):
    """Records are found by the file's index, or by a scan. In order, `transfer_size` of them are read at a time."""

    _window, _window_start = memoryview(b""), 0

    def read(self, row: int) -> Any:
        offset, length = self._extent(row)
        if not self._window_start <= offset <= self._window_start + len(self._window) - length:
            self._window_start, self._window = offset, self.handle.read_range(offset, self._window_end(row) - offset)
        record = self._window[offset - self._window_start :][:length]
        if length < _FRAMING or _LENGTH.unpack_from(record)[0] != length - _FRAMING:
            raise ValueError(f"record {row} is not where its index says")
        return decode_tfrecord(record) if self.context.decode else record

    def forget(self) -> None:
        self._window = memoryview(b"")

    def _extent(self, row: int) -> tuple[int, int]:
        return self.context.extent(self.number, row, self.read_index)

    def _window_end(self, row: int) -> int:
        reader, (start, length) = self.context.workload.reader, self._extent(row)
        end = start + length
        if reader.transfer_size and reader.sample_shuffle == "off":
            for later in range(row + 1, self.context.per_file):
                if (further := sum(self._extent(later))) - start > reader.transfer_size:
                    break
                end = max(end, further)
        return end

    def read_index(self) -> Index:
        """An index that does not fit the file is passed over: DLIO keeps an old one when it generates again."""
        files = self.context.files
        path = files.store.path("index", files.split, os.path.basename(self.handle.path) + ".idx")
        if files.store.size(path):
            with (
                contextlib.closing(self.context.access.open(path)) as index,
                contextlib.suppress(ValueError, OverflowError),
            ):
                table = np.array(index.read_file().tobytes().split()).astype(np.uint64).reshape(-1, 2)
                if len(table) and table[-1].sum() == self.handle.size:
                    return table[:, 0], table[:, 1]
        return self.scan_records()

    def scan_records(self) -> Index:
        """Hop from each record's length to the next."""
        bounds = [0]
        while bounds[-1] < self.handle.size and len(bounds) <= self.context.per_file:
            bounds.append(bounds[-1] + _FRAMING + _LENGTH.unpack(self.handle.read_range(bounds[-1], 8))[0])
        if bounds[-1] > self.handle.size:
            raise EOFError(f"it ends within record {len(bounds) - 2}")
        offsets = np.array(bounds, np.uint64)
        return offsets[:-1], np.diff(offsets)
