"""Parquet: a sample is a row, and is read with the rest of its row group."""

from __future__ import annotations

import bisect
import itertools
import math
from functools import cache
from typing import Any

import numpy as np

from unstall.common import extras
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Column, Workload
from unstall.emulate.data import sizes
from unstall.emulate.data.access import Stream
from unstall.emulate.data.content import Content, Draft
from unstall.emulate.data.formats.base import OpenFile, too_few

_LETTERS = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_" * 4, np.uint8)
_NARROW = ("int8", "uint8", "int16", "uint16")
_MOST_ELEMENTS = 2**31 - 1


@cache
def _arrow(module: str = "") -> Any:
    return extras.need("pyarrow" + module, "formats", "A Parquet dataset")


def _values(column: Column, rows: int, content: Content) -> Any:
    arrow, count = _arrow(), rows * column.size
    if column.dtype in ("string", "binary"):
        data = _LETTERS[content.take(count)] if column.dtype == "string" else content.take(count)
        offsets = np.arange(0, count + 1, column.size, dtype=np.int32)
        kind = arrow.type_for_alias(column.dtype)
        return arrow.Array.from_buffers(kind, rows, [None, arrow.py_buffer(offsets), arrow.py_buffer(data)])
    dtype = np.dtype("float32" if column.dtype == "list" else column.dtype)
    data = content.take(count, dtype)
    data = np.packbits(data, bitorder="little") if column.dtype == "bool" else data
    # arrow.array would import pandas, where it is installed, to see whether this is one of its types.
    flat = arrow.Array.from_buffers(arrow.from_numpy_dtype(dtype), count, [None, arrow.py_buffer(data)])
    is_scalar = column.size == 1 and column.dtype != "list"
    return flat if is_scalar else arrow.FixedSizeListArray.from_arrays(flat, column.size)


def write_parquet(draft: Draft) -> None:
    """One row group at a time."""
    dataset, arrow = draft.dataset, _arrow()
    columns = dataset.parquet.columns or (Column(name="data", dtype="uint8", size=math.prod(draft.shape)),)
    group = min(dataset.parquet.row_group_size, _MOST_ELEMENTS // max(column.size for column in columns))
    schema = arrow.schema([(column.name, _values(column, 0, draft.content).type) for column in columns])
    packed = sizes.compression(dataset)
    options = {
        "compression": packed,
        "compression_level": max(1, dataset.compression_level) if packed == "gzip" else None,
        # Parquet widens small integers to 4 bytes, three of them compressible; a dictionary packs them again.
        "use_dictionary": [
            column.name + leaf
            for column in columns
            for leaf in ("", ".list.element", ".list.item")
            if column.dtype in _NARROW
        ],
        "write_statistics": False,
    }
    with _arrow(".parquet").ParquetWriter(draft.out, schema, **options) as writer:
        for start in range(0, dataset.num_samples_per_file, group):
            rows = min(group, dataset.num_samples_per_file - start)
            arrays = [_values(column, rows, draft.content) for column in columns]
            writer.write_table(arrow.Table.from_arrays(arrays, schema=schema), row_group_size=rows)


def selection(workload: Workload) -> list[str] | None:
    """The columns to read; None for all."""
    columns = workload.dataset.parquet.columns
    chosen = list(workload.storage.storage_options.columns) or [column.name for column in columns if column.read]
    if columns and not chosen:
        raise UsageError("Every one of dataset.parquet.columns has `read: false`. Let one be read.")
    return chosen or None


class ParquetFile(OpenFile):
    """The last row group serves the rows that follow in it."""

    _file: Any = None
    _rows = range(0)
    _group: Any = None

    def read(self, row: int) -> Any:
        if row not in self._rows:
            if self._file is None:
                self.open_parquet()
            group = bisect.bisect_right(self._starts, row) - 1
            if self.context.decode:
                self._group = self.decode_row_group(group)
            else:
                self.read_row_group(group)
            self._rows = range(self._starts[group], self._starts[group + 1])
        return self._group

    def forget(self) -> None:
        self._rows, self._group = range(0), None

    def open_parquet(self) -> None:
        """Read the footer."""
        self._file = _arrow(".parquet").ParquetFile(Stream(self.handle), pre_buffer=False)
        self._footer = footer = self._file.metadata
        if footer.num_rows < self.context.per_file:
            raise too_few(footer.num_rows, self.context.per_file)
        counts = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
        self._starts = list(itertools.accumulate(counts, initial=0))
        names = self._file.schema_arrow.names
        self._columns = selection(self.context.workload) or names
        if missing := set(self._columns).difference(names):
            raise ValueError(f"it has no column {min(missing)!r}")
        # A nested column's leaves have its name, then a dot and more.
        known, chosen = set(names), set(self._columns)
        self._leaves = []
        for leaf in range(footer.num_columns):
            name = footer.schema.column(leaf).path
            while name and name not in known:
                name = name.rpartition(".")[0]
            if name in chosen:
                self._leaves.append(leaf)

    def decode_row_group(self, group: int) -> Any:
        """A table of the chosen columns."""
        return self._file.reader.read_row_group(group, column_indices=self._leaves, use_threads=False)

    def read_row_group(self, group: int) -> None:
        """The bytes of the chosen columns, with one read for neighbours."""
        start = end = 0
        for chunk in map(self._footer.row_group(group).column, self._leaves):
            offset = chunk.dictionary_page_offset or chunk.data_page_offset
            if offset != end:
                self.handle.read_range(start, end - start)
                start = offset
            end = offset + chunk.total_compressed_size
        self.handle.read_range(start, end - start)
