"""Refuse a dataset that its format cannot hold. Nothing here touches a store."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.common import units
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Dataset
from unstall.emulate.data import sizes

MAX_FILES, MAX_SUBFOLDERS = 500_000_000, 1_000_000
_MAX_SIDE = 65_500
_MAX_SAMPLE_BYTES = 2**31 - 1024
_HELD_WHOLE = ("jpeg", "png", "tfrecord", "parquet")


def check(dataset: Dataset) -> None:
    """Raises UsageError."""
    sizes.sample_bytes(dataset)
    for problem in _problems(dataset):
        raise UsageError(problem)


def _problems(dataset: Dataset) -> Iterator[str]:
    shape, kind = sizes.mean_shape(dataset), dataset.format
    if "/" in dataset.file_prefix or "\0" in dataset.file_prefix:
        yield f"dataset.file_prefix is {dataset.file_prefix!r}, which cannot start a file's name. Leave out the `/`."
    if dataset.num_files_train + dataset.num_files_eval > MAX_FILES:
        yield f"A dataset can have {MAX_FILES:,} files. Lower dataset.num_files_train."
    if max(dataset.num_subfolders_train, dataset.num_subfolders_eval) > MAX_SUBFOLDERS:
        yield f"A split can have {MAX_SUBFOLDERS:,} subfolders. Lower dataset.num_subfolders_train or _eval."
    if min(shape) < 1 or len(shape) > 16:
        yield f"dataset.record_dims is {list(shape)}. Give up to 16 sizes of at least 1."
    if dataset.record_dims and dataset.record_length_bytes_stdev:
        yield "dataset.record_dims gives an exact shape, so record_length_bytes_stdev cannot apply. Remove one."
    if not 0 <= dataset.compressibility <= 1:
        yield f"dataset.compressibility is {dataset.compressibility}. Give a fraction from 0 to 1."
    if sizes.compression(dataset) not in ("none", "lzf") and not 0 <= dataset.compression_level <= 9:
        yield f"dataset.compression_level is {dataset.compression_level}. Give a level from 0 to 9."
    if kind in _HELD_WHOLE and sizes.sample_bytes(dataset) > _MAX_SAMPLE_BYTES:
        yield f"A {kind} sample can have {units.size(_MAX_SAMPLE_BYTES)}. Lower its size, or use indexed_binary."
    if kind in sizes.IMAGES and (len(shape) != 2 or max(shape) > _MAX_SIDE):
        yield f"A {kind} image cannot have the shape {list(shape)}. Give two record_dims of at most {_MAX_SIDE:,}."
    if kind == "hdf5":
        yield from _hdf5_problems(dataset)
    if kind == "parquet":
        columns = dataset.parquet.columns
        if len({column.name for column in columns}) < len(columns):
            yield "Two of dataset.parquet.columns have the same name. Rename one."
        if min([dataset.parquet.row_group_size, *(column.size for column in columns)]) < 1:
            yield "dataset.parquet.row_group_size and each column's size must be at least 1."


def _hdf5_problems(dataset: Dataset) -> Iterator[str]:
    layout, parts = dataset.hdf5, dataset.hdf5.num_dset_per_record
    if parts < 1 or (parts > 1 and (not dataset.record_dims or dataset.record_dims[0] % parts)):
        yield f"dataset.hdf5.num_dset_per_record is {parts}. Give dataset.record_dims whose first size it divides."
    shape = sizes.hdf5_row(dataset, sizes.mean_shape(dataset))
    if layout.chunk_dims and (len(layout.chunk_dims) != len(shape) + 1 or min(layout.chunk_dims) < 1):
        yield f"dataset.hdf5.chunk_dims needs {len(shape) + 1} sizes of at least 1: samples, then {list(shape)}."
    if layout.max_shape and (
        len(layout.max_shape) != len(shape)
        or any(most is not None and most < side for most, side in zip(layout.max_shape, shape, strict=True))
    ):
        yield f"dataset.hdf5.max_shape cannot hold the shape {list(shape)}. Give sizes as large, or null."
