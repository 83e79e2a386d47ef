"""The table of file formats. A new format needs a writer and a reader here, and its size estimate in `layout`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from unstall.emulate.config.workload import Dataset
from unstall.emulate.data.access import Handle
from unstall.emulate.data.formats import hdf5, parquet, records, whole_files
from unstall.emulate.data.formats.base import NewFile, OpenFile, ReadContext
from unstall.emulate.data.formats.whole_files import WholeFile, WholeFileFormat

WRITERS: dict[str, Callable[[NewFile], None]] = {
    "npz": whole_files.write_npz,
    "npy": whole_files.write_npy,
    "jpeg": whole_files.write_image,
    "png": whole_files.write_image,
    "csv": whole_files.write_csv,
    "synthetic": whole_files.write_placeholder,
    "hdf5": hdf5.write_hdf5,
    "parquet": parquet.write_parquet,
    "tfrecord": records.write_tfrecord,
    "indexed_binary": records.write_indexed_binary,
    "mmap_indexed_binary": records.write_indexed_binary,
}
WHOLE_FILE_FORMATS = {
    "npz": WholeFileFormat(whole_files.is_complete_npz, whole_files.decode_npz),
    "npy": WholeFileFormat(whole_files.is_complete_npy, whole_files.decode_npy),
    "jpeg": WholeFileFormat(whole_files.is_complete_jpeg, whole_files.decode_jpeg, holds_one_sample=True),
    "png": WholeFileFormat(whole_files.is_complete_png, whole_files.decode_png, holds_one_sample=True),
    "csv": WholeFileFormat(whole_files.is_complete_csv, whole_files.decode_csv),
    "tfrecord": WholeFileFormat(records.is_complete_record, records.decode_tfrecord, holds_one_sample=True),
}
_RANDOM_ACCESS_FORMATS: dict[str, type[OpenFile]] = {
    "hdf5": hdf5.Hdf5File,
    "parquet": parquet.ParquetFile,
    "tfrecord": records.TfrecordFile,
    "indexed_binary": records.IndexedFile,
    "mmap_indexed_binary": records.MappedFile,
}


def is_read_whole(dataset: Dataset) -> bool:
    """Return whether reading one sample means reading all of its file."""
    return dataset.num_samples_per_file == 1 if dataset.format == "tfrecord" else dataset.format in WHOLE_FILE_FORMATS


def get_opener(dataset: Dataset) -> Callable[[ReadContext, int, Handle], OpenFile]:
    """Return the constructor of the dataset's open files. It takes a context, a file number and a handle."""
    if is_read_whole(dataset):
        return partial(WholeFile, WHOLE_FILE_FORMATS[dataset.format])
    return _RANDOM_ACCESS_FORMATS[dataset.format]
