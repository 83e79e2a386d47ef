"""The formats that hold samples back to back and find them by an index: indexed binary and TFRecord."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unstall.common.extras import import_extra
from unstall.emulate.data import layout
from unstall.emulate.data.access import LocalHandle
from unstall.emulate.data.formats.base import PIECE_BYTES, NewFile, OpenFile, SampleIndex

# A TFRecord is a length, the length's CRC, a `tf.train.Example`, and that message's CRC.
_RECORD_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
RECORD_FRAMING_BYTES = _RECORD_HEADER.size + _CRC.size
_LENGTH_DELIMITED = 2  # This is the only protobuf wire type on the way to an Example's bytes.


def write_indexed_binary(file: NewFile) -> None:
    """Write the samples, and their offsets and sizes as two arrays of uint64 in the index files."""
    samples, sample_bytes = file.dataset.num_samples_per_file, _sample_bytes(file)
    file.output.writelines(piece.data for piece in file.content.pieces(samples * sample_bytes))
    offsets_output, sizes_output = file.index_outputs
    for start in range(0, samples, PIECE_BYTES):
        rows = np.arange(start, min(samples, start + PIECE_BYTES), dtype=np.uint64)
        offsets_output.write((rows * np.uint64(sample_bytes)).tobytes())
        sizes_output.write(np.full_like(rows, sample_bytes).tobytes())


class IndexedFile(OpenFile):
    """An indexed binary file, of which each sample takes one read."""

    def read(self, row: int) -> Any:
        return self.handle.read_range(*self.context.locate_sample(self.number, row, self.read_index))

    def read_index(self) -> SampleIndex:
        """Read both index files, up to the workload's number of samples: DLIO pads them."""
        arrays = []
        for suffix in layout.BINARY_INDEX_SUFFIXES:
            with contextlib.closing(self.context.access.open(self.handle.path + suffix)) as index_file:
                data = index_file.read_file()
                arrays.append(np.frombuffer(data, np.uint64, min(len(data) // 8, self.context.samples_per_file)).copy())
        return SampleIndex(*arrays)


class MappedFile(IndexedFile):
    """An indexed binary file in a memory map. Each sample is copied out, since a slice alone would read nothing."""

    _mapped: NDArray[np.uint8] | None = None

    def read(self, row: int) -> Any:
        offset, length = self.context.locate_sample(self.number, row, self.read_index)
        if self._mapped is None:
            descriptor = cast(LocalHandle, self.handle).descriptor
            self._mapped = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
            self.handle.close()  # The map has a descriptor of its own.
        if offset + length > len(self._mapped):
            raise EOFError(f"it ends before byte {offset + length:,}")
        sample = np.frombuffer(self.context.access.reserve(length), np.uint8)
        np.copyto(sample, self._mapped[offset : offset + length])  # NumPy lets other threads run during page faults.
        self.context.access.bytes_read += length
        return sample

    def close(self) -> None:
        self._mapped = None
        super().close()


def write_tfrecord(file: NewFile) -> None:
    """Write the records without TensorFlow, and the text index that DALI reads."""
    extend_crc, output, image_bytes = _import_crc32c(), file.output, _sample_bytes(file)
    (index_output,) = file.index_outputs
    prefix = _encode_example_prefix(image_bytes)
    example_bytes = len(prefix) + image_bytes
    record_start = _RECORD_HEADER.pack(example_bytes, _mask_crc(extend_crc(0, _LENGTH.pack(example_bytes)))) + prefix
    prefix_crc, record_bytes = extend_crc(0, prefix), example_bytes + RECORD_FRAMING_BYTES
    for row in range(file.dataset.num_samples_per_file):
        output.write(record_start)
        crc = prefix_crc
        for piece in file.content.pieces(image_bytes):
            crc = extend_crc(crc, piece)
            output.write(piece.data)
        output.write(_CRC.pack(_mask_crc(crc)))
        index_output.write(b"%d %d\n" % (row * record_bytes, record_bytes))


def is_complete_record(data: memoryview) -> bool:
    """Return whether the data holds all of the record that it starts with."""
    return len(data) >= RECORD_FRAMING_BYTES and _LENGTH.unpack_from(data)[0] + RECORD_FRAMING_BYTES <= len(data)


def decode_tfrecord(record: memoryview) -> memoryview:
    """Check both CRCs of a record, and return the bytes of its feature `image`."""
    extend_crc, (length, length_crc) = _import_crc32c(), _RECORD_HEADER.unpack_from(record)
    example = record[_RECORD_HEADER.size : _RECORD_HEADER.size + length]
    (example_crc,) = _CRC.unpack_from(record, _RECORD_HEADER.size + length)
    if (
        _mask_crc(extend_crc(0, record[: _LENGTH.size].tobytes())) != length_crc
        or _mask_crc(extend_crc(0, np.frombuffer(example, np.uint8))) != example_crc
    ):
        raise ValueError("a record's CRC is wrong")
    # The protobuf field numbers: an entry has its key in 1 and its feature in 2; bytes are in field 1 of field 1.
    for _, features in _parse_fields(example):
        for _, encoded_entry in _parse_fields(features):
            entry = dict(_parse_fields(encoded_entry))
            if bytes(entry[1]) == b"image":
                bytes_list = dict(_parse_fields(entry[2]))[1]
                return dict(_parse_fields(bytes_list))[1]
    raise ValueError("a record has no feature named image")


class TfrecordFile(OpenFile):
    """A TFRecord file with several records. Without shuffling, one read fetches as many as fit in `transfer_size`."""

    _window = memoryview(b"")
    _window_offset = 0

    def read(self, row: int) -> Any:
        offset, length = self._locate(row)
        if not self._window_offset <= offset <= self._window_offset + len(self._window) - length:
            self._window_offset, self._window = offset, self.handle.read_range(offset, self._window_end(row) - offset)
        record = self._window[offset - self._window_offset :][:length]
        if length < RECORD_FRAMING_BYTES or _LENGTH.unpack_from(record)[0] != length - RECORD_FRAMING_BYTES:
            raise ValueError(f"record {row} is not where its index says")
        return decode_tfrecord(record) if self.context.decode else record

    def drop_cache(self) -> None:
        self._window = memoryview(b"")

    def read_index(self) -> SampleIndex:
        """Read the index file, or scan if it is missing or stale: DLIO keeps an old one when it generates again."""
        files = self.context.files
        path = files.store.path("index", files.split, os.path.basename(self.handle.path) + layout.TFRECORD_INDEX_SUFFIX)
        if files.store.size(path):
            with (
                contextlib.closing(self.context.access.open(path)) as index_file,
                contextlib.suppress(ValueError, OverflowError),
            ):
                offsets, sizes = np.array(index_file.read_file().tobytes().split()).astype(np.uint64).reshape(-1, 2).T
                if len(offsets) and int(offsets[-1]) + int(sizes[-1]) == self.handle.size:
                    return SampleIndex(offsets, sizes)
        return self.scan_records()

    def scan_records(self) -> SampleIndex:
        """Build the index by hopping from each record's length to the next."""
        offsets = [0]
        while offsets[-1] < self.handle.size and len(offsets) <= self.context.samples_per_file:
            (length,) = _LENGTH.unpack(self.handle.read_range(offsets[-1], _LENGTH.size))
            offsets.append(offsets[-1] + RECORD_FRAMING_BYTES + length)
        if offsets[-1] > self.handle.size:
            raise EOFError(f"it ends within record {len(offsets) - 2}")
        bounds = np.array(offsets, np.uint64)
        return SampleIndex(bounds[:-1], np.diff(bounds))

    def _locate(self, row: int) -> tuple[int, int]:
        return self.context.locate_sample(self.number, row, self.read_index)

    def _window_end(self, row: int) -> int:
        reader, (start, length) = self.context.workload.reader, self._locate(row)
        end = start + length
        if reader.transfer_size and reader.sample_shuffle == "off":
            for later_row in range(row + 1, self.context.samples_per_file):
                later_end = sum(self._locate(later_row))
                if later_end - start > reader.transfer_size:
                    break
                end = max(end, later_end)
        return end


def _sample_bytes(file: NewFile) -> int:
    return math.prod(file.sample_shape) * layout.element_type(file.dataset).itemsize


@cache
def _import_crc32c() -> Any:
    return import_extra("google_crc32c", "formats", "A TFRecord dataset").extend


def _mask_crc(crc: int) -> int:
    """Rotate and offset a CRC, as the TFRecord format stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _encode_example_prefix(image_bytes: int) -> bytes:
    """Encode an Example with the features `size` and `image`, up to the image's bytes, which come last."""
    size_feature = _encode_field(3, _encode_field(1, _encode_varint(image_bytes)))
    size_entry = _encode_field(1, _encode_field(1, b"size") + _encode_field(2, size_feature))
    image_feature = _encode_field(1, _encode_field(1, b"", image_bytes), image_bytes)
    image_entry = _encode_field(1, b"image") + _encode_field(2, image_feature, image_bytes)
    return _encode_field(1, size_entry + _encode_field(1, image_entry, image_bytes), image_bytes)


def _encode_field(number: int, start: bytes, bytes_to_follow: int = 0) -> bytes:
    return bytes([number << 3 | _LENGTH_DELIMITED]) + _encode_varint(len(start) + bytes_to_follow) + start


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _parse_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field of a protobuf message."""
    offset = 0
    while offset < len(message):
        tag, offset = _parse_varint(message, offset)
        length, offset = _parse_varint(message, offset)
        if tag & 7 != _LENGTH_DELIMITED:
            raise ValueError("a record is not a tf.train.Example")
        yield tag >> 3, message[offset : offset + length]
        offset += length


def _parse_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the value of the varint at the offset, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("a record is not a tf.train.Example")
