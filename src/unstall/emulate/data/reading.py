"""Read samples by their numbers, and count the bytes that it takes."""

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
from unstall.emulate.data import formats, sizes
from unstall.emulate.data.access import REGENERATE, Access, LocalHandle
from unstall.emulate.data.formats import hdf5, parquet
from unstall.emulate.data.formats.base import CUT_SHORT, Context, OpenFile
from unstall.emulate.data.listing import Files

# What the formats' libraries raise for bytes that they cannot make sense of.
_DAMAGE = (
    ValueError, OSError, EOFError, LookupError, SyntaxError, TypeError, RuntimeError, OverflowError, MemoryError,
    struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tokenize.TokenError,
)  # fmt: skip
_MOST_KEPT = 16_384


def _damaged(path: str, kind: str, error: BaseException) -> UnstallError:
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return UnstallError(f"{path} is not a whole {kind} file of this workload: {cause}. {REGENERATE}")


class SampleReader:
    """For one thread of one process. This one reads nothing, as the synthetic format asks."""

    def read(self, samples: Iterable[int]) -> int:
        """Returns the bytes that came from the store. Sample g is number g mod S of file g // S."""
        return 0

    def close(self) -> None:
        """Close the files that are open."""


def reader_for(workload: Workload, files: Files, *, decode: bool) -> SampleReader:
    """Without `decode`, the same bytes are read, but only their framing is checked."""
    dataset = workload.dataset
    if dataset.format == "synthetic":
        return SampleReader()
    if dataset.format == "mmap_indexed_binary" and (workload.reader.odirect or not files.store.is_local):
        raise UsageError("mmap_indexed_binary cannot be read from S3 or with reader.odirect. Use indexed_binary.")
    context = Context(workload, files, Access(files.store, workload.reader), decode)
    reopens = workload.reader.read_type == "on_demand" and _reads_per_opening(workload) == 1
    if not decode and reopens and files.store.is_local and formats.is_read_whole(dataset):
        return _WholeFileReader(context)
    return _FormatReader(context)


def _reads_per_opening(workload: Workload) -> int:
    """How many samples in a row one opening of a file serves."""
    reader, kind = workload.reader, workload.dataset.format
    stays = reader.read_type == "memory" or reader.data_loader == "tensorflow" or kind in ("tfrecord", "parquet")
    return workload.dataset.num_samples_per_file if stays else 1


def amplification(workload: Workload) -> float:
    """The bytes that training reads over the bytes of its samples, as far as the layout tells."""
    dataset, samples = workload.dataset, workload.dataset.num_samples_per_file
    if workload.reader.sample_shuffle == "off" and _reads_per_opening(workload) > 1:
        return 1.0
    if dataset.format == "hdf5":
        chunks = hdf5.chunks(dataset, sizes.hdf5_row(dataset, sizes.mean_shape(dataset)))
        return float(chunks[0]) if chunks else 1.0
    if dataset.format == "parquet":
        return samples / math.ceil(samples / dataset.parquet.row_group_size)
    return float(samples) if dataset.format in ("npz", "npy", "csv") else 1.0


def bytes_per_sample(workload: Workload) -> float:
    """An estimate of what training takes from the storage for each."""
    dataset = workload.dataset
    if dataset.format == "parquet" and dataset.parquet.columns and (chosen := parquet.selection(workload)):
        stored = float(sum(sizes.column_bytes(one) for one in dataset.parquet.columns if one.name in chosen))
    else:
        stored = sizes.file_bytes(dataset) / (1 if dataset.format in sizes.IMAGES else dataset.num_samples_per_file)
    return stored * amplification(workload)


class _FormatReader(SampleReader):
    """Any format, on any store."""

    def __init__(self, context: Context) -> None:
        workload = context.workload
        self._context, self._open = context, formats.opener(workload.dataset)
        self._per_opening, self._reads_left = _reads_per_opening(workload), 0
        self._file: OpenFile | None = None
        self._kept: dict[int, OpenFile] = {}
        # Every reader of the process, for training and for evaluation, has a share of the descriptors.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = _MOST_KEPT if limit < 0 else min(_MOST_KEPT, limit // 4 // max(1, workload.reader.read_threads))
        keeps = workload.reader.read_type == "memory" or workload.dataset.format == "mmap_indexed_binary"
        self._room = share if keeps else 0
        if workload.dataset.format == "parquet":
            parquet.selection(workload)

    def read(self, samples: Iterable[int]) -> int:
        context, per_file = self._context, self._context.workload.dataset.num_samples_per_file
        before = context.access.bytes_read
        for sample in samples:
            number, row = divmod(sample, per_file)
            file = self._file
            try:
                if file is None or file.number != number:
                    file = self._turn_to(number)
                file.read(row)
            except _DAMAGE as error:
                self.close()
                raise _damaged(context.files[number], context.workload.dataset.format, error) from error
            self._reads_left -= 1
            if not self._reads_left:
                self._leave()
        return context.access.bytes_read - before

    def _turn_to(self, number: int) -> OpenFile:
        self._leave()
        context = self._context
        file = self._kept.get(number) or self._open(context, number, context.access.open(context.files[number]))
        # When full, keep the first ones: in a cycle through more files, the least recently used is the next one needed.
        if len(self._kept) < self._room:
            self._kept[number] = file
        self._file, self._reads_left = file, self._per_opening
        return file

    def _leave(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.forget()
            if file.number not in self._kept:
                file.close()

    def close(self) -> None:
        self._leave()
        while self._kept:
            self._kept.popitem()[1].close()


class _WholeFileReader(SampleReader):
    """Local files that are read whole and not decoded: three system calls for each, and next to nothing else."""

    def __init__(self, context: Context) -> None:
        self._files, self._access, self._dataset = context.files, context.access, context.workload.dataset
        self._is_whole = formats.WHOLE[self._dataset.format].is_whole
        self._targets = [self._access.buffer[: self._access.step]]

    def read_whole_files(self, samples: Iterable[int]) -> int:
        path_of, per_file, flags = self._files.__getitem__, self._dataset.num_samples_per_file, self._access.flags
        targets, is_whole, total = self._targets, self._is_whole, 0
        open_file, read_into, close_file = os.open, os.readv, os.close
        buffer, room = targets[0], len(targets[0])
        for sample in samples:
            path = path_of(sample // per_file)
            try:
                descriptor = open_file(path, flags)
                try:
                    count = read_into(descriptor, targets)
                    if count == room or not is_whole(buffer[:count]):
                        count = self._read_rest(LocalHandle(self._access, path, descriptor), count)
                        buffer, room = targets[0], len(targets[0])
                finally:
                    close_file(descriptor)
            except OSError as error:
                raise self._access.failure(path, error) from error
            total += count
        return total

    read = read_whole_files

    def _read_rest(self, handle: LocalHandle, have: int) -> int:
        data = handle.read_file(have)
        self._targets[0] = self._access.buffer[: self._access.step]
        if not self._is_whole(data):
            raise _damaged(handle.path, self._dataset.format, EOFError(CUT_SHORT))
        return len(data)
