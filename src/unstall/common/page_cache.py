"""Measure the size of a dataset's files and how much of them the page cache holds, and evict them from it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from unstall.common.errors import UsageError

# Asking about every page of a large dataset would take too long, so the cached part is estimated from a sample.
_SAMPLED_FILES = 256
_WINDOWS_PER_FILE = 64
_WINDOW_BYTES = 4 << 20
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))  # mincore() leaves the other bits undefined


class _DataFile(NamedTuple):
    path: str
    size: int


class _Listing(NamedTuple):
    total_bytes: int
    sample: list[_DataFile]


def data_size(path: str) -> int:
    """Return the current size of the file, or of all files in the folder. Raise UsageError if it does not exist."""
    if not os.path.exists(path):
        raise UsageError(f"The data {path} does not exist. Give --data the dataset's file or folder.")
    _list_files.cache_clear()
    return _list_files(path).total_bytes


def evict(path: str) -> None:
    """Ask the kernel to drop the pages of the files under `path`. It keeps those that some process has mapped."""
    for file in _walk_files(path) if sys.platform == "linux" else ():
        evict_file(file.path)


def evict_file(path: str) -> None:
    """Ask Linux to drop the pages of one file. A file that cannot be opened is passed over."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        with contextlib.suppress(OSError):
            os.fdatasync(file)  # pages that are not written yet cannot be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_fraction(path: str) -> float | None:
    """Return the fraction of the files under `path` that is in the page cache.

    The kernel tells only for files that the user owns or may write, so the answer may be None.
    """
    cached_bytes = checked_bytes = 0.0
    for file in _list_files(path).sample if sys.platform == "linux" else ():
        with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as opened:
            if file.size and (os.fstat(opened.fileno()).st_uid == os.geteuid() or os.access(file.path, os.W_OK)):
                cached_bytes += file.size * _resident_fraction(opened.fileno(), file.size)
                checked_bytes += file.size
    return cached_bytes / checked_bytes if checked_bytes else None


def _walk_files(root: str) -> Iterator[_DataFile]:
    """Yield each file under `root` once. Links are followed, since the caches of dataset libraries consist of them."""
    seen, pending = set(), [root]
    while pending:
        with contextlib.suppress(OSError):  # a dangling link, or a folder that the loader cannot read either
            status = os.stat(path := pending.pop())
            if (inode := status.st_dev << 64 | status.st_ino) not in seen:
                seen.add(inode)
                if stat.S_ISDIR(status.st_mode):
                    pending += [os.path.join(path, name) for name in os.listdir(path)]
                elif stat.S_ISREG(status.st_mode):
                    yield _DataFile(path, status.st_size)


@functools.lru_cache(maxsize=16)
def _list_files(root: str) -> _Listing:
    """Return the total size of the files under `root`, and an evenly spread sample of them."""
    total_bytes, stride, sample = 0, 1, []
    for index, file in enumerate(_walk_files(root)):
        total_bytes += file.size
        if index % stride == 0:
            sample.append(file)
            if len(sample) > _SAMPLED_FILES:
                stride, sample = 2 * stride, sample[::2]
    return _Listing(total_bytes, sample)


def _resident_fraction(descriptor: int, size: int) -> float:
    """Return the fraction of an open file's pages that is in memory, by mincore(). Raise OSError if it fails."""
    libc = _load_libc()
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError
    try:
        page_flags = b""
        for offset in range(0, size, max(size // _WINDOWS_PER_FILE // _WINDOW_BYTES, 1) * _WINDOW_BYTES):
            window = min(_WINDOW_BYTES, size - offset)
            flags = ctypes.create_string_buffer(-(-window // mmap.PAGESIZE))
            if libc.mincore(address + offset, window, flags):
                raise OSError
            page_flags += flags.raw
        return page_flags.translate(_LOWEST_BIT).count(1) / len(page_flags)
    finally:
        libc.munmap(address, size)


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mincore.argtypes = [pointer, size, pointer]
    libc.munmap.argtypes = [pointer, size]
    return libc
