"""Read the bytes of local files and S3 objects into a reused buffer, optionally with direct I/O, and count them."""

from __future__ import annotations

import errno
import io
import mmap
import os
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Reader
from unstall.emulate.storage import S3Store, Store, storage_error

_DIRECT_IO_ALIGNMENT = 4096
_MAX_READ_BYTES = 1 << 30  # Linux reads less than 2 GiB in one call.
_INITIAL_BUFFER_BYTES = 1 << 20


def _align_up(size: int) -> int:
    return -(-size // _DIRECT_IO_ALIGNMENT) * _DIRECT_IO_ALIGNMENT


class FileAccess:
    """Opens files for one thread, and owns their buffer: the result of a read is valid until the next read."""

    def __init__(self, store: Store, reader: Reader) -> None:
        self.store = store
        self.is_direct = reader.odirect
        self.bytes_read = 0
        if self.is_direct and not (store.is_local and hasattr(os, "O_DIRECT")):
            raise UsageError(f"reader.odirect needs a file system on Linux, and {store.root} is not. Turn it off.")
        self.open_flags = os.O_RDONLY | (os.O_DIRECT if self.is_direct else 0)
        transfer_bytes = min(reader.transfer_size or _MAX_READ_BYTES, _MAX_READ_BYTES)
        self.transfer_bytes = _align_up(transfer_bytes) if self.is_direct else transfer_bytes
        """The most that one system call or request reads."""
        self.buffer = memoryview(b"")
        self.reserve(_INITIAL_BUFFER_BYTES)

    def reserve(self, length: int, keep: int = 0) -> memoryview:
        """Return the first `length` bytes of the buffer. If it has to grow, its first `keep` bytes are preserved."""
        if length > len(self.buffer):
            # A mapping is aligned as direct I/O needs, and takes memory only where it is used.
            grown = memoryview(mmap.mmap(-1, _align_up(length * 2), flags=mmap.MAP_PRIVATE))
            if keep:
                grown[:keep] = self.buffer[:keep]
            self.buffer = grown
        return self.buffer[:length]

    def open(self, path: str) -> Handle:
        """Open a file. An S3 object causes no request until it is read."""
        if isinstance(self.store, S3Store):
            return RemoteHandle(self, path, self.store)
        try:
            return LocalHandle(self, path, os.open(path, self.open_flags))
        except OSError as error:
            raise self.read_error(path, error) from error

    def read_error(self, path: str, error: OSError) -> UnstallError:
        """Build the error that tells the user why a file cannot be read."""
        if self.is_direct and error.errno == errno.EINVAL:
            return UnstallError(f"The file system of {path} has no direct I/O. Turn reader.odirect off.")
        if error.errno == errno.ENOENT:
            return UnstallError(f"{path} is missing. Run with ++workload.workflow.generate_data=true to make it.")
        return storage_error("read", path, error)


class Handle(ABC):
    """An open local file or S3 object."""

    access: FileAccess
    path: str

    @cached_property
    def size(self) -> int:
        return self._query_size()

    def read_range(self, offset: int, length: int) -> memoryview:
        """Read exactly this range, or raise EOFError."""
        # A damaged index can ask for more than there is memory, so a long range is checked before it is read.
        is_too_long = length > _INITIAL_BUFFER_BYTES and offset + length > self.size
        data = b"" if is_too_long else self._fetch(offset, length)
        if len(data) < length:
            raise EOFError(f"it ends before byte {offset + length:,}")
        return memoryview(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill the target from the offset on, or raise EOFError."""
        target[:] = self.read_range(offset, len(target))

    @abstractmethod
    def read_file(self) -> memoryview:
        """Read the whole file."""

    @abstractmethod
    def close(self) -> None:
        """Close the file. Closing it again does nothing."""

    @abstractmethod
    def _query_size(self) -> int: ...

    @abstractmethod
    def _fetch(self, offset: int, length: int) -> memoryview | bytes: ...


class LocalHandle(Handle):
    """A file descriptor."""

    def __init__(self, access: FileAccess, path: str, descriptor: int) -> None:
        self.access, self.path, self.descriptor = access, path, descriptor

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.access.is_direct or self._fill(target, offset, len(target)) < len(target):
            super().read_into(offset, target)

    def read_file(self, buffered_bytes: int = 0) -> memoryview:
        """Read the whole file, of which the first `buffered_bytes` are already in the buffer."""
        size = max(self._query_size(), buffered_bytes)
        target = self.access.reserve(_align_up(size), keep=buffered_bytes)
        return target[: buffered_bytes + self._fill(target[buffered_bytes:], buffered_bytes, size - buffered_bytes)]

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def _query_size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def _fetch(self, offset: int, length: int) -> memoryview:
        padding = offset % _DIRECT_IO_ALIGNMENT if self.access.is_direct else 0
        target = self.access.reserve(_align_up(padding + length) if self.access.is_direct else length)
        return target[padding : min(padding + length, self._fill(target, offset - padding, padding + length))]

    def _fill(self, target: memoryview, offset: int, min_bytes: int) -> int:
        """Read until the target has at least `min_bytes` or the file ends, and return the bytes read."""
        access, filled = self.access, 0
        try:
            while filled < min_bytes:
                count = os.preadv(self.descriptor, [target[filled : filled + access.transfer_bytes]], offset + filled)
                filled += count
                # An unaligned direct read has reached the end of the file, and one more would be refused.
                if not count or (access.is_direct and count % _DIRECT_IO_ALIGNMENT):
                    break
        except OSError as error:
            raise access.read_error(self.path, error) from error
        access.bytes_read += filled
        return filled


class RemoteHandle(Handle):
    """An S3 object. Each read is one request or more."""

    def __init__(self, access: FileAccess, path: str, store: S3Store) -> None:
        self.access, self.path, self._store = access, path, store

    def read_file(self) -> memoryview:
        if self.access.transfer_bytes < _MAX_READ_BYTES:
            return self.read_range(0, self.size)
        data = self._store.read(self.path)
        self.access.bytes_read += len(data)
        return memoryview(data)

    def close(self) -> None:
        pass

    def _query_size(self) -> int:
        size = self._store.size(self.path)
        if size is None:
            raise self.access.read_error(self.path, OSError(errno.ENOENT, ""))
        return size

    def _fetch(self, offset: int, length: int) -> bytes:
        end, step = offset + length, self.access.transfer_bytes
        starts = range(offset, end, step)
        data = b"".join(self._store.read(self.path, start, min(start + step, end)) for start in starts)
        self.access.bytes_read += len(data)
        return data


class Stream(io.RawIOBase):
    """Wraps a handle as the file object that h5py and pyarrow take, so that their reads are counted too."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._size, self._position = handle, handle.size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._handle.read_into(self._position, target)
        self._position += len(target)
        return len(target)
