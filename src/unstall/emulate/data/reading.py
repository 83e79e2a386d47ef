"""Read samples by their numbers, and count the bytes that this takes from the storage."""

from __future__ import annotations

import lzma
import math
import os
import resource
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Workload
from unstall.emulate.data import formats, layout
from unstall.emulate.data.access import LocalHandle
from unstall.emulate.data.formats import hdf5, parquet
from unstall.emulate.data.formats.base import TRUNCATED, OpenFile, ReadContext
from unstall.emulate.data.listing import FileList

# The formats' libraries raise all of these for bytes that they cannot parse.
_PARSE_ERRORS = (
    ValueError, OSError, EOFError, LookupError, SyntaxError, TypeError, RuntimeError, OverflowError, MemoryError,
    struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tokenize.TokenError,
)  # fmt: skip
_MAX_OPEN_FILES = 16_384  # A mapped file takes one of the 65,530 mappings that Linux allows a process.


class SampleReader:
    """Reads samples for one thread. This base class reads nothing, which is what the synthetic format asks for."""

    def read(self, samples: Iterable[int]) -> int:
        """Read the samples, numbered through all files in order, and return the bytes that came from the store."""
        return 0

    def close(self) -> None:
        """Close the files that are still open."""


def create_reader(workload: Workload, files: FileList, *, decode: bool) -> SampleReader:
    """Return the fastest reader for the workload. Without `decode` it reads the same bytes, but checks only framing."""
    dataset = workload.dataset
    if dataset.format == "synthetic":
        return SampleReader()
    if dataset.format == "mmap_indexed_binary" and (workload.reader.odirect or not files.store.is_local):
        raise UsageError("mmap_indexed_binary cannot be read from S3 or with reader.odirect. Use indexed_binary.")
    context = ReadContext(workload, files, decode=decode)
    reopens_files = workload.reader.read_type == "on_demand" and _samples_per_open(workload) == 1
    if not decode and reopens_files and files.store.is_local and formats.is_read_whole(dataset):
        return _WholeFileReader(context)
    return _FormatReader(context)


def read_amplification(workload: Workload) -> float:
    """Estimate the bytes that training reads, divided by the bytes of the samples that it wants."""
    dataset, samples_per_file = workload.dataset, workload.dataset.num_samples_per_file
    if workload.reader.sample_shuffle == "off" and _samples_per_open(workload) > 1:
        return 1.0
    if dataset.format == "hdf5":
        chunk = hdf5.chunk_shape(dataset, layout.hdf5_row_shape(dataset, layout.mean_shape(dataset)))
        return float(chunk[0]) if chunk else 1.0
    if dataset.format == "parquet":
        return samples_per_file / math.ceil(samples_per_file / dataset.parquet.row_group_size)
    return float(samples_per_file) if dataset.format in ("npz", "npy", "csv") else 1.0


def read_bytes_per_sample(workload: Workload) -> float:
    """Estimate the bytes that training takes from the storage for each sample."""
    dataset = workload.dataset
    if layout.has_columns(dataset) and (selected := parquet.selected_columns(workload)):
        columns = [column for column in dataset.parquet.columns if column.name in selected]
        stored_bytes = float(sum(map(layout.column_bytes, columns)))
    else:
        stored_bytes = layout.file_bytes(dataset) / layout.stored_samples(dataset)
    return stored_bytes * read_amplification(workload)


def _samples_per_open(workload: Workload) -> int:
    """Return how many samples in a row are read from a file before it is closed, as in DLIO's readers."""
    reader, dataset = workload.reader, workload.dataset
    if reader.read_type == "memory" or reader.data_loader == "tensorflow" or dataset.format in ("tfrecord", "parquet"):
        return dataset.num_samples_per_file
    return 1


