"""What Linux tells about one thread. Elsewhere, and where a counter is missing, the answer is None.

No descriptor is kept, since programs close descriptors that they do not own, and then reuse the numbers.
"""

from __future__ import annotations

import ctypes
import os
import resource
import sys
import time

LINUX = sys.platform == "linux"
_PAGE = ctypes.c_size_t(4096)
_OWN_SCHEDULE = b"/proc/thread-self/schedstat"
_Page = ctypes.c_char * _PAGE.value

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
    name = b"/task/%d/stat" % native_id
    descriptor = libc.open(b"/proc/self" + name, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return False
    try:
        return os.pread(descriptor, 256, 0).rpartition(b") ")[2][:1] in (b"S", b"D")
    except OSError:
        return False
    finally:
        if _path_of(descriptor).endswith(name):  # the program has run meanwhile, and may have taken the number
            libc.close(descriptor)


def _path_of(descriptor: int) -> bytes:
    page = _Page()
    libc.readlink(b"/proc/self/fd/%d" % descriptor, page, _PAGE)
    return page.value


def read(path: bytes) -> bytes:
    """The first page of a file under /proc; empty if there is none."""
    descriptor = libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    page = _Page()
    length = libc.read(descriptor, page, _PAGE)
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
    """How long a thread has been runnable without a core. It belongs to the thread that makes it."""

    def __init__(self) -> None:
        self._waited = 0
        self.is_counted = bool(read(_OWN_SCHEDULE))

    def waited_ns(self) -> int:
        """0 where the kernel does not count it; that time then shows as blocked."""
        if self.is_counted and (text := read(_OWN_SCHEDULE)):  # empty while no descriptor is free
            self._waited = int(text.split()[1])
        return self._waited
