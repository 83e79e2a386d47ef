"""Write a file from inside a program that may, at any moment, close all descriptors and reuse their numbers.

The program runs whenever a system call lets go of the GIL. So a low number is checked and closed with the GIL held,
and the data goes through a high one, which the kernel gives to the program last.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import resource
import threading

_USUAL_LIMIT = 1024
_OPEN_FILES = b"/proc/self/fd"
_HAS_PROC = os.access(_OPEN_FILES, os.F_OK)
_Path = ctypes.c_char * 4097

_libc = ctypes.PyDLL(None)  # its calls keep the GIL


def write_at(path: str, offset: int, data: bytes) -> None:
    """Write `data` at `offset`, into a new file if that is 0. The file's name must be unique. Raises OSError."""
    descriptor = _open(path, 0 if offset else os.O_CREAT)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        if _leads_to(descriptor, path):
            os.close(descriptor)  # a network file system reports its errors here


def _open(path: str, create: int) -> int:
    low: list[int] = []
    try:
        # Or the file would get the number of a closed standard stream, and with it whatever another thread prints.
        for standard in (0, 1, 2):
            if _libc.fcntl(standard, fcntl.F_GETFD) < 0:
                low.append(os.open(path, os.O_RDONLY | create, 0o666))
        low.append(os.open(path, os.O_WRONLY | create, 0o666))
        # The first high number takes the kernel some milliseconds, which the training loop is not to wait for.
        if threading.get_ident() == threading.main_thread().ident:
            return low.pop()
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = soft_limit if 0 < soft_limit < _USUAL_LIMIT else _USUAL_LIMIT
        high = fcntl.fcntl(low[-1], fcntl.F_DUPFD_CLOEXEC, limit * 7 // 8)
        if not _leads_to(high, path):  # it is a copy of the program's descriptor, or closed again
            os.close(high)
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return high
    finally:
        for descriptor in low:
            if _leads_to(descriptor, path):
                _libc.close(descriptor)


def _leads_to(descriptor: int, path: str) -> bool:
    """Whether the descriptor is one for a file of this name. Without /proc, it is taken to be."""
    target = _Path()
    _libc.readlink(b"%s/%d" % (_OPEN_FILES, descriptor), target, ctypes.c_size_t(len(target) - 1))
    return not _HAS_PROC or os.fsencode(os.path.basename(path)) in target.value
