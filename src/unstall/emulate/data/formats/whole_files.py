"""The formats whose files are read from end to end: NumPy's npy and npz, JPEG, PNG and CSV."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unstall.common.extras import import_extra
from unstall.emulate.data import layout
from unstall.emulate.data.access import Handle
from unstall.emulate.data.formats.base import PIECE_BYTES, TRUNCATED, NewFile, OpenFile, ReadContext

_TRAILER_BYTES = 1024  # An end mark is searched for this far from the end: some programs write a little after it.
_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
_ZIP_END = b"PK\5\6"
_ZIP_ENTRY = b"PK\3\4"
_ZIP_DATA_DESCRIPTOR = b"PK\7\10"
_ZIP_ENTRY_HEADER = struct.Struct("<4s2xHH4xI8xHH")  # Signature, flags, method, CRC, and lengths of name and extra.
_ZIP_STREAMED_FLAG = 8
_ZIP_CRC_AFTER_ENTRY_START = 14
_ZIP_CRC_BEFORE_DIRECTORY_NAME = 30
_BYTE_TEXTS = np.array([b"%d," % value for value in range(256)], "S4").view(np.uint32)
_NEWLINE = ord("\n")


@dataclass(frozen=True)
class WholeFileFormat:
    """How to check and decode the bytes of a whole file."""

    is_complete: Callable[[memoryview], bool]
    """A very cheap check that the file is not cut short."""
    decode: Callable[[memoryview], Any]
    """It returns all the samples, or with `holds_one_sample` the one sample that stands for them all."""
    holds_one_sample: bool = False


class WholeFile(OpenFile):
    """A file that is loaded once for the samples that are read from it in a row."""

    def __init__(self, file_format: WholeFileFormat, context: ReadContext, number: int, handle: Handle) -> None:
        super().__init__(context, number, handle)
        self._format = file_format
        self._samples: Any = None

    def read(self, row: int) -> Any:
        file_format, context = self._format, self.context
        if self._samples is None or file_format.holds_one_sample:
            data = self.handle.read_file()
            if not file_format.is_complete(data):
                raise EOFError(TRUNCATED)
            self._samples = file_format.decode(data) if context.decode else data
        if file_format.holds_one_sample or not context.decode:
            return self._samples
        context.check_sample_count(len(self._samples))
        return self._samples[row]

    def drop_cache(self) -> None:
        self._samples = None


def write_placeholder(file: NewFile) -> None:
    """Write a file of the synthetic format, which is never read."""
    file.output.write(b"%d" % file.position)


# NumPy arrays. As in DLIO, the last axis counts the samples.


class _NpyHeader(NamedTuple):
    data_offset: int
    file_bytes: int
    shape: layout.Shape
    fortran_order: bool
    dtype: np.dtype[Any]


def write_npy(file: NewFile) -> None:
    file.output.writelines(_generate_npy(file))


def write_npz(file: NewFile) -> None:
    """Write an archive of the samples `x` and the labels `y`. It holds no date, so its bytes are reproducible."""
    dataset, samples = file.dataset, file.dataset.num_samples_per_file
    level = dataset.compression_level if layout.effective_compression(dataset) == "zip" else None
    if level is not None or dataset.record_length_bytes_stdev or layout.file_bytes(dataset) > PIECE_BYTES:
        _write_npz_archive(file.output, _generate_npy(file), samples, level)
        return
    # For a small file, zipfile takes longer than the disk does. So one of its archives serves as a template.
    array = b"".join(_generate_npy(file))
    before, after = map(bytearray, _npz_template(len(array), samples))
    crc = zlib.crc32(array)
    struct.pack_into("<I", before, _ZIP_CRC_AFTER_ENTRY_START, crc)
    struct.pack_into("<I", after, after.rindex(b"x.npy") - _ZIP_CRC_BEFORE_DIRECTORY_NAME, crc)
    file.output.write(b"".join((before, array, after)))


def is_complete_npy(data: memoryview) -> bool:
    try:
        return _parse_npy_header(_cut_npy_header(data)).file_bytes <= len(data)
    except (ValueError, IndexError, SyntaxError, TypeError, tokenize.TokenError):
        return False


def is_complete_npz(data: memoryview) -> bool:
    return data[-22:-18] == _ZIP_END or _ZIP_END in data[-_TRAILER_BYTES:].tobytes()


def decode_npy(data: memoryview) -> NDArray[Any]:
    """Return a view with the sample axis first. `np.load` would copy, and parse the same header for every file."""
    header = _parse_npy_header(_cut_npy_header(data))
    flat = np.frombuffer(data, header.dtype, math.prod(header.shape), header.data_offset)
    array = flat.reshape(header.shape, order="F" if header.fortran_order else "C")
    return array.transpose(-1, *range(array.ndim - 1))


def decode_npz(data: memoryview) -> NDArray[Any]:
    """Return the array `x` after checking its CRC. If it is the first entry and not compressed, it is not copied."""
    signature, flags, method, crc, name_length, extra_length = _ZIP_ENTRY_HEADER.unpack_from(data)
    name_end = _ZIP_ENTRY_HEADER.size + name_length
    if signature != _ZIP_ENTRY or method or data[_ZIP_ENTRY_HEADER.size : name_end].tobytes() != b"x.npy":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return decode_npy(memoryview(archive.read("x.npy")))
    entry = data[name_end + extra_length :]
    length = _parse_npy_header(_cut_npy_header(entry)).file_bytes
    if flags & _ZIP_STREAMED_FLAG:  # The CRC then follows the data, after an optional signature.
        descriptor = entry[length : length + 8].tobytes().removeprefix(_ZIP_DATA_DESCRIPTOR)
        (crc,) = struct.unpack_from("<I", descriptor)
    if zlib.crc32(entry[:length]) != crc:
        raise ValueError("the CRC of x.npy is wrong")
    return decode_npy(entry[:length])


def _generate_npy(file: NewFile) -> Iterator[Any]:
    shape, dtype = (*file.sample_shape, file.dataset.num_samples_per_file), layout.element_type(file.dataset)
    yield _encode_npy_header(shape, dtype)
    yield from (piece.view(np.uint8).data for piece in file.content.pieces(math.prod(shape), dtype))


def _write_npz_archive(output: BinaryIO, array: Iterable[Any], samples: int, level: int | None) -> None:
    method = zipfile.ZIP_STORED if level is None else zipfile.ZIP_DEFLATED
    labels = [_encode_npy_header((samples,), np.dtype(np.int64)), bytes(8 * samples)]
    with zipfile.ZipFile(output, "w", method, compresslevel=level) as archive:
        for name, pieces in (("x.npy", array), ("y.npy", labels)):
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.writelines(pieces)


@lru_cache(maxsize=1)
def _npz_template(array_bytes: int, samples: int) -> tuple[bytes, bytes]:
    """Return the bytes of an archive that come before and after an `x.npy` of this size."""
    output = io.BytesIO()
    _write_npz_archive(output, [bytes(array_bytes)], samples, None)
    archive = output.getvalue()
    *_, name_length, extra_length = _ZIP_ENTRY_HEADER.unpack_from(archive)
    start = _ZIP_ENTRY_HEADER.size + name_length + extra_length
    return archive[:start], archive[start + array_bytes :]


@lru_cache(maxsize=64)
def _encode_npy_header(shape: layout.Shape, dtype: np.dtype[Any]) -> bytes:
    output = io.BytesIO()
    npy.write_array_header_1_0(output, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return output.getvalue()


def _cut_npy_header(data: memoryview) -> bytes:
    """Return the header's bytes. Byte 6 is the major version, and the header's length starts at byte 8."""
    if data[6] == 1:
        return data[: 10 + data[8] + 256 * data[9]].tobytes()
    return data[: 12 + int.from_bytes(data[8:12], "little")].tobytes()


@lru_cache(maxsize=4096)
def _parse_npy_header(header: bytes) -> _NpyHeader:
    stream = io.BytesIO(header)
    major_version, _ = npy.read_magic(stream)
    parse = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = parse(stream)
    return _NpyHeader(len(header), len(header) + math.prod(shape) * dtype.itemsize, shape, fortran_order, dtype)


# Images. A file holds one greyscale image of noise. They are decoded without `Image.open`, which warns of images as
# large as some workloads ask for.


def write_image(file: NewFile) -> None:
    pixels = file.content.take(math.prod(file.sample_shape))
    pixels -= pixels == 255  # DLIO's values end at 254.
    # Deflate gains nothing on noise. It ends up storing it, which level 0 does at once.
    options = {"compress_level": 0} if file.dataset.format == "png" else {}
    image = _import_pillow("Image").fromarray(pixels.reshape(file.sample_shape))
    image.save(file.output, file.dataset.format, **options)


def is_complete_jpeg(data: memoryview) -> bool:
    return data[-2:] == _JPEG_END or _JPEG_END in data[-_TRAILER_BYTES:].tobytes()


def is_complete_png(data: memoryview) -> bool:
    return data[-8:] == _PNG_END or _PNG_END in data[-_TRAILER_BYTES:].tobytes()


def decode_jpeg(data: memoryview) -> NDArray[Any]:
    return np.asarray(_import_pillow("JpegImagePlugin").JpegImageFile(io.BytesIO(data)))


def decode_png(data: memoryview) -> NDArray[Any]:
    return np.asarray(_import_pillow("PngImagePlugin").PngImageFile(io.BytesIO(data)))


@cache
def _import_pillow(module: str) -> Any:
    return import_extra(f"PIL.{module}", "formats", "An image dataset")


# CSV. Each line is one sample.


def write_csv(file: NewFile) -> None:
    """Write lines that all differ, so that a store cannot deduplicate them."""
    count, dtype = math.prod(file.sample_shape), layout.element_type(file.dataset)
    with contextlib.ExitStack() as stack:
        output = _open_compressed(file, stack)
        for _ in range(file.dataset.num_samples_per_file):
            text = b""
            for values in file.content.pieces(count, dtype):
                output.write(text)
                text = _format_with_commas(values)
            output.write(text[:-1] + b"\n")


def is_complete_csv(data: memoryview) -> bool:
    """Return whether the last line is complete. A compressed file passes, since only decoding can tell."""
    return len(data) > 0 and (data[-1] == _NEWLINE or data[:2].tobytes() in _DECOMPRESSORS)


def decode_csv(data: memoryview) -> NDArray[Any]:
    """Return all rows, without the header and the index column that DLIO 2.0 writes."""
    decompress = _DECOMPRESSORS.get(data[:2].tobytes(), bytes)
    lines = decompress(data).decode("ascii").split()
    skipped = 1 if lines and lines[0].startswith(",") else 0
    if len(lines) <= skipped:
        raise ValueError("it has no rows")
    if lines[-1].endswith(("True", "False")):
        lines = [line.replace("True", "1").replace("False", "0") for line in lines]
    return np.loadtxt(lines[skipped:], delimiter=",", comments=None, ndmin=2)[:, skipped:]


def _open_compressed(file: NewFile, stack: contextlib.ExitStack) -> Any:
    output, level = file.output, file.dataset.compression_level
    match layout.effective_compression(file.dataset):
        case "gzip":
            return stack.enter_context(gzip.GzipFile("", "wb", level, output, mtime=0))
        case "bz2":
            return stack.enter_context(bz2.BZ2File(output, "wb", compresslevel=max(1, level)))
        case "xz":
            return stack.enter_context(lzma.LZMAFile(output, "wb", preset=level))
        case "zip":
            archive = stack.enter_context(zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=level))
            return stack.enter_context(archive.open("data.csv", "w", force_zip64=True))
    return output


def _format_with_commas(values: NDArray[Any]) -> bytes:
    if values.dtype.kind in "ub" and values.itemsize == 1:
        return _BYTE_TEXTS.take(values.view(np.uint8)).tobytes().translate(None, b"\0")
    if values.dtype.kind != "f":
        return b"%d," * len(values) % tuple(values.tolist())
    # Random bits include NaN and infinity, so they are written as fractions of 1.
    fractions = values.view(f"u{values.itemsize}") / 256.0**values.itemsize
    return (b"%.17g," if values.itemsize == 8 else b"%.8g,") * len(values) % tuple(fractions.tolist())


def _unzip(data: memoryview) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.read(archive.namelist()[0])


_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZ": bz2.decompress,
    b"\xfd7": lzma.decompress,
    b"PK": _unzip,
}
