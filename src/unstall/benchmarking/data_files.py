"""The dataset's own files: their size, and how much of them the page cache holds."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
from collections.abc import Iterator

from unstall.common.errors import UsageError

# Residency is estimated from a part of a large dataset.
_CHECKED_FILES, _WINDOWS, _WINDOW_BYTES = 256, 64, 4 << 20
_LOW_BIT = bytes(number & 1 for number in range(256))


def walk(path: str) -> Iterator[tuple[str, int]]:
    """Each file under `path` once, with its size. Links are followed, as dataset caches are made of them."""
    seen, waiting = set(), [path]
    while waiting:
        with contextlib.suppress(OSError):  # a dangling link, or a folder that the loader cannot read either
            status = os.stat(current := waiting.pop())
            if (identity := status.st_dev << 64 | status.st_ino) not in seen:
                seen.add(identity)
                if stat.S_ISDIR(status.st_mode):
                    waiting += [os.path.join(current, name) for name in os.listdir(current)]
                elif stat.S_ISREG(status.st_mode):
                    yield current, status.st_size


@functools.lru_cache(maxsize=16)
def _listing(path: str) -> tuple[int, list[tuple[str, int]]]:
    """The size, and an even choice of the files."""
    total, stride, chosen = 0, 1, []
    for number, (file, size) in enumerate(walk(path)):
        total += size
        if number % stride == 0:
            chosen.append((file, size))
            if len(chosen) > _CHECKED_FILES:
                stride, chosen = 2 * stride, chosen[::2]
    return total, chosen


def size(path: str) -> int:
    """Of the file, or of all files in the folder. It is listed anew."""
    if not os.path.exists(path):
        raise UsageError(f"The data {path} does not exist. Give --data the dataset's file or folder.")
    _listing.cache_clear()
    return _listing(path)[0]


def evict(path: str) -> None:
    """Ask the kernel to drop the pages of the files under `path`. It keeps those that some process has mapped."""
    for file, _ in walk(path) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError), open(file, "rb", buffering=0) as opened:
            with contextlib.suppress(OSError):
                os.fdatasync(opened)  # pages that are not written yet cannot be dropped
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_fraction(path: str) -> float | None:
    """None where the kernel will not tell: it does only for files that the user owns or may write."""
    cached = whole = 0.0
    for file, length in _listing(path)[1] if sys.platform == "linux" else ():
        with contextlib.suppress(OSError), open(file, "rb", buffering=0) as opened:
            if length and (os.fstat(opened.fileno()).st_uid == os.geteuid() or os.access(file, os.W_OK)):
                cached += length * _resident(opened.fileno(), length)
                whole += length
    return cached / whole if whole else None


def _resident(descriptor: int, length: int) -> float:
    libc = _libc()
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError
    try:
        pages = b""
        for start in range(0, length, max(length // _WINDOWS // _WINDOW_BYTES, 1) * _WINDOW_BYTES):
            window = min(_WINDOW_BYTES, length - start)
            flags = ctypes.create_string_buffer(-(-window // mmap.PAGESIZE))
            if libc.mincore(address + start, window, flags):
                raise OSError
            pages += flags.raw
        return pages.translate(_LOW_BIT).count(1) / len(pages)
    finally:
        libc.munmap(address, length)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, pointer, count = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, count, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mincore.argtypes = [pointer, count, pointer]
    libc.munmap.argtypes = [pointer, count]
    return libc
