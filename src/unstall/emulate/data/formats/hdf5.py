"""HDF5: a sample is one row of each `records_*` dataset."""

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

from unstall.common import extras
from unstall.emulate.config.workload import Dataset
from unstall.emulate.data import sizes
from unstall.emulate.data.access import Stream
from unstall.emulate.data.content import PIECE, Draft
from unstall.emulate.data.formats.base import OpenFile, too_few
from unstall.emulate.stores import explained


@cache
def _h5py() -> Any:
    return extras.need("h5py", "formats", "An HDF5 dataset")


def chunks(dataset: Dataset, row: sizes.Shape) -> sizes.Shape | None:
    """The chunk shape that the workload asks for, cut down to the dataset's."""
    wanted = dataset.hdf5.chunk_dims
    if not wanted and dataset.enable_chunking:
        wanted = (1, *[max(1, math.ceil(math.sqrt(dataset.chunk_size)))] * len(row))
    if not wanted:
        return None
    most = (dataset.num_samples_per_file, *(dataset.hdf5.max_shape or row))
    return tuple(min(side, limit or side) for side, limit in zip(wanted, most, strict=True))


def _slabs(shape: sizes.Shape, chunk: sizes.Shape | None, itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of whole chunks and a few megabytes that tile the shape."""
    box = list(chunk or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        box[axis] = min(shape[axis], box[axis] * max(1, 4 * PIECE // (math.prod(box) * itemsize)))
    for corner in itertools.product(*(range(0, side, step) for side, step in zip(shape, box, strict=True))):
        yield tuple(slice(at, min(at + step, side)) for at, step, side in zip(corner, box, shape, strict=True))


def write_hdf5(draft: Draft) -> None:
    """Streamed. HDF5 goes back and forth in its file, so an object is made in the temporary folder first."""
    if draft.out.seekable():
        _write(draft, draft.out)
        draft.out.seek(0, os.SEEK_END)
        return
    with explained("write a file in", tempfile.gettempdir()), tempfile.TemporaryFile() as scratch:
        _write(draft, scratch)
        scratch.seek(0)
        shutil.copyfileobj(scratch, draft.out, PIECE)


def _write(draft: Draft, out: IO[bytes]) -> None:
    dataset, dtype, packed = draft.dataset, sizes.element(draft.dataset), sizes.compression(draft.dataset)
    samples, row = dataset.num_samples_per_file, sizes.hdf5_row(dataset, draft.shape)
    options = {
        "chunks": chunks(dataset, row),
        "maxshape": (samples, *dataset.hdf5.max_shape) if dataset.hdf5.max_shape else None,
        "compression": None if packed == "none" else packed,
        "compression_opts": dataset.compression_level if packed == "gzip" else None,
    }
    # The layout of 1.10, not the newest: the reader's HDF5 may be older than ours.
    with _h5py().File(out, "w", libver=("v110", "v110")) as file:
        for part in range(dataset.hdf5.num_dset_per_record):
            records = file.create_dataset(f"records_{part}", (samples, *row), dtype, track_times=False, **options)
            for slab in _slabs((samples, *row), records.chunks, dtype.itemsize):
                shape = [side.stop - side.start for side in slab]
                records[slab] = draft.content.take(math.prod(shape), dtype).reshape(shape)
        file["records"] = file["records_0"]  # its name in DLIO 2.0
        file.create_dataset("labels", data=np.zeros(samples, np.int64), track_times=False)


class Hdf5File(OpenFile):
    """Of DLIO's current layout, or that of 2.0."""

    _file: Any = None
    _parts: tuple[Any, ...] = ()

    def read(self, row: int) -> Any:
        if not self._parts:
            self.open_hdf5()
        if self.context.decode:
            return [part[row] for part in self._parts]
        return [read_hdf5_chunks(part, row) if part.compression else part[row] for part in self._parts]

    def open_hdf5(self) -> None:
        """Read the metadata."""
        self._file = _h5py().File(Stream(self.handle), "r")
        count = self.context.workload.dataset.hdf5.num_dset_per_record
        names = [f"records_{part}" for part in range(count)] if "records_0" in self._file else ["records"]
        self._parts = tuple(self._file[name] for name in names)
        if (found := min(map(len, self._parts))) < self.context.per_file:
            raise too_few(found, self.context.per_file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


def read_hdf5_chunks(records: Any, row: int) -> list[Any]:
    """Those that hold the row, left compressed."""
    first, *steps = records.chunks
    corners = itertools.product(*(range(0, n, step) for n, step in zip(records.shape[1:], steps, strict=True)))
    return [records.id.read_direct_chunk((row - row % first, *corner)) for corner in corners]
