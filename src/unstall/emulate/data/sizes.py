"""How large samples and files are. Nothing here touches a store."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Column, Dataset, Split

Shape = tuple[int, ...]

IMAGES = ("jpeg", "png")
INDEXED = ("indexed_binary", "mmap_indexed_binary")
_COMPRESSIONS = {"npz": ("zip",), "hdf5": ("gzip", "lzf"), "csv": ("gzip", "bz2", "zip", "xz"), "parquet": ("gzip",)}
_COLUMN_BYTES = {
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "list": 4,
    "string": 1,
    "binary": 1,
    "bool": 1,
}
_FILE_OVERHEAD = {"npz": 490, "npy": 128, "hdf5": 2048, "jpeg": 330, "png": 70, "parquet": 500}
_SAMPLE_OVERHEAD = {"npz": 8, "hdf5": 8, "tfrecord": 75, "indexed_binary": 16, "mmap_indexed_binary": 16}
_JPEG_SHARE = 0.56
_DRAWS = 1 << 16


def element(dataset: Dataset) -> np.dtype[np.generic]:
    """The type of a sample's elements. Images and Parquet's default column are always bytes."""
    try:
        dtype = np.dtype(dataset.record_element_type)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise UsageError(
            f"dataset.record_element_type is {dataset.record_element_type!r}. Give a NumPy number type, such as uint8."
        )
    return np.dtype("uint8") if dataset.format in (*IMAGES, "parquet") else dtype


def column_bytes(column: Column) -> int:
    """In one row."""
    if column.dtype not in _COLUMN_BYTES:
        raise UsageError(
            f"The Parquet column {column.name!r} has dtype {column.dtype!r}. Use one of: {', '.join(_COLUMN_BYTES)}."
        )
    return _COLUMN_BYTES[column.dtype] * column.size


def compression(dataset: Dataset) -> str:
    """`none` where the format does not have the one that is asked for."""
    return dataset.compression if dataset.compression in _COMPRESSIONS.get(dataset.format, ()) else "none"


def mean_shape(dataset: Dataset) -> Shape:
    """A sample's, when there is no spread."""
    return dataset.record_dims or (max(1, math.isqrt(int(dataset.record_length_bytes))),) * 2


def _side_spread(dataset: Dataset) -> float:
    stdev = 0 if dataset.record_dims else dataset.record_length_bytes_stdev
    return stdev / 2 / math.sqrt(max(1, dataset.record_length_bytes))


def shapes(dataset: Dataset) -> Callable[[int], Shape]:
    """A sample's shape by its file's position, counting training files first. The draws are DLIO's."""
    mean, spread = mean_shape(dataset), _side_spread(dataset)
    if not spread:
        return lambda _: mean
    generator = np.random.RandomState(dataset.seed % 2**32)
    sides = np.empty((dataset.num_files_train + dataset.num_files_eval, 2), np.uint32)
    for start in range(0, len(sides), _DRAWS):
        part = sides[start : start + _DRAWS]
        part[:] = generator.normal(mean[0], spread, part.shape).clip(1, 2**32 - 1)
    return lambda position: tuple(sides[position].tolist())


def hdf5_row(dataset: Dataset, shape: Shape) -> Shape:
    """The part of a sample that each of an HDF5 file's datasets holds."""
    if not dataset.record_dims:
        return shape
    first = shape[0] // dataset.hdf5.num_dset_per_record
    return shape[1:] if first == 1 else (first, *shape[1:])


def sample_bytes(dataset: Dataset) -> float:
    """The mean size of a sample once it is decoded."""
    if dataset.format == "parquet" and dataset.parquet.columns:
        return float(sum(map(column_bytes, dataset.parquet.columns)))
    return float(math.prod(mean_shape(dataset)) * element(dataset).itemsize)


def drawn_bytes(dataset: Dataset) -> float:
    """The mean of the samples as they are drawn. No side falls below 1, so a wide spread raises it."""
    spread, side = _side_spread(dataset), mean_shape(dataset)[0]
    if not spread or (dataset.format == "parquet" and dataset.parquet.columns):
        return sample_bytes(dataset)
    least = NormalDist().cdf(limit := (1 - side) / spread)
    mean_side = least + side * (1 - least) + spread * NormalDist().pdf(limit)
    return mean_side**2 * element(dataset).itemsize


def file_bytes(dataset: Dataset) -> float:
    """An estimate of a file with its indexes."""
    sample, samples = drawn_bytes(dataset), dataset.num_samples_per_file
    if dataset.format == "synthetic":
        return len(str(dataset.num_files_train))
    if dataset.format in IMAGES:
        samples = 1
    if dataset.format == "csv" and compression(dataset) == "none":
        dtype = element(dataset)
        digits = {"b": 2, "f": 19.3 if dtype.itemsize == 8 else 10.6}.get(dtype.kind, 2.35 * dtype.itemsize + 1.22)
        sample *= digits / dtype.itemsize
    elif dataset.format == "jpeg" or compression(dataset) != "none":
        sample *= (1 - dataset.compressibility) * {"jpeg": _JPEG_SHARE, "csv": 1.3}.get(dataset.format, 1)
    return _FILE_OVERHEAD.get(dataset.format, 0) + samples * (sample + _SAMPLE_OVERHEAD.get(dataset.format, 0))


def dataset_bytes(dataset: Dataset, split: Split) -> int:
    """An estimate of the split's files together."""
    return round(dataset.files(split) * file_bytes(dataset))
