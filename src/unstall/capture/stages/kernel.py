"""What Linux tells about one thread. Elsewhere, and where a counter is missing, the answer is None."""

from __future__ import annotations

import ctypes
import os
import resource
import sys
import time

LINUX = sys.platform == "linux"
_PAGE = 4096

# A PyDLL call keeps the GIL. Beside a busy thread, getting it back after `os.read` takes milliseconds.
libc = ctypes.PyDLL(None)


def cpu_ns(native_id: int | None) -> int | None:
    """CPU time of any thread of this process. Unlike `pthread_getcpuclockid`, this is safe once it has ended."""
    if not LINUX or native_id is None:
        return None
    try:
        return time.clock_gettime_ns((~native_id << 3) | 6)  # the kernel's id for a thread's scheduler clock
    except OSError:
        return None


def is_asleep(native_id: int) -> bool:
    """Whether a thread is blocked. The GIL is free during the read, so one that waited only for it is not."""
    descriptor = libc.open(b"/proc/self/task/%d/stat" % native_id, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return False
    try:
        return os.read(descriptor, 256).rpartition(b") ")[2][:1] in (b"S", b"D")
    except OSError:
        return False
    finally:
        libc.close(descriptor)


def read(path: bytes) -> bytes:
    """The first page of a file under /proc; empty if there is none."""
    descriptor = libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    page = ctypes.create_string_buffer(_PAGE)
    length = libc.read(descriptor, page, ctypes.c_size_t(_PAGE))
    libc.close(descriptor)
    return page.raw[: max(length, 0)]


def runs(native_id: int | None) -> tuple[int, int] | None:
    """A thread's CPU time, and how often it has been given a core."""
    fields = read(b"/proc/self/task/%d/schedstat" % (native_id or 0)).split()
    return (int(fields[0]), int(fields[2])) if len(fields) > 2 else None


def switches() -> tuple[int, int]:
    """How often the calling thread has blocked, and how often it was preempted; 0 where that is not counted."""
    if sys.platform == "linux":
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return usage.ru_nvcsw, usage.ru_nivcsw
    return 0, 0


class RunQueue:
    """How long the thread that made this object has been runnable without a core."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(96)
        self._start = ctypes.c_long(0)
        self._size = ctypes.c_size_t(95)
        self._close = libc.close  # the module may be gone when the interpreter finalises this object
        try:
            self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._descriptor = -1
        self.is_counted = self._descriptor >= 0

    def waited_ns(self) -> int:
        """0 where the kernel does not count it; that time then shows as blocked."""
        length = libc.pread(self._descriptor, self._buffer, self._size, self._start)
        return int(self._buffer.raw.split(None, 2)[1]) if length > 0 else 0

    def __del__(self) -> None:
        if self._descriptor >= 0:
            self._close(self._descriptor)
