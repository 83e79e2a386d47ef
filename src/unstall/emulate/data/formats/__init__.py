"""How each format is written and read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from unstall.emulate.config.workload import Dataset
from unstall.emulate.data.access import Handle
from unstall.emulate.data.content import Draft
from unstall.emulate.data.formats import arrays, hdf5, images, indexed, parquet, text, tfrecord
from unstall.emulate.data.formats.base import Context, OpenFile, Whole, WholeFile

WRITERS: dict[str, Callable[[Draft], None]] = {
    "npz": arrays.write_npz,
    "npy": arrays.write_npy,
    "hdf5": hdf5.write_hdf5,
    "jpeg": images.write_image,
    "png": images.write_image,
    "csv": text.write_csv,
    "tfrecord": tfrecord.write_tfrecord,
    "indexed_binary": indexed.write_indexed,
    "mmap_indexed_binary": indexed.write_indexed,
    "synthetic": text.write_position,
    "parquet": parquet.write_parquet,
}
WHOLE = {
    "npz": Whole(arrays.is_whole_npz, arrays.decode_npz),
    "npy": Whole(arrays.is_whole_npy, arrays.decode_npy),
    "jpeg": Whole(images.is_whole_jpeg, images.decode_jpeg, one_sample=True),
    "png": Whole(images.is_whole_png, images.decode_png, one_sample=True),
    "csv": Whole(text.is_whole_csv, text.decode_csv),
    "tfrecord": Whole(tfrecord.is_whole_record, tfrecord.decode_tfrecord, one_sample=True),
}
_IN_PARTS: dict[str, type[OpenFile]] = {
    "hdf5": hdf5.Hdf5File,
    "tfrecord": tfrecord.TfrecordFile,
    "indexed_binary": indexed.IndexedFile,
    "mmap_indexed_binary": indexed.MappedFile,
    "parquet": parquet.ParquetFile,
}


def is_read_whole(dataset: Dataset) -> bool:
    """Whether a sample takes all of its file."""
    return dataset.num_samples_per_file == 1 if dataset.format == "tfrecord" else dataset.format in WHOLE


def opener(dataset: Dataset) -> Callable[[Context, int, Handle], OpenFile]:
    """What makes an open file of a handle, given the file's number."""
    return partial(WholeFile, WHOLE[dataset.format]) if is_read_whole(dataset) else _IN_PARTS[dataset.format]
