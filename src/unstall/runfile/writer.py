"""Write one process's stream. This runs inside the user's processes, so it needs only the standard library."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import json
import os
import re
import resource
import struct
import sys
import threading
import time
from collections import deque
from zlib import crc32

from unstall.runfile import layout

# These keep a block well under `layout.MAX_BLOCK_BYTES`.
_ROWS_PER_BLOCK, _EVENTS_PER_BLOCK = 65_536, 1024
# While writes fail, as on a full disk, a writer keeps this much data for this long before it gives up.
_MAX_UNWRITTEN_BYTES, _MAX_FAILING_SECONDS = 32 << 20, 600
_FINAL_RETRY_PAUSES = (0.02, 0.2)  # seconds before each retry of the last flush, which no later flush can make up for

_USUAL_DESCRIPTOR_LIMIT = 1024
_OPEN_FILES = b"/proc/self/fd"
_HAS_PROC = os.access(_OPEN_FILES, os.F_OK)
_PathBuffer = ctypes.c_char * 4097
_libc = ctypes.PyDLL(None)  # unlike those of `os`, its calls keep the GIL


def host_name() -> str:
    """Return this host's name as it appears in streams and their file names."""
    return re.sub(r"[^A-Za-z0-9.]", "_", os.uname().nodename)[:64]


def find_local_streams(folder: str, kind: str) -> dict[str, int]:
    """Map the file name of each stream of this kind that this host has begun to the pid of its process."""
    try:
        names = os.listdir(folder)
    except OSError:
        return {}
    prefix, pattern = f"{kind}-{host_name()}-", layout.STREAM_NAME + re.escape(layout.STREAM_SUFFIX)
    local_names = (name for name in names if name.startswith(prefix) and re.fullmatch(pattern, name))
    return {name: int(name.removeprefix(prefix).partition("-")[0]) for name in local_names}


class StreamWriter:
    """Collects events and rows in memory, and appends them to the stream's file on `flush`.

    `event` and `add` take no lock and make no system call, so any thread or signal handler may call them.
    Only one thread at a time may flush.
    """

    def __init__(self, folder: str, kind: str, **process: object) -> None:
        self.name = f"{kind}-{host_name()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.rows: dict[layout.Table, list[int]] = {table: [] for table in layout.TABLES}
        """Each table's values, row after row. Packing them in bulk costs a tenth of packing each row as it comes."""
        self.packing = threading.RLock()
        self._packed: list[bytes] = []
        self._events: deque[dict[str, object]] = deque()
        self._path = os.path.join(folder, self.name + layout.STREAM_SUFFIX)
        self._unwritten = bytearray(layout.FILE_HEADER.pack(layout.MAGIC, layout.FORMAT_VERSION))
        self._written_bytes = 0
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
        """Return the size of the packed rows that wait for a flush."""
        return sum(map(len, self._packed))

    def event(self, name: str, /, **fields: object) -> None:
        """Add one event. docs/development.md lists the names, and `events` has the fields."""
        self._events.append({name: fields})
        if name == "end":
            self._has_ended = True

    def add(self, table: layout.Table, *values: int) -> None:
        """Add one row, with its values in the order of the table's columns."""
        self.rows[table] += values

    def pack(self, table: layout.Table) -> None:
        """Pack the table's pending rows into blocks, which take less memory."""
        pending = self.rows[table]
        with self.packing:
            values = pending[:]
            del pending[: len(values)]  # another thread may have added rows since the copy
            data = b"".join(map(table.row.pack, *[iter(values)] * len(table.columns)))
            step = _ROWS_PER_BLOCK * table.row.size
            self._packed += [_pack_block(table.block, data[i : i + step]) for i in range(0, len(data), step)]

    def add_quick(self, source: int, epoch: int, values: list[int]) -> None:
        """Add the start, end and samples of many batches, after the `calls` so far. The caller must hold `packing`."""
        self.pack(layout.CALLS)
        step = len(layout.QUICK_ROW_COLUMNS) * _ROWS_PER_BLOCK
        for start in range(0, len(values), step):
            numbers = [source, epoch, *values[start : start + step]]
            self._packed.append(_pack_block(layout.QUICK_BLOCK, struct.pack(f"<{len(numbers)}q", *numbers)))

    def flush(self) -> None:
        """Append everything that was added to the file. If the write fails, keep the data for the next flush.

        Raise OSError once the kept data is too large or too old, or if the stream has ended.
        """
        # Rows are taken first and written last, so that no row precedes the event that it refers to.
        with self.packing:
            for table in layout.TABLES:
                self.pack(table)
            row_blocks, self._packed = self._packed, []
        self._unwritten += b"".join([*self._take_event_blocks(), *row_blocks])
        pauses = list(_FINAL_RETRY_PAUSES) if self._has_ended else []
        while self._unwritten:
            try:
                self._write_pending()
                self._failing_since = None
            except OSError:
                if pauses:
                    time.sleep(pauses.pop(0))
                elif self._may_retry_later():
                    return
                else:
                    raise

    def _may_retry_later(self) -> bool:
        self._failing_since = self._failing_since or time.monotonic()
        is_recent = time.monotonic() - self._failing_since < _MAX_FAILING_SECONDS
        return is_recent and len(self._unwritten) < _MAX_UNWRITTEN_BYTES and not self._has_ended

    def _write_pending(self) -> None:
        """Write the unwritten bytes. A retry puts the same bytes in the same place, so a partial write does no harm."""
        start, data = self._written_bytes, bytes(self._unwritten)
        end = start + len(data)
        write_at(self._path, start, data)
        if end > self._written_bytes:  # a signal handler may have flushed meanwhile
            del self._unwritten[: end - self._written_bytes]
            self._written_bytes = end

    def _take_event_blocks(self) -> list[bytes]:
        blocks = []
        while count := min(len(self._events), _EVENTS_PER_BLOCK):
            text = json.dumps([self._events.popleft() for _ in range(count)], separators=(",", ":"), ensure_ascii=False)
            blocks.append(_pack_block(layout.EVENTS_BLOCK, text.encode(errors="replace")))
        return blocks


