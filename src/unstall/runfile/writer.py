"""Write one process's stream. This runs inside the user's processes: standard library only."""

from __future__ import annotations

import json
import os
import re
import struct
import sys
import threading
import time
from collections import deque
from zlib import crc32

from unstall.runfile import descriptors, layout

_ROWS_PER_BLOCK = 65_536
_EVENTS_PER_BLOCK = 1024
# How much a writer keeps, and for how long, while its file takes nothing.
_MAX_UNWRITTEN_BYTES, _MAX_FAILING_SECONDS = 32 << 20, 600
_PAUSES_AT_END = (0.02, 0.2)  # seconds before each further try, when no later flush will come


def host_name() -> str:
    """This host's, as streams give it."""
    return re.sub(r"[^A-Za-z0-9.]", "_", os.uname().nodename)[:64]


def streams_of(folder: str, kind: str) -> dict[str, int]:
    """The files of this kind that this host's processes have begun, each with its process's id."""
    try:
        names = {name: name.split("-") for name in os.listdir(folder)}
    except OSError:
        return {}
    ours = [kind, host_name()]
    pattern = layout.STREAM_NAME + re.escape(layout.STREAM_SUFFIX)
    return {name: int(n[2]) for name, n in names.items() if n[:2] == ours and re.fullmatch(pattern, name)}


class StreamWriter:
    """Collects events and rows in memory, and appends them to the stream's file on `flush`.

    `event` and `add` take no lock and make no system call, so any thread or signal handler may call them.
    Only one thread at a time may flush.
    """

    def __init__(self, folder: str, kind: str, **process: object) -> None:
        self.name = f"{kind}-{host_name()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.rows: dict[layout.Table, list[int]] = {table: [] for table in layout.TABLES}
        """Each table's values, row after row. Packing them in bulk costs a tenth of packing each row as it comes."""
        self._packed: list[bytes] = []
        self.packing = threading.RLock()
        self._events: deque[dict[str, object]] = deque()
        self._path = os.path.join(folder, self.name + layout.STREAM_SUFFIX)
        self._unwritten = bytearray(layout.FILE_HEADER.pack(layout.MAGIC, layout.FORMAT_VERSION))
        self._written = 0
        self._failing_since: float | None = None
        self._has_ended = False
        now = time.monotonic_ns()
        self.event(
            "process",
            kind=kind,
            host=host_name(),
            pid=os.getpid(),
            python=sys.version.split()[0],
            started=now,
            unix_offset=time.time_ns() - now,
            **process,
        )

    @property
    def packed_bytes(self) -> int:
        """The size of the packed rows that wait for a flush."""
        return sum(map(len, self._packed))

    def event(self, name: str, /, **fields: object) -> None:
        """Add one event; docs/run-format.md lists them."""
        self._events.append({name: fields})
        if name == "end":
            self._has_ended = True

    def add(self, table: layout.Table, *values: int) -> None:
        """Add one row."""
        self.rows[table] += values

    def pack(self, table: layout.Table) -> None:
        """Pack the rows that the table has so far."""
        values = self.rows[table]
        with self.packing:
            taken = values[:]
            del values[: len(taken)]
            rows = b"".join(map(table.row.pack, *[iter(taken)] * len(table.columns)))
            step = _ROWS_PER_BLOCK * table.row.size
            self._packed += [_block(table.block, rows[at : at + step]) for at in range(0, len(rows), step)]

    def add_quick(self, source: int, epoch: int, values: list[int]) -> None:
        """Add the start, end and samples of many batches, behind the `calls` so far. The caller holds `packing`."""
        self.pack(layout.CALLS)
        for at in range(0, len(values), 3 * _ROWS_PER_BLOCK):
            some = values[at : at + 3 * _ROWS_PER_BLOCK]
            self._packed.append(_block(layout.QUICK_BLOCK, struct.pack(f"<{2 + len(some)}q", source, epoch, *some)))

    def flush(self) -> None:
        """Append what was added. What the file does not take is kept for the next flush.

        Raises OSError once that is too much or too old, or if the stream has ended.
        """
        # Rows are taken first and written last, so that no row precedes the event that it refers to.
        with self.packing:
            for table in layout.TABLES:
                self.pack(table)
            tables, self._packed = self._packed, []
        self._unwritten += b"".join([*self._take_events(), *tables])
        pauses = list(_PAUSES_AT_END) if self._has_ended else []
        while self._unwritten:
            try:
                self._write()
                self._failing_since = None
            except OSError:
                if pauses:
                    time.sleep(pauses.pop(0))
                elif self._may_wait():
                    return
                else:
                    raise

    def _may_wait(self) -> bool:
        self._failing_since = self._failing_since or time.monotonic()
        is_recent = time.monotonic() - self._failing_since < _MAX_FAILING_SECONDS
        return is_recent and len(self._unwritten) < _MAX_UNWRITTEN_BYTES and not self._has_ended

    def _write(self) -> None:
        """After a failure the same bytes go to the same place again, so it does not matter how many had arrived."""
        start, data = self._written, bytes(self._unwritten)
        end = start + len(data)
        # No descriptor is kept: programs close and reuse descriptors that they do not own, and a network
        # file system shows the data to other hosts once the file is closed.
        descriptors.write_at(self._path, start, data)
        if end > self._written:  # a signal handler may have flushed meanwhile
            del self._unwritten[: end - self._written]
            self._written = end

    def _take_events(self) -> list[bytes]:
        blocks = []
        while count := min(len(self._events), _EVENTS_PER_BLOCK):
            text = json.dumps([self._events.popleft() for _ in range(count)], separators=(",", ":"), ensure_ascii=False)
            blocks.append(_block(layout.EVENTS_BLOCK, text.encode(errors="replace")))
        return blocks


def _block(kind: int, payload: bytes) -> bytes:
    header = layout.BLOCK_HEADER.pack(kind, len(payload), crc32(payload))
    return header + layout.CHECKSUM.pack(crc32(header)) + payload