def _open_file_limit(workload: Workload) -> int:
    """Return how many files one reader may keep open for later samples."""
    if workload.reader.read_type != "memory" and workload.dataset.format != "mmap_indexed_binary":
        return 0
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < 0:
        return _MAX_OPEN_FILES
    # The training readers share a quarter, which leaves as much for evaluation and half for everything else.
    return min(_MAX_OPEN_FILES, descriptors // 4 // max(1, workload.reader.read_threads))


def _damaged_file_error(path: str, file_format: str, error: BaseException) -> UnstallError:
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return UnstallError(
        f"{path} is not a whole {file_format} file of this workload: {cause}. "
        "Delete it and generate the data again, or correct the workload's dataset keys."
    )


class _FormatReader(SampleReader):
    """The general reader, for any format on any store."""

    def __init__(self, context: ReadContext) -> None:
        workload = context.workload
        self._context = context
        self._open_file = formats.get_opener(workload.dataset)
        self._samples_per_open = _samples_per_open(workload)
        self._samples_left = 0
        self._current: OpenFile | None = None
        self._kept_open: dict[int, OpenFile] = {}
        self._open_file_limit = _open_file_limit(workload)
        if workload.dataset.format == "parquet":
            parquet.selected_columns(workload)  # An empty selection is refused here, before any read.

    def read(self, samples: Iterable[int]) -> int:
        context, samples_per_file = self._context, self._context.samples_per_file
        bytes_before = context.access.bytes_read
        for sample in samples:
            number, row = divmod(sample, samples_per_file)
            file = self._current
            try:
                if file is None or file.number != number:
                    file = self._switch_to(number)
                file.read(row)
            except _PARSE_ERRORS as error:
                self.close()
                raise _damaged_file_error(context.files[number], context.workload.dataset.format, error) from error
            self._samples_left -= 1
            if not self._samples_left:
                self._release_current()
        return context.access.bytes_read - bytes_before

    def close(self) -> None:
        self._release_current()
        while self._kept_open:
            _, file = self._kept_open.popitem()
            file.close()

    def _switch_to(self, number: int) -> OpenFile:
        self._release_current()
        context, file = self._context, self._kept_open.get(number)
        if file is None:
            file = self._open_file(context, number, context.access.open(context.files[number]))
        # Nothing is evicted: in a cycle through more files than fit, the least recently used is the next one needed.
        if len(self._kept_open) < self._open_file_limit:
            self._kept_open[number] = file
        self._current, self._samples_left = file, self._samples_per_open
        return file

    def _release_current(self) -> None:
        file, self._current = self._current, None
        if file is not None:
            file.drop_cache()
            if file.number not in self._kept_open:
                file.close()


class _WholeFileReader(SampleReader):
    """The fast path for local files that are read whole and not decoded. A file costs three system calls."""

    def __init__(self, context: ReadContext) -> None:
        self._files, self._access, self._dataset = context.files, context.access, context.workload.dataset
        self._is_complete = formats.WHOLE_FILE_FORMATS[self._dataset.format].is_complete
        self._buffers = [self._access.buffer[: self._access.transfer_bytes]]

    def read_whole_files(self, samples: Iterable[int]) -> int:
        # Everything is bound to locals, because attribute lookups are a measurable part of reading a cached file.
        get_path, samples_per_file = self._files.__getitem__, self._dataset.num_samples_per_file
        buffers, flags, is_complete = self._buffers, self._access.open_flags, self._is_complete
        open_file, read_into, close_file = os.open, os.readv, os.close
        buffer, capacity, total_bytes = buffers[0], len(buffers[0]), 0
        for sample in samples:
            path = get_path(sample // samples_per_file)
            try:
                descriptor = open_file(path, flags)
                try:
                    count = read_into(descriptor, buffers)
                    if count == capacity or not is_complete(buffer[:count]):
                        count = self._read_rest(LocalHandle(self._access, path, descriptor), count)
                        buffer, capacity = buffers[0], len(buffers[0])
                finally:
                    close_file(descriptor)
            except OSError as error:
                raise self._access.read_error(path, error) from error
            total_bytes += count
        return total_bytes

    read = read_whole_files  # The longer name is the one that reports show for this stage.

    def _read_rest(self, handle: LocalHandle, buffered_bytes: int) -> int:
        data = handle.read_file(buffered_bytes)
        self._buffers[0] = self._access.buffer[: self._access.transfer_bytes]
        if not self._is_complete(data):
            raise _damaged_file_error(handle.path, self._dataset.format, EOFError(TRUNCATED))
        return len(data)
