"""The HDF5 format, in which a sample is one row of each `records_N` dataset."""

from __future__ import annotations

import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import IO, Any

import numpy as np

from unstall.common.extras import import_extra
from unstall.emulate.config.workload import Dataset
from unstall.emulate.data import layout
from unstall.emulate.data.access import Stream
from unstall.emulate.data.formats.base import PIECE_BYTES, NewFile, OpenFile
from unstall.emulate.data.layout import Shape
from unstall.emulate.storage import explain_errors

_SLAB_BYTES = 4 * PIECE_BYTES  # Each write through h5py has a high fixed cost.


def chunk_shape(dataset: Dataset, row_shape: Shape) -> Shape | None:
    """Return the chunk shape that the workload asks for, cut down to fit. Its first size counts samples."""
    wanted = dataset.hdf5.chunk_dims
    if not wanted and dataset.enable_chunking:
        wanted = (1, *[max(1, math.ceil(math.sqrt(dataset.chunk_size)))] * len(row_shape))
    if not wanted:
        return None
    limits = (dataset.num_samples_per_file, *(dataset.hdf5.max_shape or row_shape))
    return tuple(min(side, limit or side) for side, limit in zip(wanted, limits, strict=True))


def write_hdf5(file: NewFile) -> None:
    """Write the file in slabs. HDF5 seeks while it writes, so an S3 object is built in a temporary file first."""
    if file.output.seekable():
        _write_datasets(file, file.output)
        file.output.seek(0, os.SEEK_END)
        return
    with explain_errors("write a file in", tempfile.gettempdir()), tempfile.TemporaryFile() as scratch:
        _write_datasets(file, scratch)
        scratch.seek(0)
        shutil.copyfileobj(scratch, file.output, PIECE_BYTES)


class Hdf5File(OpenFile):
    """An HDF5 file in DLIO's current layout, or in that of DLIO 2.0."""

    _file: Any = None
    _datasets: tuple[Any, ...] = ()

    def read(self, row: int) -> Any:
        if not self._datasets:
            self.open_hdf5()
        if self.context.decode:
            return [records[row] for records in self._datasets]
        return [read_hdf5_chunks(records, row) if records.compression else records[row] for records in self._datasets]

    def open_hdf5(self) -> None:
        """Read the file's metadata."""
        self._file = _import_h5py().File(Stream(self.handle), "r")
        parts = self.context.workload.dataset.hdf5.num_dset_per_record
        names = [f"records_{part}" for part in range(parts)] if "records_0" in self._file else ["records"]
        self._datasets = tuple(self._file[name] for name in names)
        self.context.check_sample_count(min(map(len, self._datasets)))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


def read_hdf5_chunks(records: Any, row: int) -> list[Any]:
    """Read the chunks that hold a row, without decompressing them."""
    rows_per_chunk, *chunk_sides = records.chunks
    corners = _tile_corners(records.shape[1:], chunk_sides)
    return [records.id.read_direct_chunk((row - row % rows_per_chunk, *corner)) for corner in corners]


@cache
def _import_h5py() -> Any:
    return import_extra("h5py", "formats", "An HDF5 dataset")


def _write_datasets(file: NewFile, output: IO[bytes]) -> None:
    dataset = file.dataset
    dtype, compression = layout.element_type(dataset), layout.effective_compression(dataset)
    samples, row_shape = dataset.num_samples_per_file, layout.hdf5_row_shape(dataset, file.sample_shape)
    options = {
        "chunks": chunk_shape(dataset, row_shape),
        "maxshape": (samples, *dataset.hdf5.max_shape) if dataset.hdf5.max_shape else None,
        "compression": None if compression == "none" else compression,
        "compression_opts": dataset.compression_level if compression == "gzip" else None,
    }
    # This is the layout of HDF5 1.10 and not the newest, because the reader's library may be older than ours.
    with _import_h5py().File(output, "w", libver=("v110", "v110")) as root:
        for part in range(dataset.hdf5.num_dset_per_record):
            records = root.create_dataset(f"records_{part}", (samples, *row_shape), dtype, track_times=False, **options)
            for slab in _split_into_slabs(records.shape, records.chunks, dtype.itemsize):
                slab_shape = [side.stop - side.start for side in slab]
                records[slab] = file.content.take(math.prod(slab_shape), dtype).reshape(slab_shape)
        root["records"] = root["records_0"]  # DLIO 2.0 reads this name.
        root.create_dataset("labels", data=np.zeros(samples, np.int64), track_times=False)


def _split_into_slabs(shape: Shape, chunk: Shape | None, element_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Tile the shape with boxes of whole chunks that have about `_SLAB_BYTES` each."""
    box = list(chunk or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        box[axis] = min(shape[axis], box[axis] * max(1, _SLAB_BYTES // (math.prod(box) * element_bytes)))
    for corner in _tile_corners(shape, box):
        yield tuple(slice(start, min(start + step, side)) for start, step, side in zip(corner, box, shape, strict=True))


def _tile_corners(shape: Shape, tile: list[int]) -> Iterator[Shape]:
    return itertools.product(*(range(0, side, step) for side, step in zip(shape, tile, strict=True)))
