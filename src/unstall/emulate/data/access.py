"""One reader's way to the bytes of files: a reused buffer, direct I/O, and a count of what was read."""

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
from unstall.emulate.s3 import S3Store
from unstall.emulate.stores import Store, failure

ALIGNMENT = 4096
_LONGEST_READ = 1 << 30
_FIRST_BUFFER = 1 << 20
REGENERATE = "Delete it and generate the data again, or correct the workload's dataset keys."


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


class Access:
    """For one thread. What a read returns is valid until the next one."""

    def __init__(self, store: Store, reader: Reader) -> None:
        self.store, self.direct, self.bytes_read = store, reader.odirect, 0
        if self.direct and not (store.is_local and hasattr(os, "O_DIRECT")):
            raise UsageError(f"reader.odirect needs a file system on Linux, and {store.root} is not. Turn it off.")
        self.flags = os.O_RDONLY | (os.O_DIRECT if self.direct else 0)
        step = min(reader.transfer_size or _LONGEST_READ, _LONGEST_READ)
        self.step = _aligned(step) if self.direct else step
        """The most that one call reads."""
        self.buffer = memoryview(b"")
        self.reserve(_FIRST_BUFFER)

    def reserve(self, length: int, keep: int = 0) -> memoryview:
        """That much of the buffer. A mapping is aligned as direct I/O needs, and takes memory only where used."""
        if length > len(self.buffer):
            grown = memoryview(mmap.mmap(-1, _aligned(length * 2), flags=mmap.MAP_PRIVATE))
            if keep:
                grown[:keep] = self.buffer[:keep]
            self.buffer = grown
        return self.buffer[:length]

    def open(self, path: str) -> Handle:
        """An object is not asked for until it is read."""
        if isinstance(self.store, S3Store):
            return RemoteHandle(self, path, self.store)
        try:
            return LocalHandle(self, path, os.open(path, self.flags))
        except OSError as error:
            raise self.failure(path, error) from error

    def failure(self, path: str, error: OSError) -> UnstallError:
        """What to raise in its place."""
        if self.direct and error.errno == errno.EINVAL:
            return UnstallError(f"The file system of {path} has no direct I/O. Turn reader.odirect off.")
        if error.errno == errno.ENOENT:
            return UnstallError(f"{path} is missing. Run with ++workload.workflow.generate_data=true to make it.")
        return failure("read", path, error)


class Handle(ABC):
    """An open file."""

    def __init__(self, access: Access, path: str) -> None:
        self.access, self.path = access, path

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return self._size()

    def read_range(self, offset: int, length: int) -> memoryview:
        """Raises EOFError if the file ends first."""
        # A damaged index can ask for more than there is memory, so a long range is checked before it is read.
        data = b"" if length > _FIRST_BUFFER and offset + length > self.size else self._fetch(offset, length)
        if len(data) < length:
            raise EOFError(f"it ends before byte {offset + length:,}")
        return memoryview(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        """The range must be within the file."""
        target[:] = self.read_range(offset, len(target))

    @abstractmethod
    def read_file(self) -> memoryview:
        """All of it."""

    @abstractmethod
    def close(self) -> None:
        """More than once is harmless."""

    @abstractmethod
    def _size(self) -> int: ...

    @abstractmethod
    def _fetch(self, offset: int, length: int) -> memoryview | bytes: ...


class LocalHandle(Handle):
    """A descriptor."""

    def __init__(self, access: Access, path: str, descriptor: int) -> None:
        self.access, self.path, self.descriptor = access, path, descriptor

    def _size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def _fill(self, target: memoryview, offset: int, enough: int) -> int:
        access, done = self.access, 0
        try:
            while done < enough and (
                count := os.preadv(self.descriptor, [target[done : done + access.step]], offset + done)
            ):
                done += count
                if access.direct and count % ALIGNMENT:  # the file's end; a read from there would be refused
                    break
        except OSError as error:
            raise access.failure(self.path, error) from error
        access.bytes_read += done
        return done

    def _fetch(self, offset: int, length: int) -> memoryview:
        lead = offset % ALIGNMENT if self.access.direct else 0
        target = self.access.reserve(_aligned(lead + length) if self.access.direct else length)
        return target[lead : min(lead + length, self._fill(target, offset - lead, lead + length))]

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.access.direct or self._fill(target, offset, len(target)) < len(target):
            super().read_into(offset, target)

    def read_file(self, have: int = 0) -> memoryview:
        """`have` bytes of it are in the buffer already."""
        size = max(self._size(), have)
        target = self.access.reserve(_aligned(size), keep=have)
        return target[: have + self._fill(target[have:], have, size - have)]

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)


class RemoteHandle(Handle):
    """An object, of which each read is a request."""

    def __init__(self, access: Access, path: str, store: S3Store) -> None:
        self.access, self.path, self._store = access, path, store

    def _size(self) -> int:
        size = self._store.size(self.path)
        if size is None:
            raise self.access.failure(self.path, OSError(errno.ENOENT, ""))
        return size

    def _fetch(self, offset: int, length: int) -> bytes:
        end, step = offset + length, self.access.step
        data = b"".join(self._store.read(self.path, at, min(at + step, end)) for at in range(offset, end, step))
        self.access.bytes_read += len(data)
        return data

    def read_file(self) -> memoryview:
        if self.access.step < _LONGEST_READ:
            return self.read_range(0, self.size)
        data = self._store.read(self.path)
        self.access.bytes_read += len(data)
        return memoryview(data)

    def close(self) -> None:
        pass


class Stream(io.RawIOBase):
    """A handle as the file object that h5py and pyarrow take, so that their reads are counted too."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._size, self._position = handle, handle.size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._handle.read_into(self._position, target)
        self._position += len(target)
        return len(target)
