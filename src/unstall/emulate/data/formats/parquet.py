"""The Parquet format, in which a sample is a row, and is read together with the rest of its row group."""

from __future__ import annotations

import bisect
import itertools
import math
from functools import cache
from typing import Any

import numpy as np

from unstall.common.errors import UsageError
from unstall.common.extras import import_extra
from unstall.emulate.config.workload import Column, Workload
from unstall.emulate.data import layout
from unstall.emulate.data.access import Stream
from unstall.emulate.data.formats.base import NewFile, OpenFile, RandomContent

_LETTER_BY_BYTE = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_" * 4, np.uint8)
_NARROW_TYPES = ("int8", "uint8", "int16", "uint16")
_MAX_ARRAY_ELEMENTS = 2**31 - 1  # Arrow's offsets have 32 bits.


def selected_columns(workload: Workload) -> list[str] | None:
    """Return the names of the columns to read, or None for all."""
    columns = workload.dataset.parquet.columns
    selected = list(workload.storage.storage_options.columns) or [column.name for column in columns if column.read]
    if columns and not selected:
        raise UsageError("Every one of dataset.parquet.columns has `read: false`. Let one be read.")
    return selected or None


def write_parquet(file: NewFile) -> None:
    """Write the file one row group at a time."""
    dataset, arrow = file.dataset, _import_arrow()
    columns = dataset.parquet.columns or (Column(name="data", dtype="uint8", size=math.prod(file.sample_shape)),)
    group_rows = min(dataset.parquet.row_group_size, _MAX_ARRAY_ELEMENTS // max(column.size for column in columns))
    schema = arrow.schema([(column.name, _generate_column(column, 0, file.content).type) for column in columns])
    compression = layout.effective_compression(dataset)
    # Parquet widens small integers to 4 bytes, of which most are compressible. A dictionary packs them again.
    narrow_names = [column.name for column in columns if column.dtype in _NARROW_TYPES]
    options = {
        "compression": compression,
        "compression_level": max(1, dataset.compression_level) if compression == "gzip" else None,
        "use_dictionary": [name + leaf for name in narrow_names for leaf in ("", ".list.element", ".list.item")],
        "write_statistics": False,
    }
    with _import_arrow(".parquet").ParquetWriter(file.output, schema, **options) as writer:
        for start in range(0, dataset.num_samples_per_file, group_rows):
            rows = min(group_rows, dataset.num_samples_per_file - start)
            arrays = [_generate_column(column, rows, file.content) for column in columns]
            writer.write_table(arrow.Table.from_arrays(arrays, schema=schema), row_group_size=rows)


class ParquetFile(OpenFile):
    """A Parquet file that keeps the row group that was read last, for the rows that follow in it."""

    _file: Any = None
    _loaded_rows = range(0)
    _table: Any = None

    def read(self, row: int) -> Any:
        if row not in self._loaded_rows:
            if self._file is None:
                self.open_parquet()
            group = bisect.bisect_right(self._group_starts, row) - 1
            if self.context.decode:
                self._table = self.decode_row_group(group)
            else:
                self.read_row_group(group)
            self._loaded_rows = range(self._group_starts[group], self._group_starts[group + 1])
        return self._table

    def drop_cache(self) -> None:
        self._loaded_rows, self._table = range(0), None

    def open_parquet(self) -> None:
        """Read the footer, and find the row groups and the selected columns in it."""
        self._file = _import_arrow(".parquet").ParquetFile(Stream(self.handle), pre_buffer=False)
        self._footer = footer = self._file.metadata
        self.context.check_sample_count(footer.num_rows)
        row_counts = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
        self._group_starts = list(itertools.accumulate(row_counts, initial=0))
        names = set(self._file.schema_arrow.names)
        selected = set(selected_columns(self.context.workload) or names)
        if missing := selected - names:
            raise ValueError(f"it has no column {min(missing)!r}")
        self._leaves = []
        for leaf in range(footer.num_columns):
            name = footer.schema.column(leaf).path
            while name and name not in names:  # The path of a nested column's leaf is its name, a dot, and more.
                name = name.rpartition(".")[0]
            if name in selected:
                self._leaves.append(leaf)

    def decode_row_group(self, group: int) -> Any:
        """Return a table of the selected columns."""
        return self._file.reader.read_row_group(group, column_indices=self._leaves, use_threads=False)

    def read_row_group(self, group: int) -> None:
        """Read the bytes of the selected columns, with one read for each run of adjacent columns."""
        start = end = 0
        for chunk in map(self._footer.row_group(group).column, self._leaves):
            offset = chunk.dictionary_page_offset or chunk.data_page_offset
            if offset != end:
                self.handle.read_range(start, end - start)
                start = offset
            end = offset + chunk.total_compressed_size
        self.handle.read_range(start, end - start)


@cache
def _import_arrow(submodule: str = "") -> Any:
    return import_extra("pyarrow" + submodule, "formats", "A Parquet dataset")


def _generate_column(column: Column, rows: int, content: RandomContent) -> Any:
    arrow, count = _import_arrow(), rows * column.size
    if column.dtype in ("string", "binary"):
        data = _LETTER_BY_BYTE[content.take(count)] if column.dtype == "string" else content.take(count)
        offsets = np.arange(0, count + 1, column.size, dtype=np.int32)
        buffers = [None, arrow.py_buffer(offsets), arrow.py_buffer(data)]
        return arrow.Array.from_buffers(arrow.type_for_alias(column.dtype), rows, buffers)
    dtype = np.dtype("float32" if column.dtype == "list" else column.dtype)
    data = content.take(count, dtype)
    if column.dtype == "bool":
        data = np.packbits(data, bitorder="little")
    # `arrow.array` would import pandas, where it is installed, to see whether the data is one of its types.
    flat = arrow.Array.from_buffers(arrow.from_numpy_dtype(dtype), count, [None, arrow.py_buffer(data)])
    is_scalar = column.size == 1 and column.dtype != "list"
    return flat if is_scalar else arrow.FixedSizeListArray.from_arrays(flat, column.size)