def _pack_block(kind: int, payload: bytes) -> bytes:
    header = layout.BLOCK_HEADER.pack(kind, len(payload), crc32(payload))
    return header + layout.CHECKSUM.pack(crc32(header)) + payload


def write_at(path: str, offset: int, data: bytes) -> None:
    """Write `data` at `offset`, creating the file if that is 0. The file's name must be unique. Raise OSError.

    No descriptor is kept between calls: a program may close all descriptors and reuse their numbers at any moment,
    and a network file system shows the data to other hosts only once the file is closed.
    """
    descriptor = _open_out_of_the_way(path, 0 if offset else os.O_CREAT)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        if _refers_to(descriptor, path):
            os.close(descriptor)  # a network file system reports its errors here


def _open_out_of_the_way(path: str, create_flag: int) -> int:
    """Open the file for writing under a descriptor number that the program is unlikely to reuse meanwhile.

    The program runs whenever a system call releases the GIL. So low numbers are checked and closed with the GIL held,
    and the data goes through a high number, which the kernel gives to the program last.
    """
    low_descriptors: list[int] = []
    try:
        # Otherwise the file could get the number of a closed standard stream, and with it another thread's output.
        for standard in (0, 1, 2):
            if _libc.fcntl(standard, fcntl.F_GETFD) < 0:
                low_descriptors.append(os.open(path, os.O_RDONLY | create_flag, 0o666))
        low_descriptors.append(os.open(path, os.O_WRONLY | create_flag, 0o666))
        # The first high number costs the kernel some milliseconds, which the training loop must not wait for.
        if threading.get_ident() == threading.main_thread().ident:
            return low_descriptors.pop()
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = soft_limit if 0 < soft_limit < _USUAL_DESCRIPTOR_LIMIT else _USUAL_DESCRIPTOR_LIMIT
        high = fcntl.fcntl(low_descriptors[-1], fcntl.F_DUPFD_CLOEXEC, limit * 7 // 8)
        if not _refers_to(high, path):  # the program has closed or reused the low number
            os.close(high)
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return high
    finally:
        for descriptor in low_descriptors:
            if _refers_to(descriptor, path):
                _libc.close(descriptor)


def _refers_to(descriptor: int, path: str) -> bool:
    """Return whether the descriptor is open on a file with this base name. Without /proc, assume that it is."""
    target = _PathBuffer()
    _libc.readlink(b"%s/%d" % (_OPEN_FILES, descriptor), target, ctypes.c_size_t(len(target) - 1))
    return not _HAS_PROC or os.fsencode(os.path.basename(path)) in target.value
